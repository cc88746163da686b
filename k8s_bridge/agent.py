"""Asks the rules about one item, and does what they say: to the controller, and to Kubernetes."""

import logging
import time
from typing import TypeVar

from k8s_bridge import objects
from k8s_bridge.api import ApiError
from k8s_bridge.executor import CallError, Executor
from k8s_bridge.link import Link
from k8s_bridge.rules import direct, pairs, providers, steps
from k8s_bridge.rules.facts import Facts
from k8s_bridge.rules.steps import Answer, Decision, Step

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Agent:
    """What comes of a step goes into the facts, for the rule's next decision."""

    def __init__(self, facts: Facts, link: Link, executor: Executor) -> None:
        self._facts, self._link, self._executor = facts, link, executor
        # Claims that have been withdrawn, to the first generation that lacks them.
        self._settles_at: dict[str, int] = {}

    def start_afresh(self) -> None:
        """Every claim is worked out first: the controller would release any that was missing."""
        facts, link = self._facts, self._link
        facts.answers = {uid: {} for uid in facts.answers}
        link.reservations, link.engines_to_stop, link.dualities = {}, {}, {}
        self._settles_at = dict.fromkeys(facts.unsettled, link.next_generation)
        link.external_engines = {
            k: direct.as_found(facts, p) for k, p in facts.providers.items() if objects.is_direct(p)
        }
        for uid in list(facts.bound):
            self.decide_pair(uid)

    def settle(self, generation: int) -> list[str]:
        """Return the claims that the controller, as of `generation`, knows to be withdrawn."""
        settled = [uid for uid, lacking in self._settles_at.items() if lacking <= generation]
        for uid in settled:
            del self._settles_at[uid]
            self._facts.unsettled.discard(uid)
        return settled

    def see_guest(self, engine: str) -> None:
        pod = self._facts.providers.get(engine)
        found = direct.as_found(self._facts, pod) if pod and objects.is_direct(pod) else None
        self._want(self._link.external_engines, engine, found)

    def decide_pair(self, uid: str) -> Decision:
        decision = pairs.decide(self._facts, uid, time.time())
        if decision.reservation:
            self._facts.unsettled.add(uid)
            self._settles_at.pop(uid, None)
        elif uid in self._link.reservations:
            self._settles_at[uid] = self._link.next_generation
        self._want(self._link.reservations, uid, decision.reservation)
        self._want(self._link.dualities, uid, pairs.duality(self._facts, uid))
        self._want(self._link.engines_to_stop, f"pair {uid}", decision.engines_to_stop)
        creating = any(isinstance(step, steps.Create) for step in decision.steps)
        if uid in self._facts.refusals and not creating:
            del self._facts.refusals[uid]
            return self.decide_pair(uid)
        return decision

    def decide_mirror(self, engine: str) -> Decision:
        decision = providers.decide(self._facts, engine)
        self._want(self._link.engines_to_stop, f"mirror {engine}", decision.engines_to_stop)
        return decision

    async def perform_for_pair(self, uid: str, step: Step) -> None:
        error = await self.attempt(step)
        if isinstance(step, steps.Create) and error and error.status in (400, 403, 422):
            self._facts.refusals[uid] = f"its provider was not created: {error}"

    async def perform(self, key: object, step: Step) -> None:
        await self.attempt(step)

    async def attempt(self, step: Step) -> ApiError | None:
        value, failure, began_s = None, None, time.monotonic()
        try:
            value = await self._executor.perform(step)
        except ApiError as error:
            if error.status not in (404, 409):  # Those only mean that news is on its way.
                logger.warning("%s failed: %s", type(step).__name__, error)
            if not isinstance(step, steps.Render):  # Without the Lease, no Pod was even asked.
                return error
            failure = str(error)
        except CallError as error:
            failure = str(error)
        if isinstance(step, steps.Question) and step.pod in self._facts.answers:
            last = self._facts.answer(step)
            since_s = last.asked_at_s if last and last.error else began_s
            failing_s = time.monotonic() - since_s if failure else 0.0
            self._facts.answers[step.pod][step.topic] = Answer(
                step, value, failure, failing_s, since_s
            )
        if isinstance(step, steps.Power):
            self.see_guest(step.engine)
        return None

    def _want(self, wanted: dict[str, T], key: str, value: T | None) -> None:
        if wanted.get(key) == value:
            return
        if value is None:
            del wanted[key]
        else:
            wanted[key] = value
        self._link.send()
