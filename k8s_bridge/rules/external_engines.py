"""Treats the server in a direct provider as an external engine.

No launcher manages such a server, so the bridge stands in for one. It reports the server's state to
the scheduler, and carries out the scheduler's decisions to sleep, wake or stop it.
"""

from fma_ray import ports
from fma_ray.protocol.bridge import ObservedEngine
from fma_ray.protocol.engine import DiscoveredEngine, EngineState
from fma_ray.protocol.shares import Share
from k8s_bridge import roles
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules import direct, steps
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import CallTopic, SetSleepState, Step

# A provider is deleted once its server has failed to sleep or wake for this long.
_GIVE_UP_AFTER_S = 60.0


def describe(view: ClusterView, provider: Object) -> DiscoveredEngine:
    """Return a direct provider's server as an engine, for the controller."""
    gpus = roles.gpus_of(provider)
    return DiscoveredEngine(
        engine=roles.engine_id(provider),
        model=direct.model_name(provider),
        devices=gpus,
        state=_actual_state(view, provider),
        share=Share(devices=len(gpus), fraction=roles.portion_of(provider)),
    )


def has_crashed(provider: Object) -> bool:
    """Return whether a container has restarted, and the Pod has not become ready again."""
    return objects.restart_count(provider) > 0 and not objects.is_ready(provider)


def set_sleep_state_call(provider: Object, *, asleep: bool) -> SetSleepState:
    port = direct.control_port(roles.main_container(provider["spec"]) or {}) or 0
    return SetSleepState(
        pod_uid=objects.uid(provider),
        engine_id=roles.engine_id(provider),
        base_url=ports.http_url(objects.ip(provider), port),
        asleep=asleep,
        restart_count=objects.restart_count(provider),
    )


def sync_state(view: ClusterView, provider: Object, engine: ObservedEngine | None) -> list[Step]:
    """Return the steps that bring a server into the state that the scheduler wants for it."""
    if engine is None:
        return []
    should_sleep = engine.state in (EngineState.SLEEPING, EngineState.ASLEEP)
    # A Pod without an address cannot be told to sleep, so deleting it is what frees its GPUs.
    if engine.state is EngineState.STOPPING or (should_sleep and not objects.ip(provider)):
        return [*steps.delete_pod(provider)]
    if not should_sleep and not _can_wake(provider, engine):
        return []
    call = set_sleep_state_call(provider, asleep=should_sleep)
    result = view.result_of(call)
    if result and result.failing_for_s >= _GIVE_UP_AFTER_S:
        return [*steps.delete_pod(provider)]
    return [] if view.succeeded(call) else [call]


def _can_wake(provider: Object, engine: ObservedEngine) -> bool:
    # The label changes before the wake, so a crash never leaves an awake server labelled as asleep.
    if not objects.ip(provider) or roles.is_labelled_asleep(provider):
        return False
    return objects.is_ready(provider) or engine.state is EngineState.WAKING


def _actual_state(view: ClusterView, provider: Object) -> EngineState:
    if objects.is_ending(provider):
        return EngineState.STOPPING
    last = view.call_results.get(objects.uid(provider), {}).get(CallTopic.SLEEP_STATE)
    if last and isinstance(last.call, SetSleepState):
        # A call that failed has left the server in the opposite state.
        is_asleep = last.call.asleep if last.error is None else not last.call.asleep
        return EngineState.ASLEEP if is_asleep else EngineState.AWAKE
    if roles.is_labelled_asleep(provider):
        return EngineState.ASLEEP
    return EngineState.AWAKE if objects.is_ready(provider) else EngineState.STARTING
