"""Decides about the providers that no requester holds, and keeps all providers' labels current.

Every engine under a launcher has a provider Pod, even one that only the gateway uses. So `kubectl`
shows all engines, and deleting a provider stops its engine. The exception is a cordoned node, where
no provider is made: see `disruptions`.
"""

from collections.abc import Mapping
from datetime import datetime

from fma_ray.protocol.bridge import ObservedEngine
from fma_ray.protocol.engine import EngineState
from k8s_bridge import names, roles
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules import disruptions, external_engines, gpu_accounting, launcher_backed, steps
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.launcher_backed import ServedConfig
from k8s_bridge.rules.steps import CreatePod, Decision, PatchObject, Step

# A provider that its kubelet has rejected is replaced once it is this old.
RETRY_REJECTED_AFTER_S = 30.0


def decide(view: ClusterView, engine_id: str, now_s: float) -> Decision:
    """Return the next steps for an engine's provider, unless it is bound or about to be."""
    engine = view.observed.engines.get(engine_id)
    provider = view.providers.get(engine_id)
    if provider is None:
        if engine_id in view.orphaned_engines:
            return Decision(engine_to_stop=engine_id)
        return Decision(_create_provider(view, engine_id, engine) if engine else [])
    if roles.requester_uid(provider):
        return Decision()
    if objects.is_terminating(provider):
        patch = steps.remove_finalizer(provider, names.PROVIDER_FINALIZER)
        keeps_engine = disruptions.engine_outlives(view, provider)
        return Decision(patch, engine_to_stop=None if keeps_engine else engine_id)
    node = objects.node_of(provider)
    if node and node not in view.nodes:
        return Decision(steps.delete_pod(provider, force=True))
    if _has_lost_its_engine(provider, engine):
        return Decision(steps.delete_pod(provider))
    if disruptions.rejection_of(provider):
        wait_s = time_until_retry_s(provider, now_s)
        return Decision(requeue_after_s=wait_s) if wait_s else Decision(steps.delete_pod(provider))
    return Decision(_keep_idle(view, provider, engine))


def time_until_retry_s(rejected: Object, now_s: float) -> float:
    """Return how much longer a provider that its kubelet has rejected stays, or 0."""
    created_s = datetime.fromisoformat(rejected["metadata"]["creationTimestamp"]).timestamp()
    return max(0.0, created_s + RETRY_REJECTED_AFTER_S - now_s)


def patch_state(
    provider: Object,
    engine: ObservedEngine | None,
    *,
    serving: bool,
    labels: Mapping[str, str | None] | None = None,
    annotations: Mapping[str, str | None] | None = None,
    finalizer: bool | None = None,
) -> list[PatchObject]:
    """Return the patch that shows on a provider what its engine is doing.

    Services select a provider by the labels and annotations of its InferenceServerConfig, so it has
    those only while it is `serving`. `labels`, `annotations` and `finalizer` join the same patch.
    """
    config = ServedConfig.of(provider)
    wanted_labels = _present_if(serving, config.labels)
    wanted_annotations = _present_if(serving, config.annotations)
    if not roles.is_direct(provider) and names.COMPONENT not in objects.labels(provider):
        wanted_labels |= config.default_labels
    if engine:
        wanted_labels[names.SLEEPING] = "true" if engine.state is EngineState.ASLEEP else "false"
        wanted_annotations[names.ACCELERATORS] = ",".join(engine.devices)
        if not engine.external:  # A swap changes its model.
            wanted_annotations[names.MODEL] = engine.model
        if engine.node:
            wanted_labels[names.NODE_NAME] = objects.label_value(engine.node)
    return steps.patch_metadata(
        provider,
        labels={**wanted_labels, **(labels or {})},
        annotations={**wanted_annotations, **(annotations or {})},
        finalizers={} if finalizer is None else {names.PROVIDER_FINALIZER: finalizer},
        only_if_unchanged=True,
    )


def has_serving_metadata(provider: Object) -> bool:
    """Return whether the provider has any label or annotation that it has only while serving."""
    config = ServedConfig.of(provider)
    labels = config.labels.keys() & objects.labels(provider).keys()
    annotations = config.annotations.keys() & objects.annotations(provider).keys()
    return bool(labels or annotations)


def _create_provider(view: ClusterView, engine_id: str, engine: ObservedEngine) -> list[Step]:
    if engine.external or engine.reservation:  # `binding` creates the providers of these.
        return []
    if engine.state is EngineState.STOPPING or view.node_is_gone(engine.node):
        return []
    if disruptions.is_cordoned(view.nodes[engine.node]):
        return []
    pod = launcher_backed.new_pod(
        view, engine_id=engine_id, model=engine.model, node=engine.node, gpus=engine.devices
    )
    portion = gpu_accounting.engine_portion(view, engine)
    gpu_accounting.add_fraction_annotations(view, pod, portion)
    return [CreatePod(pod)]


def _has_lost_its_engine(provider: Object, engine: ObservedEngine | None) -> bool:
    if roles.is_direct(provider):
        return objects.is_ending(provider) or external_engines.has_crashed(provider)
    return engine is None


def _keep_idle(view: ClusterView, provider: Object, engine: ObservedEngine | None) -> list[Step]:
    """Return the steps that keep an unbound provider out of service, with current labels."""
    patch = patch_state(provider, engine, serving=False, labels={names.DUAL: None}, finalizer=False)
    patch = patch or disruptions.adopt(view, provider)
    if roles.is_direct(provider):
        return [*patch, *external_engines.sync_state(view, provider, engine)]
    todo: list[Step] = []
    todo += launcher_backed.sync_secret(provider, engine) or patch
    stop_call = launcher_backed.set_forwarding_call(provider, engine, forwarding=False)
    if stop_call and not view.succeeded(stop_call):
        todo.append(stop_call)
    return todo


def _present_if(condition: bool, metadata: Mapping[str, str]) -> dict[str, str | None]:
    return {key: value if condition else None for key, value in metadata.items()}
