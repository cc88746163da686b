"""Creates and deletes scaling Pods, as `sharing/scaling_pods.py` plans them.

This module has what the plan leaves out: the watch on pending Pods, the clock and the API errors.
"""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from k8s_bridge import names
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import ApiClient, ApiError
from k8s_bridge.kube.informer import Informer
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules import disruptions, launcher_backed, steps
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import CreatePod, Decision, DeletePod, PatchObject, Step
from k8s_bridge.sharing import portions, quantities, scaling_pods

_RETRY_REJECTED_AFTER_S = 60.0
_RETRY_WATCH_AFTER_S = 5


class ScalingPodReconciler:
    """Supplies `decide` and `perform` for the work queue of scaling Pods.

    `attempt` carries out a step and returns its error. `on_change` is called when a source, which
    is a Pod that waits for KAI Scheduler, changes.
    """

    def __init__(
        self,
        api: ApiClient,
        view: ClusterView,
        pods: Mapping[str, Object],
        *,
        attempt: Callable[[Step], Awaitable[ApiError | None]],
        on_change: Callable[[], None],
    ) -> None:
        assert view.settings.scaling_pods is not None
        self._settings = view.settings.scaling_pods
        self._view = view
        self._pods = pods
        self._attempt = attempt
        self._last_deletion_s: float | None = None
        self._rejected_at_s: dict[str, float] = {}  # By the UID of the scaling Pod's source.
        self._back_offs: dict[str, scaling_pods.BackOff] = {}  # Likewise.
        self.sources = Informer(
            api,
            kinds.POD_IN_ANY_NAMESPACE,
            lambda old, new: on_change(),
            # With this selector, a Pod leaves the informer when it gets a node.
            field_selector=f"spec.nodeName=,spec.schedulerName={self._settings.scheduler}",
            key=objects.uid,
        )

    def decide(self, _key: None) -> Decision:
        """Return the steps that bring the scaling Pods in line with their sources."""
        if self.sources.problem:  # Without the sources, every scaling Pod would look unneeded.
            return Decision(requeue_after_s=_RETRY_WATCH_AFTER_S)
        now_s = time.time()
        self._rejected_at_s = {
            uid: at_s
            for uid, at_s in self._rejected_at_s.items()
            if at_s > now_s - _RETRY_REJECTED_AFTER_S
        }
        sources = list(self.sources.items.values())
        self._back_offs = scaling_pods.update_back_offs(
            self._back_offs, sources, self._pods.values(), now_s
        )
        ignored_for_s = {
            uid: each.until_s - now_s
            for uid, each in self._back_offs.items()
            if each.until_s > now_s
        }
        plan = scaling_pods.plan(
            sources,
            self._pods.values(),
            self._settings,
            image=self._view.settings.provider_image,
            gpu_bytes=self._largest_gpu_bytes(),
            last_deletion_s=self._last_deletion_s,
            now_s=now_s,
            rejected_sources=self._rejected_at_s,
            ignored_sources=ignored_for_s,
        )
        todo: list[Step] = [step for pod in plan.delete for step in steps.delete_pod(pod)]
        for pod in plan.create:
            pod["spec"] |= launcher_backed.pull_secrets(self._view.settings)
            disruptions.make_evictable(pod, owner=self._view.lease)
            todo.append(CreatePod(pod))
        todo += map(_mark_unschedulable, plan.mark_unschedulable)
        retry_after_s = _RETRY_REJECTED_AFTER_S if self._rejected_at_s else None
        waits_s = filter(None, [plan.cooldown_left_s, retry_after_s, *ignored_for_s.values()])
        return Decision(todo, requeue_after_s=min(waits_s, default=None))

    async def perform(self, _key: None, step: Step) -> None:
        """Perform a step, and remember a deletion or a rejection for the next plan."""
        error = await self._attempt(step)
        if isinstance(step, DeletePod) and not error:
            self._last_deletion_s = time.time()
        elif isinstance(step, CreatePod) and error and error.is_rejection:
            self._rejected_at_s[objects.labels(step.pod)[names.SCALING_FOR]] = time.time()

    def _largest_gpu_bytes(self) -> int | None:
        sizes = []
        for node in self._view.nodes.values():
            with suppress(ValueError):
                sizes.append(int(portions.gpu_memory_mib(node) * quantities.MIB))
        return max(sizes, default=None)


def _mark_unschedulable(pod: Object) -> PatchObject:
    body = {
        "metadata": {"resourceVersion": pod["metadata"]["resourceVersion"]},
        "status": {"conditions": [scaling_pods.UNSCHEDULABLE]},
    }
    return PatchObject(kind=kinds.POD, name=objects.name(pod), body=body, status=True)
