"""Keeps the facts current, asks the rules about whatever has changed, and does what they say."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from fma_ray.config import Config
from fma_ray.controller.declarations import Snapshot
from k8s_bridge import kinds, names, objects
from k8s_bridge.api import Api, ApiError
from k8s_bridge.cache import Cache
from k8s_bridge.devices import Devices
from k8s_bridge.executor import CallError, Executor
from k8s_bridge.link import Link
from k8s_bridge.objects import Object, at
from k8s_bridge.recorder import Recorder
from k8s_bridge.resources import Resources
from k8s_bridge.rules import direct, pairs, providers, steps
from k8s_bridge.rules.facts import Facts
from k8s_bridge.rules.steps import Answer, Decision, Step
from k8s_bridge.scaler import Scaler
from k8s_bridge.workers import Workers

logger = logging.getLogger(__name__)

_MIRROR_INTERVAL_S = 0.5

T = TypeVar("T")


class Reconciler:
    """It acts only between `resume` and `pause`."""

    def __init__(
        self,
        config: Config,
        api: Api,
        link: Link,
        cluster: str | None,
        may_write: Callable[[], bool],
    ) -> None:
        assert config.kubernetes is not None
        self.facts = Facts(config.kubernetes, config.budgets)
        self.active = False
        self._link, self._own_names = link, config.names()
        self.caches = {
            kinds.POD: (pods := Cache(api, kinds.POD, self._pod_changed)),
            kinds.NODE: Cache(api, kinds.NODE, self._node_changed),
            kinds.CONFIG_MAP: Cache(
                api, kinds.CONFIG_MAP, self._gpu_map_changed, f"metadata.name={names.GPU_MAP}"
            ),
        }
        self.facts.nodes = self.caches[kinds.NODE].items
        self.resources = Resources(api, self.facts, pods.items, cluster, self._resource_changed)
        self._devices = Devices(api, self.facts, pods.items, self._devices_changed)
        link.books = self._devices.books
        self.caches |= self.resources.caches | self._devices.caches
        self._scaling: Workers[None] | None = None
        if wanted := config.kubernetes.scaling_pods:
            scaler = Scaler(api, wanted, self.facts, pods.items, self._attempt, self._poke_scaling)
            self._scaling = Workers(scaler.decide, scaler.perform, _MIRROR_INTERVAL_S)
            self.caches[kinds.ANY_POD] = scaler.sources
        self.executor = Executor(api, self.caches, may_write)
        self.recorder = Recorder(self.executor, self.facts.providers.get)
        # Claims that have been withdrawn, to the first generation that lacks them.
        self._settles_at: dict[str, int] = {}
        self._synced = False
        self._pairs = Workers(self._decide_pair, self._perform_for_pair)
        self._mirrors = Workers(self._decide_mirror, self._perform, _MIRROR_INTERVAL_S)
        self._resources = Workers(self.resources.decide, self._perform, _MIRROR_INTERVAL_S)

    def begin(self) -> None:
        """Call once the caches are full, or the first models to arrive would seem to be all."""
        self._synced = True
        self._resource_changed(models_too=True)

    def resume(self) -> None:
        """Every claim is worked out first: the controller would release any that was missing."""
        facts, link = self.facts, self._link
        self.active = True
        facts.answers = {uid: {} for uid in facts.answers}
        link.claims, link.doomed, link.dualities = {}, {}, {}
        self._settles_at = dict.fromkeys(facts.unsettled, link.next_generation)
        link.guests = {
            k: direct.as_found(facts, p) for k, p in facts.providers.items() if objects.is_direct(p)
        }
        for uid in list(facts.bound):
            self._decide_pair(uid)
        self._poke_all()

    async def pause(self) -> None:
        self.active = False
        for workers in (self._pairs, self._mirrors, self._resources, self._scaling):
            if workers:
                await workers.cancel()

    # What has changed

    def see(self, snapshot: Snapshot) -> None:
        facts, old = self.facts, self.facts.snapshot
        facts.snapshot = snapshot
        facts.doomed &= snapshot.engines.keys()
        settled = [
            uid for uid, generation in self._settles_at.items() if generation <= snapshot.generation
        ]
        for uid in settled:
            del self._settles_at[uid]
            facts.unsettled.discard(uid)
        if not self.active:
            return
        for event in snapshot.events:
            self.recorder.add(event.engine, event.kind, event.reason)
        if snapshot.gpus != old.gpus:
            self._poke_all()
        for uid in (*settled, *_differing(old.claims, snapshot.claims)):
            self._pairs.poke(uid)
        for engine in _differing(old.engines, snapshot.engines):
            self._poke_engine(engine)

    def _pod_changed(self, old: Object | None, new: Object | None) -> None:
        facts = self.facts
        facts.see_pod(old, new)
        if self._devices.see_pod(old, new):
            self._link.send()
        if not self.active:
            return
        for pod in filter(None, (old, new)):
            if engine := objects.labels(pod).get(names.ENGINE):
                self._poke_engine(engine)
                self._see_guest(engine)
                if uid := objects.bound_to(pod):
                    self._pairs.poke(uid)
            elif objects.is_requester(pod):
                self._pairs.poke(objects.uid(pod))
            elif names.SCALING_FOR in objects.labels(pod):
                self._poke_scaling()
            elif "ray.io/cluster" in objects.labels(pod):
                self._resources.poke(kinds.RAY_CLUSTER)
        engine = objects.labels(new or old or {}).get(names.ENGINE)
        if engine and new and objects.bound_to(new) and not (old and objects.bound_to(old)):
            requester = objects.annotations(new)[names.REQUESTER].partition(" ")[2]
            self.recorder.add(engine, "bind", f"bound to the requester {requester}")
        if engine and engine not in facts.providers and engine in facts.snapshot.engines:
            facts.doomed.add(engine)  # It may have gone too quickly for any rule to see it going.

    def _node_changed(self, old: Object | None, new: Object | None) -> None:
        if new:
            new["status"] = {"allocatable": at(new, "status", "allocatable")}  # The rest is large.
        if self.active and _what_matters(old) != _what_matters(new):
            self._poke_all(only_on=objects.name(new or old or {}))

    def _gpu_map_changed(self, old: Object | None, new: Object | None) -> None:
        self.facts.gpu_map = at(new, "data") or {}
        self._poke_unbound()

    def _resource_changed(self, models_too: bool) -> None:
        if self._synced and models_too:
            self.resources.read_configs(self._own_names)
            self._link.models = {name: c.model for name, c in self.facts.configs.items() if c.model}
            self._link.send()
            self._poke_unbound()
        for kind in self.resources.caches if self.active else ():
            self._resources.poke(kind)

    def _devices_changed(self) -> None:
        self._link.send()
        self._poke_unbound()

    def _poke_scaling(self) -> None:
        if self.active and self._scaling:
            self._scaling.poke(None)

    def _see_guest(self, engine: str) -> None:
        pod = self.facts.providers.get(engine)
        found = direct.as_found(self.facts, pod) if pod and objects.is_direct(pod) else None
        self._want(self._link.guests, engine, found)

    def _poke_engine(self, engine: str) -> None:
        self._mirrors.poke(engine)
        provider, view = self.facts.providers.get(engine), self.facts.snapshot.engines.get(engine)
        for uid in filter(None, (provider and objects.bound_to(provider), view and view.claim)):
            self._pairs.poke(str(uid))

    def _poke_unbound(self) -> None:
        for uid in self.facts.requesters.keys() - self.facts.bound.keys() if self.active else ():
            self._pairs.poke(uid)

    def _poke_all(self, only_on: str | None = None) -> None:
        facts = self.facts

        def there(pods: dict[str, Object]) -> list[str]:
            return [key for key, pod in pods.items() if only_on in (None, objects.node_of(pod))]

        for uid in there(facts.requesters):
            self._pairs.poke(uid)
        engines = (
            key for key, view in facts.snapshot.engines.items() if only_on in (None, view.node)
        )
        for engine in {*there(facts.providers), *engines}:
            self._poke_engine(engine)
        self._resource_changed(models_too=False)
        self._poke_scaling()

    # What to do

    def _decide_pair(self, uid: str) -> Decision:
        decision = pairs.decide(self.facts, uid, time.time())
        if decision.claim:
            self.facts.unsettled.add(uid)
            self._settles_at.pop(uid, None)
        elif uid in self._link.claims:
            self._settles_at[uid] = self._link.next_generation
        self._want(self._link.claims, uid, decision.claim)
        self._want(self._link.dualities, uid, pairs.duality(self.facts, uid))
        self._want(self._link.doomed, f"pair {uid}", decision.doomed)
        creating = any(isinstance(step, steps.Create) for step in decision.steps)
        if uid in self.facts.refusals and not creating:
            del self.facts.refusals[uid]
            return self._decide_pair(uid)
        return decision

    def _decide_mirror(self, engine: str) -> Decision:
        decision = providers.decide(self.facts, engine)
        self._want(self._link.doomed, f"mirror {engine}", decision.doomed)
        return decision

    def _want(self, wanted: dict[str, T], key: str, value: T | None) -> None:
        if wanted.get(key) == value:
            return
        if value is None:
            del wanted[key]
        else:
            wanted[key] = value
        self._link.send()

    # Doing it

    async def _perform_for_pair(self, uid: str, step: Step) -> None:
        error = await self._attempt(step)
        if isinstance(step, steps.Create) and error and error.status in (400, 403, 422):
            self.facts.refusals[uid] = f"its provider was not created: {error}"

    async def _perform(self, key: object, step: Step) -> None:
        await self._attempt(step)

    async def _attempt(self, step: Step) -> ApiError | None:
        value, failure, began_s = None, None, time.monotonic()
        try:
            value = await self.executor.perform(step)
        except ApiError as error:
            if error.status not in (404, 409):  # Those only mean that news is on its way.
                logger.warning("%s failed: %s", type(step).__name__, error)
            if not isinstance(step, steps.Render):  # Without the Lease, no Pod was even asked.
                return error
            failure = str(error)
        except CallError as error:
            failure = str(error)
        if isinstance(step, steps.Call | steps.Render) and step.pod in self.facts.answers:
            last = self.facts.answer(step)
            since_s = last.asked_at_s if last and last.error else began_s
            failing_s = time.monotonic() - since_s if failure else 0.0
            self.facts.answers[step.pod][step.topic] = Answer(
                step, value, failure, failing_s, since_s
            )
        if isinstance(step, steps.Power):
            self._see_guest(step.engine)
        return None


def _what_matters(node: Object | None) -> object:
    return node and (node["spec"], node["status"], objects.labels(node), objects.deleted_at_s(node))


def _differing(old: dict[str, Any], new: dict[str, Any]) -> Iterable[str]:
    return [key for key in old.keys() | new.keys() if old.get(key) != new.get(key)]
