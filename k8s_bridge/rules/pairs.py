"""Decides about a requester and the provider that is bound to it, until the binding ends.

A pair is in one of five situations:

- Both Pods are healthy, so the engine should be awake and serving (`_serve`).
- The requester is ending, so the engine sleeps and the provider is kept for reuse (`_unbind`).
- The provider is ending, so the engine stops and the requester is deleted too (`_tear_down`).
- The kubelet has rejected the provider, so the requester waits for another (`_replace_rejected`).
- Their node has been deleted, so both Pods are removed without waiting (`_remove_from_lost_node`).

Finalizers keep both Pods in place until the GPUs are free for the next Pod that gets them.
"""

from dataclasses import replace

from fma_ray.protocol.bridge import Duality, ObservedEngine, ReservationRequested
from fma_ray.protocol.engine import EngineState
from k8s_bridge import names, roles
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules import (
    binding,
    direct,
    disruptions,
    external_engines,
    launcher_backed,
    providers,
    requesters,
    steps,
)
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import Decision, PodCall, Step

# Our finalizers hold a Pod for at most this long after its grace period has ended. This is longer
# than the 2 minutes that its engine's requests get.
FINALIZER_TIMEOUT_S = 180.0
# A failing call to a provider shows in the requester's status only after this long.
_REPORT_FAILURE_AFTER_S = 5.0


def decide(view: ClusterView, requester_uid: str, now_s: float) -> Decision:
    """Return the next steps for a requester, which may be gone already, and for its provider."""
    requester = view.requesters.get(requester_uid)
    bound = sorted(view.bound_providers.get(requester_uid, {}).values(), key=_creation_order)
    if not bound:
        return binding.decide(view, requester) if requester else Decision()
    provider, *duplicates = bound
    node = _node_of_pair(requester, provider)
    if node and view.node_is_gone(node):
        return _remove_from_lost_node(view, requester, provider)

    time_left_s = _finalizer_time_left_s(requester, provider, now_s)
    if time_left_s is not None and time_left_s <= 0:
        return _tear_down(view, requester, provider, timed_out=True)
    placed = view.observed.reservations.get(requester_uid)
    if rejection := disruptions.rejection_of(provider):
        decision = _replace_rejected(view, requester, provider, rejection, now_s)
        time_left_s = decision.requeue_after_s or time_left_s
    elif objects.is_ending(provider):
        decision = _tear_down(view, requester, provider, timed_out=False)
    elif placed and placed.exit_reason:
        # The engine has exited. Only its reservation says so, so the reservation is kept until the
        # provider's deletion has put that on record.
        decision = Decision(steps.delete_pod(provider), reservation=_reservation(provider))
    elif requester is None or _is_leaving(view, requester):
        decision = _unbind(view, provider)
    else:
        decision = _serve(view, requester, provider, duplicates)
    return replace(decision, requeue_after_s=time_left_s)


def duality(view: ClusterView, requester_uid: str) -> Duality | None:
    """Return a pair's entry in the `fma_duality` metric, or None unless both of its Pods exist."""
    requester = view.requesters.get(requester_uid)
    provider = next(iter(view.bound_providers.get(requester_uid, {}).values()), None)
    if not (requester and provider):
        return None
    return Duality(
        requester=objects.name(requester),
        node=_node_of_pair(requester, provider),
        devices=roles.gpus_of(provider),
        provider=objects.name(provider),
        engine=roles.engine_id(provider),
    )


def _serve(
    view: ClusterView, requester: Object, provider: Object, duplicates: list[Object]
) -> Decision:
    """Get the provider serving, and pass its readiness on to the requester."""
    engine = view.engine_of(provider)
    is_awake = _is_awake_for(engine, objects.uid(requester))
    start_call, todo = _start_serving(view, provider, is_awake=is_awake)
    has_started = start_call is not None and view.succeeded(start_call)

    # A Service must not select the provider before it forwards requests.
    is_serving = is_awake and (has_started or providers.has_serving_metadata(provider))
    metadata_patch = providers.patch_state(
        provider,
        engine,
        serving=is_serving,
        labels={names.DUAL: objects.label_value(objects.name(requester))},
        finalizer=True,
    )
    todo += launcher_backed.sync_secret(provider, engine) or metadata_patch
    todo += disruptions.adopt(view, provider)

    errors = _binding_errors(view, provider, duplicates)
    is_up = is_awake and objects.is_ready(provider)
    # If the provider is up but this bridge has not confirmed that it serves, as after a restart of
    # the bridge, the stub keeps the readiness that it has.
    if objects.ip(requester) and (has_started or not is_up):
        readiness_steps, readiness_errors = _set_readiness(view, requester, ready=is_up)
        todo += readiness_steps
        errors += readiness_errors
    errors += _lasting_failure(view, provider, start_call)

    labels = {names.DUAL: objects.label_value(objects.name(provider))}
    if not roles.is_direct(provider):
        labels[names.INSTANCE] = roles.engine_id(provider)
    todo += requesters.patch_status(
        view, requester, errors, labels=labels, gpus=roles.gpus_of(provider), finalizer=True
    )
    return Decision(todo, reservation=_reservation(provider))


def _start_serving(
    view: ClusterView, provider: Object, *, is_awake: bool
) -> tuple[PodCall | None, list[Step]]:
    """Return the call whose success shows that the provider serves, and the steps that are due.

    The call is None until the provider could receive it.
    """
    engine = view.engine_of(provider)
    if roles.is_direct(provider):
        todo = external_engines.sync_state(view, provider, engine)
        if not objects.ip(provider):
            return None, todo
        return external_engines.set_sleep_state_call(provider, asleep=False), todo
    targets = launcher_backed.listed_targets(view, provider)
    call = launcher_backed.set_forwarding_call(provider, engine, forwarding=True, body=targets)
    if call and is_awake and not view.succeeded(call):
        return call, [call]
    return call, []


def _set_readiness(
    view: ClusterView, requester: Object, *, ready: bool
) -> tuple[list[Step], list[str]]:
    """Return the steps that give the requester's stub this readiness, and the errors so far."""
    try:
        call = requesters.set_readiness_call(requester, ready=ready)
    except ValueError as error:
        return [], [str(error)]
    result = view.result_of(call)
    if result is None:
        return [call], []
    if result.error:
        return [call], [f"its stub does not answer: {result.error}"]
    return [], []


def _binding_errors(view: ClusterView, provider: Object, duplicates: list[Object]) -> list[str]:
    errors = []
    if placed := view.observed.reservations.get(roles.requester_uid(provider)):
        errors.append(placed.problem)
    if duplicates:
        listed = ", ".join(map(objects.name, (provider, *duplicates)))
        errors.append(f"more than one provider is bound to it: {listed}")
    if roles.is_direct(provider) and external_engines.has_crashed(provider):
        errors.append(f"its provider {objects.name(provider)} has restarted, and is not ready")
    return errors


def _lasting_failure(view: ClusterView, provider: Object, call: PodCall | None) -> list[str]:
    result = view.result_of(call) if call else None
    if result and result.failing_for_s > _REPORT_FAILURE_AFTER_S:
        return [f"its provider {objects.name(provider)} has not started serving: {result.error}"]
    return []


def _unbind(view: ClusterView, provider: Object) -> Decision:
    """Stop the provider's traffic, let its engine drain and sleep, and then remove the binding."""
    requester_uid = roles.requester_uid(provider)
    engine = view.engine_of(provider)
    is_direct = roles.is_direct(provider)
    if is_direct and external_engines.has_crashed(provider):
        return Decision(steps.delete_pod(provider))
    todo: list[Step] = [*providers.patch_state(provider, engine, serving=False)]

    # The engine stays reserved until the traffic has been stopped. One attempt at the call is
    # enough: a provider that does not answer must not keep the GPU, and the engine's gate will
    # refuse its requests anyway.
    stop_call = None
    if not is_direct:
        stop_call = launcher_backed.set_forwarding_call(provider, engine, forwarding=False)
    is_stop_untried = stop_call is not None and view.result_of(stop_call) is None
    if providers.has_serving_metadata(provider) or is_stop_untried:
        if stop_call and not view.succeeded(stop_call):
            todo.append(stop_call)
        reservation = _reservation(provider) if _is_awake_for(engine, requester_uid) else None
        return Decision(todo, reservation=reservation)

    # From here on the reservation is withdrawn, so the scheduler drains the engine and sleeps it.
    if is_direct:
        todo += external_engines.sync_state(view, provider, engine)
    if requester_uid in view.observed.reservations or requester_uid in view.unreleased_reservations:
        return Decision(todo)
    if not is_direct and (engine is None or launcher_backed.is_outdated(view, provider)):
        return Decision(steps.delete_pod(provider))
    if _must_sleep_first(provider, engine):
        return Decision(todo)
    remove_binding = providers.patch_state(
        provider,
        engine,
        serving=False,
        labels={names.DUAL: None},
        annotations={names.REQUESTER: None, names.OWNED_GPUS: None},
        finalizer=False,
    )
    return Decision(remove_binding)


def _must_sleep_first(provider: Object, engine: ObservedEngine | None) -> bool:
    """Return whether an engine whose reservation is gone may still be on the requester's GPUs."""
    if engine and engine.state is EngineState.ASLEEP:
        return False
    if roles.is_direct(provider):
        return True
    # A restarted controller never knew the reservation, and may not have put the engine to sleep.
    return engine is not None and engine.borrowed and not engine.reservation


def _replace_rejected(
    view: ClusterView, requester: Object | None, provider: Object, rejection: str, now_s: float
) -> Decision:
    """Undo the binding to a provider that never ran, and remove that provider after a while.

    The requester stays and says why. If it were deleted, its ReplicaSet would make another at once,
    whose provider would be rejected too.
    """
    requester_uid = roles.requester_uid(provider)
    if requester and not objects.is_ending(requester):
        unpair = steps.patch_metadata(requester, labels={names.DUAL: None, names.INSTANCE: None})
        error = f"the kubelet has rejected its provider {objects.name(provider)}: {rejection}"
        todo = unpair or requesters.patch_status(view, requester, [error], finalizer=True)
        wait_s = providers.time_until_retry_s(provider, now_s)
        if unpair or (wait_s and not objects.is_terminating(provider)):
            return Decision(todo, requeue_after_s=wait_s or None)
    # An engine under a launcher has to leave the requester's GPUs first. A direct one never ran.
    is_reserved = (
        requester_uid in view.observed.reservations or requester_uid in view.unreleased_reservations
    )
    if is_reserved and not roles.is_direct(provider):
        return Decision()
    delete = steps.delete_pod(provider)
    return Decision(delete or steps.remove_finalizer(provider, names.PROVIDER_FINALIZER))


def _tear_down(
    view: ClusterView, requester: Object | None, provider: Object, *, timed_out: bool
) -> Decision:
    """Stop the engine and delete both Pods.

    The provider's finalizer comes off once the engine has stopped. The requester's comes off in
    `binding`, once the provider is gone. After the timeout, both come off regardless.
    """
    engine = view.engine_of(provider)
    todo: list[Step] = []
    todo += steps.delete_pod(provider) or providers.patch_state(provider, engine, serving=False)
    if requester and not objects.is_terminating(requester):
        todo += steps.delete_pod(requester)
    elif not todo and (timed_out or engine is None or roles.is_direct(provider)):
        todo += steps.remove_finalizer(provider, names.PROVIDER_FINALIZER)
        if requester and timed_out:
            todo += steps.remove_finalizer(requester, names.REQUESTER_FINALIZER)
    return Decision(todo, engine_to_stop=roles.engine_id(provider))


def _remove_from_lost_node(
    view: ClusterView, requester: Object | None, provider: Object
) -> Decision:
    """Remove both Pods. The requester goes first, while the provider still records the binding."""

    def remove(pod: Object, finalizer: str) -> list[Step]:
        delete = steps.delete_pod(pod, force=objects.node_of(pod) not in view.nodes)
        return [*delete] or [*steps.remove_finalizer(pod, finalizer)]

    todo = remove(requester, names.REQUESTER_FINALIZER) if requester else []
    todo = todo or remove(provider, names.PROVIDER_FINALIZER)
    return Decision(todo, engine_to_stop=roles.engine_id(provider))


def _reservation(provider: Object) -> ReservationRequested:
    """Rebuild a pair's reservation from the provider alone, since it is the binding's record."""
    annotations = objects.annotations(provider)
    is_direct = roles.is_direct(provider)
    return ReservationRequested(
        reservation=roles.requester_uid(provider),
        model=direct.model_name(provider) if is_direct else annotations.get(names.MODEL, ""),
        devices=() if names.OWNED_GPUS in annotations else tuple(sorted(roles.gpus_of(provider))),
        engine=roles.engine_id(provider),
        external=is_direct,
        label=f"the requester {roles.requester_name(provider)}",
        fraction=roles.portion_of(provider),
    )


def _is_awake_for(engine: ObservedEngine | None, requester_uid: str) -> bool:
    if engine is None:
        return False
    return engine.state is EngineState.AWAKE and engine.reservation == requester_uid


def _is_leaving(view: ClusterView, requester: Object) -> bool:
    return objects.is_ending(requester) or view.node_is_gone(objects.node_of(requester))


def _node_of_pair(requester: Object | None, provider: Object) -> str:
    # A direct provider is pinned to its requester's node even before it has been scheduled there.
    return objects.node_of(provider) or objects.node_of(requester or {})


def _finalizer_time_left_s(
    requester: Object | None, provider: Object, now_s: float
) -> float | None:
    """Return how much longer our finalizers may hold the pair, or None if neither is deleted."""
    deletion_times_s = [objects.deletion_time_s(pod) for pod in (requester, provider) if pod]
    earliest_s = min(filter(None, deletion_times_s), default=None)
    return None if earliest_s is None else earliest_s + FINALIZER_TIMEOUT_S - now_s


def _creation_order(pod: Object) -> tuple[str, str]:
    return pod["metadata"].get("creationTimestamp", ""), objects.name(pod)
