"""Keeps the facts current, and sets the agent to work on whatever a change may bear on."""

from collections.abc import Callable, Iterable
from typing import Any

from fma_ray.config import Config
from fma_ray.protocol.bridge import ObservedState
from k8s_bridge import kinds, names, objects
from k8s_bridge.agent import Agent
from k8s_bridge.api import Api
from k8s_bridge.cache import Cache
from k8s_bridge.devices import Devices
from k8s_bridge.executor import Executor
from k8s_bridge.link import Link
from k8s_bridge.objects import Object, at
from k8s_bridge.recorder import Recorder
from k8s_bridge.resources import Resources
from k8s_bridge.rules.facts import Facts
from k8s_bridge.scaler import Scaler
from k8s_bridge.workers import Workers

_MIRROR_INTERVAL_S = 0.5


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
        self.executor = Executor(api, self.caches, may_write)
        self._agent = agent = Agent(self.facts, link, self.executor)
        self._scaling: Workers[None] | None = None
        if wanted := config.kubernetes.scaling_pods:
            scaler = Scaler(api, wanted, self.facts, pods.items, agent.attempt, self._poke_scaling)
            self._scaling = Workers(scaler.decide, scaler.perform, _MIRROR_INTERVAL_S)
            self.caches[kinds.ANY_POD] = scaler.sources
        self.recorder = Recorder(self.executor, self.facts.providers.get)
        self._synced = False
        self._pairs = Workers(agent.decide_pair, agent.perform_for_pair)
        self._mirrors = Workers(agent.decide_mirror, agent.perform, _MIRROR_INTERVAL_S)
        self._resources = Workers(self.resources.decide, agent.perform, _MIRROR_INTERVAL_S)

    def begin(self) -> None:
        """Call once the caches are full, or the first models to arrive would seem to be all."""
        self._synced = True
        self._resource_changed(models_too=True)

    def resume(self) -> None:
        self.active = True
        self._agent.start_afresh()
        self._poke_all()

    async def pause(self) -> None:
        self.active = False
        for workers in (self._pairs, self._mirrors, self._resources, self._scaling):
            if workers:
                await workers.cancel()

    def see(self, snapshot: ObservedState) -> None:
        facts, old = self.facts, self.facts.snapshot
        facts.snapshot = snapshot
        facts.engines_to_stop &= snapshot.engines.keys()
        settled = self._agent.settle(snapshot.generation)
        if not self.active:
            return
        for event in snapshot.events:
            self.recorder.add(event.engine, event.kind, event.reason)
        if snapshot.gpus != old.gpus:
            self._poke_all()
        for uid in (*settled, *_differing(old.reservations, snapshot.reservations)):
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
                self._agent.see_guest(engine)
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
            facts.engines_to_stop.add(
                engine
            )  # It may have gone too quickly for any rule to see it going.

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

    def _poke_engine(self, engine: str) -> None:
        self._mirrors.poke(engine)
        provider, view = self.facts.providers.get(engine), self.facts.snapshot.engines.get(engine)
        for uid in filter(
            None, (provider and objects.bound_to(provider), view and view.reservation)
        ):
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


def _what_matters(node: Object | None) -> object:
    return node and (node["spec"], node["status"], objects.labels(node), objects.deleted_at_s(node))


def _differing(old: dict[str, Any], new: dict[str, Any]) -> Iterable[str]:
    return [key for key in old.keys() | new.keys() if old.get(key) != new.get(key)]
