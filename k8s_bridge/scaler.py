"""Keeps the scaling Pods, where they are turned on."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from fma_ray.config.schema import ScalingPods
from k8s_bridge import kinds, names, objects
from k8s_bridge.api import Api, ApiError
from k8s_bridge.cache import Cache
from k8s_bridge.objects import Object
from k8s_bridge.rules import steps
from k8s_bridge.rules.facts import Facts
from k8s_bridge.rules.steps import Create, Decision, Delete, Patch, Step
from k8s_bridge.sharing import allotment, quantities, scaling_pods

_RETRY_S = 60.0


class Scaler:
    """`attempt` carries a step out, and returns its error."""

    def __init__(
        self,
        api: Api,
        settings: ScalingPods,
        facts: Facts,
        pods: Mapping[str, Object],
        attempt: Callable[[Step], Awaitable[ApiError | None]],
        changed: Callable[[], None],
    ) -> None:
        self._settings, self._facts, self._pods, self._attempt = settings, facts, pods, attempt
        # A Pod leaves this cache when it gets a node.
        unplaced = f"spec.nodeName=,spec.schedulerName={settings.scheduler}"
        self.sources = Cache(api, kinds.ANY_POD, lambda old, new: changed(), unplaced)
        self._deleted_at_s: float | None = None
        self._refused_at_s: dict[str, float] = {}  # By source.

    def decide(self, _: object) -> Decision:
        if self.sources.problem:  # With no list of sources, every placeholder would seem unneeded.
            return Decision(again_in_s=5)
        lately_s = time.time() - _RETRY_S
        self._refused_at_s = {k: at_s for k, at_s in self._refused_at_s.items() if at_s > lately_s}
        todo = scaling_pods.one_pass(
            list(self.sources.items.values()),
            self._pods.values(),
            self._settings,
            self._facts.settings.provider_image,
            card_bytes=self._largest_card_bytes(),
            deleted_at_s=self._deleted_at_s,
            now_s=time.time(),
            refused=self._refused_at_s,
        )
        found: list[Step] = [step for pod in todo.delete for step in steps.delete(pod)]
        found += map(Create, todo.create)
        for pod in todo.mark:
            seen = {"resourceVersion": pod["metadata"]["resourceVersion"]}
            body = {"metadata": seen, "status": {"conditions": [scaling_pods.UNSCHEDULABLE]}}
            found.append(Patch(kinds.POD, objects.name(pod), body, status=True))
        return Decision(
            found, again_in_s=todo.cooling_s or (_RETRY_S if self._refused_at_s else None)
        )

    async def perform(self, _: object, step: Step) -> None:
        error = await self._attempt(step)
        if isinstance(step, Delete) and not error:
            self._deleted_at_s = time.time()
        elif isinstance(step, Create) and error and error.status in (400, 403, 422):
            self._refused_at_s[objects.labels(step.pod)[names.SCALING_FOR]] = time.time()

    def _largest_card_bytes(self) -> int | None:
        sizes = []
        for node in self._facts.nodes.values():
            with suppress(ValueError):
                sizes.append(int(allotment.card_mib(node) * quantities.MIB))
        return max(sizes, default=None)
