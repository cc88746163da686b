"""Reconciles requester and provider Pods, by asking the rules and acting on their decisions.

A decision has two parts. What it wants of the controller goes into the desired state at once.
Its steps go back to the work queue, which has them performed here. The result of each step is
stored in the `ClusterView`, where the next decision finds it.
"""

import logging
import time
from typing import TypeVar

from k8s_bridge import roles
from k8s_bridge.controller_client import ControllerClient
from k8s_bridge.kube.api import ApiError
from k8s_bridge.pod_client import PodCallError
from k8s_bridge.problem_reporter import ProblemReporter
from k8s_bridge.rules import external_engines, pairs, providers
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import (
    CallResult,
    CreatePod,
    Decision,
    DryRunPatch,
    PodCall,
    SetSleepState,
    Step,
)
from k8s_bridge.step_runner import StepRunner

logger = logging.getLogger(__name__)

T = TypeVar("T")


class PodReconciler:
    """Supplies `decide` and `perform` for the work queues of pairs and of providers."""

    def __init__(
        self,
        view: ClusterView,
        controller: ControllerClient,
        runner: StepRunner,
        problems: ProblemReporter,
    ) -> None:
        self._problems = problems
        self._view = view
        self._controller = controller
        self._runner = runner
        # For each withdrawn reservation, this has the first generation that does not list it.
        self._withdrawn_in: dict[str, int] = {}

    def rebuild_desired_state(self) -> None:
        """Work out the whole desired state from the Pods, on becoming the leader.

        Every bound pair is decided before anything is sent, because the controller releases any
        reservation that a desired state does not list.
        """
        view = self._view
        controller = self._controller
        view.call_results = {uid: {} for uid in view.call_results}
        controller.reservations = {}
        controller.engines_to_stop = {}
        controller.dualities = {}
        controller.external_engines = {
            engine_id: external_engines.describe(view, provider)
            for engine_id, provider in view.providers.items()
            if roles.is_direct(provider)
        }
        self._withdrawn_in = dict.fromkeys(view.unreleased_reservations, controller.next_generation)
        for uid in list(view.bound_providers):
            self.decide_pair(uid)

    def confirm_withdrawals(self, generation: int) -> list[str]:
        """Return the reservations whose withdrawal the controller has seen by `generation`."""
        confirmed = [uid for uid, since in self._withdrawn_in.items() if since <= generation]
        for uid in confirmed:
            del self._withdrawn_in[uid]
            self._view.unreleased_reservations.discard(uid)
        return confirmed

    def report_external_engine(self, engine_id: str) -> None:
        """Tell the controller the state of a direct provider's server, or that it is gone."""
        provider = self._view.providers.get(engine_id)
        engine = None
        if provider and roles.is_direct(provider):
            engine = external_engines.describe(self._view, provider)
        self._set_desired(self._controller.external_engines, engine_id, engine)

    def decide_pair(self, requester_uid: str) -> Decision:
        """Decide about a requester and its provider, and update the desired state to match."""
        view = self._view
        controller = self._controller
        decision = pairs.decide(view, requester_uid, time.time())
        if decision.reservation:
            view.unreleased_reservations.add(requester_uid)
            self._withdrawn_in.pop(requester_uid, None)
        elif requester_uid in controller.reservations:
            self._withdrawn_in[requester_uid] = controller.next_generation
        self._set_desired(controller.reservations, requester_uid, decision.reservation)
        self._set_desired(controller.dualities, requester_uid, pairs.duality(view, requester_uid))
        self._set_desired(
            controller.engines_to_stop, f"pair {requester_uid}", decision.engine_to_stop
        )
        still_creating = any(isinstance(step, CreatePod) for step in decision.steps)
        if requester_uid in view.create_errors and not still_creating:
            # The error is out of date, so the requester's status is decided again without it.
            del view.create_errors[requester_uid]
            return self.decide_pair(requester_uid)
        return decision

    def decide_provider(self, engine_id: str) -> Decision:
        """Decide about an engine's unbound provider, and update the desired state to match."""
        decision = providers.decide(self._view, engine_id, time.time())
        self._set_desired(
            self._controller.engines_to_stop, f"provider {engine_id}", decision.engine_to_stop
        )
        return decision

    async def perform_for_pair(self, requester_uid: str, step: Step) -> None:
        """Perform a pair's step. If its provider is rejected, the requester's status says why."""
        error = await self.attempt(step)
        if isinstance(step, CreatePod) and error and error.is_rejection:
            self._view.create_errors[requester_uid] = f"its provider was not created: {error}"

    async def perform(self, _key: object, step: Step) -> None:
        """Perform a step for a work queue that has no use for its error."""
        await self.attempt(step)

    async def attempt(self, step: Step) -> ApiError | None:
        """Perform a step. Return a write's error. A call's result or error goes into the view."""
        began_s = time.monotonic()
        value = None
        failure = None
        try:
            value = await self._runner.perform(step)
            self._problems.on_attempt(step, None)
        except ApiError as error:
            self._problems.on_attempt(step, error)
            if not error.is_stale:  # A stale write only means that a watch event is on its way.
                logger.warning("The bridge's %s step failed: %s", type(step).__name__, error)
            # A call to a Pod raises this only without the Lease. The Pod was then never called, so
            # there is no result to store.
            if not isinstance(step, DryRunPatch):
                return error
            failure = str(error)
        except PodCallError as error:
            failure = str(error)
        if isinstance(step, PodCall):
            self._store_result(step, value=value, error=failure, began_s=began_s)
        if isinstance(step, SetSleepState):
            self.report_external_engine(step.engine_id)
        return None

    def _store_result(
        self, call: PodCall, *, value: object, error: str | None, began_s: float
    ) -> None:
        if call.pod_uid not in self._view.call_results:  # The Pod was deleted during the call.
            return
        previous = self._view.result_of(call)
        first_tried_at_s = previous.first_tried_at_s if previous and previous.error else began_s
        self._view.call_results[call.pod_uid][call.topic] = CallResult(
            call=call,
            value=value,
            error=error,
            first_tried_at_s=first_tried_at_s,
            failing_for_s=time.monotonic() - first_tried_at_s if error else 0.0,
        )

    def _set_desired(self, entries: dict[str, T], key: str, value: T | None) -> None:
        """Set an entry of the desired state, or remove it with None. Send it if that changed it."""
        if entries.get(key) == value:
            return
        if value is None:
            del entries[key]
        else:
            entries[key] = value
        self._controller.send()
