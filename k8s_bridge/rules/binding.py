"""Decides about a requester that has no provider yet.

Binding has three stages. The bridge finds out which GPUs the requester holds. It asks the scheduler
for a reservation on them, and the scheduler picks an engine. The bridge then records the binding on
that engine's provider, creating the Pod if need be. From there on, `pairs` takes over.

A ValueError that is raised on the way is shown in the requester's status, where "it" means the
requester.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from fma_ray.protocol.bridge import ObservedReservation, ReservationRequested
from fma_ray.protocol.engine import EngineState
from k8s_bridge import names, roles
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object, at
from k8s_bridge.rules import direct, disruptions, gpu_accounting, launcher_backed, requesters, steps
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import CreatePod, Decision, DryRunPatch, HttpCall, PatchRejection, Step
from k8s_bridge.sharing import dra, fractions
from k8s_bridge.sharing.portions import GpuPortion

# With `check_gpu_memory`, a wake waits while the memory in use on a GPU exceeds this amount times
# `sleepers_per_gpu`.
_MIB_PER_SLEEPER = 4096
_FRACTION_ADVICE = (
    "a fraction needs KAI as the Pod's scheduler, "
    "and KAI up to v0.17 reads only the annotations gpu-fraction and gpu-memory"
)


class _NotYetError(Exception):
    """Binding has to wait, for the scheduler or for the result of `call`.

    With no `problem`, the wait is a normal one and not worth a write to the requester's status.
    """

    def __init__(self, *, problem: str | None = None, call: Step | None = None) -> None:
        self.problem = problem
        self.call = call


@dataclass(frozen=True, kw_only=True)
class _Needs:
    """What a requester needs, as worked out from its annotations and its GPUs."""

    reservation: ReservationRequested
    portion: GpuPortion | None  # It is set if the requester asks for a fraction of its GPUs.
    direct_pod: Object | None  # The Pod to create, if it asks for a direct provider.


def decide(view: ClusterView, requester: Object) -> Decision:
    """Return the next steps towards binding a requester, or towards letting it end."""
    if objects.is_ending(requester):
        remove_finalizer = steps.remove_finalizer(requester, names.REQUESTER_FINALIZER)
        return Decision([*remove_finalizer, *_let_stub_exit(view, requester)])
    is_cordoned = disruptions.is_cordoned(view.nodes.get(objects.node_of(requester)))
    was_bound = names.DUAL in objects.labels(requester)  # A requester is never bound twice.
    if is_cordoned or was_bound:
        return Decision(steps.delete_pod(requester))
    reservation = None
    try:
        needs = _work_out_needs(view, requester)
        reservation = needs.reservation
        return _bind(view, requester, needs)
    except ValueError as error:
        status = requesters.patch_status(view, requester, [str(error)], finalizer=False)
        return Decision(status, reservation=reservation)
    except _NotYetError as wait:
        todo: list[Step] = [wait.call] if wait.call else []
        if wait.problem:
            todo += requesters.patch_status(view, requester, [wait.problem], finalizer=False)
        return Decision(todo, reservation=reservation)


def _let_stub_exit(view: ClusterView, requester: Object) -> list[Step]:
    """Make the stub unready, in one attempt. Until then it ignores SIGTERM, to keep its GPUs."""
    with suppress(ValueError):
        call = requesters.set_readiness_call(requester, ready=False)
        is_running = at(requester, "status", "phase") == "Running" and objects.ip(requester)
        if is_running and view.result_of(call) is None:
            return [call]
    return []


def _work_out_needs(view: ClusterView, requester: Object) -> _Needs:
    # The annotations are checked before the node, because KAI never schedules an invalid fraction.
    _check_annotations(requester)
    config_name = objects.annotations(requester).get(names.CONFIG)
    gpus_needed = 0 if config_name is None else _gpus_needed_by_config(view, config_name)
    _check_reachable(view, requester)

    claimed_gpus = dra.gpus_of(requester, view.resource_claims, view.dra_gpus)
    gpus = tuple(sorted(gpu.uuid for gpu in claimed_gpus)) or _ask_stub_for_gpus(view, requester)
    portion = gpu_accounting.requester_portion(view, requester, gpus, claimed_gpus)
    fraction = portion.fraction if portion and portion.fraction < 1 else None

    if config_name is None:
        patched = _patched_template(view, requester, gpus)
        direct_pod = direct.new_pod(view, requester, patched, gpus, fraction)
        model = direct.model_name(direct_pod)
    else:
        _check_borrowable(view, objects.node_of(requester), gpus)
        if 0 < len(gpus) < gpus_needed:
            raise ValueError(f"its config needs {gpus_needed} GPUs, but it holds only {len(gpus)}")
        direct_pod = None
        model = config_name
        gpus = gpus[:gpus_needed]
    reservation = ReservationRequested(
        reservation=objects.uid(requester),
        model=model,
        devices=gpus,
        external=direct_pod is not None,
        label=f"the requester {objects.name(requester)}",
        fraction=fraction,
    )
    return _Needs(reservation=reservation, portion=portion, direct_pod=direct_pod)


def _check_annotations(requester: Object) -> None:
    annotations = objects.annotations(requester)
    if names.CONFIG in annotations and names.PATCH in annotations:
        raise ValueError(f"it has both {names.CONFIG} and {names.PATCH}; remove one of them")
    if names.CONFIG not in annotations and names.PATCH not in annotations:
        raise ValueError(f"it has neither {names.CONFIG} nor {names.PATCH}; add one of them")
    fractions.parse(requester)


def _gpus_needed_by_config(view: ClusterView, name: str) -> int:
    config = view.configs.get(name)
    if not config:
        raise ValueError(f"there is no InferenceServerConfig {name[:253]!r} in this namespace")
    if not config.model:
        raise ValueError(f"the InferenceServerConfig {name} is invalid: {'; '.join(config.errors)}")
    return config.model.share.devices


def _check_reachable(view: ClusterView, requester: Object) -> None:
    """Raise ValueError unless the requester has a node, an address and a valid admin port."""
    node = objects.node_of(requester)
    if not node:
        raise ValueError(gpu_accounting.explain_unscheduled(view, requester))
    if view.node_is_gone(node):
        raise ValueError(f"its node {node} has been deleted")
    if not objects.ip(requester):
        raise ValueError("it has no IP address yet")
    requesters.admin_port(requester)


def _ask_stub_for_gpus(view: ClusterView, requester: Object) -> tuple[str, ...]:
    is_fractional = fractions.is_fractional(requester)
    if not (roles.asks_for_gpus(requester) or is_fractional or roles.names_its_gpus(requester)):
        return ()
    call = requesters.list_gpus_call(requester)
    listed = _value_of(view, call, failure="its stub does not answer")
    if not (
        isinstance(listed, list) and all(isinstance(gpu, str) and "," not in gpu for gpu in listed)
    ):
        raise ValueError("its stub should list its GPUs as a JSON array of UUIDs")
    gpus = {gpu for gpu in listed if gpu}
    if not gpus:
        advice = f"; {_FRACTION_ADVICE}" if is_fractional else ""
        raise ValueError(f"it asks for GPUs, but its stub lists none{advice}")
    return tuple(sorted(gpus))


def _check_borrowable(view: ClusterView, node: str, gpus: tuple[str, ...]) -> None:
    """Raise ValueError unless a launcher on `node` borrows each of `gpus`."""
    known = view.observed.gpus
    for uuid in gpus:
        if uuid in known and known[uuid].node == node:
            if not known[uuid].borrowed:
                raise ValueError(
                    f"a Ray worker already owns the GPU {uuid}; "
                    "a requester on such a node should ask for no GPU, and name none"
                )
        elif any(gpu.node == node for gpu in known.values()):
            raise ValueError(f"the launcher on the node {node} does not know the GPU {uuid[:80]!r}")
        else:
            raise ValueError(f"no launcher is up on the node {node} yet")


def _patched_template(view: ClusterView, requester: Object, gpus: tuple[str, ...]) -> Object:
    """Return the requester's Pod template with its server patch applied."""
    if not gpus:
        raise ValueError(f"it has {names.PATCH}, so it has to ask for a GPU")
    try:
        call = direct.dry_run_patch(requester)
    except ValueError as error:
        raise ValueError(f"{names.PATCH}: {error}") from None
    patched = _value_of(view, call, failure=f"{names.PATCH} was not applied")
    if isinstance(patched, PatchRejection):
        raise ValueError(f"{names.PATCH}: {patched.reason}")
    assert isinstance(patched, dict)
    return patched


def _value_of(view: ClusterView, call: HttpCall | DryRunPatch, *, failure: str) -> object:
    """Return what `call` returned. Until it has succeeded, raise _NotYetError to have it made."""
    result = view.result_of(call)
    if result is None:
        raise _NotYetError(call=call)
    if result.error:
        raise _NotYetError(problem=f"{failure}: {result.error}", call=call)
    return result.value


def _bind(view: ClusterView, requester: Object, needs: _Needs) -> Decision:
    """Record the binding on the provider of the engine that the scheduler has chosen."""
    reservation = needs.reservation
    placed = _placement(view, reservation)
    engine = view.observed.engines.get(placed.engine)
    state = engine.state if engine else None
    if view.settings.check_gpu_memory and reservation.devices and state is EngineState.ASLEEP:
        _check_gpu_memory(view, requester)

    todo: list[Step] = []
    todo += requesters.patch_status(view, requester, [], gpus=placed.devices, finalizer=True)
    if provider := view.providers.get(placed.engine):
        todo += _bind_existing_provider(provider, requester, reservation)
        return Decision(todo, reservation=reservation)
    if needs.direct_pod is None:
        pod = _new_launcher_backed_pod(view, reservation.model, placed)
    else:
        # A direct provider is itself the engine. So it is created only once the scheduler has made
        # room and begun the start, and the scheduler does that once the reservation names it.
        pod = needs.direct_pod
        reservation = replace(reservation, engine=placed.engine)
        if state is not EngineState.STARTING:
            return Decision(todo, reservation=reservation)
    pod["metadata"]["labels"] |= _dual_label(requester) | {names.ENGINE: placed.engine}
    pod["metadata"]["annotations"] |= _binding_annotations(requester, reservation)
    pod["metadata"]["finalizers"] = [names.PROVIDER_FINALIZER]
    gpu_accounting.add_fraction_annotations(view, pod, needs.portion)
    if needs.direct_pod:
        disruptions.make_evictable(pod, owner=view.nodes[objects.node_of(requester)])
    return Decision([*todo, CreatePod(pod, binds=objects.uid(requester))], reservation=reservation)


def _placement(view: ClusterView, reservation: ReservationRequested) -> ObservedReservation:
    """Return where the scheduler has placed a reservation. Raise _NotYetError until it has."""
    placed = view.observed.reservations.get(reservation.reservation)
    if placed is None:
        raise _NotYetError
    if not placed.engine or not set(reservation.devices) <= set(placed.devices):
        raise _NotYetError(problem=placed.problem)
    engine = view.observed.engines.get(placed.engine)
    if engine and engine.model != reservation.model:
        raise _NotYetError  # That engine was chosen before the requester's annotations were edited.
    return placed


def _bind_existing_provider(
    provider: Object, requester: Object, reservation: ReservationRequested
) -> list[Step]:
    if roles.requester_uid(provider):  # Its previous requester is still being released.
        return []
    if objects.is_ending(provider):  # Once it is gone, its engine stops or gets another provider.
        return [*steps.delete_pod(provider)]
    patch = steps.patch_metadata(
        provider,
        labels=_dual_label(requester),
        annotations={names.PORTION: None, **_binding_annotations(requester, reservation)},
        finalizers={names.PROVIDER_FINALIZER: True},
        only_if_unchanged=True,
    )
    return [replace(step, binds=objects.uid(requester)) for step in patch]


def _dual_label(requester: Object) -> dict[str, str]:
    return {names.DUAL: objects.label_value(objects.name(requester))}


def _binding_annotations(requester: Object, reservation: ReservationRequested) -> dict[str, str]:
    """Return the provider's annotations from which `pairs` rebuilds the reservation."""
    annotations = {names.REQUESTER: f"{objects.uid(requester)} {objects.name(requester)}"}
    if not reservation.devices:
        annotations[names.OWNED_GPUS] = "true"
    if reservation.fraction:
        annotations[names.PORTION] = str(reservation.fraction)
    return annotations


def _new_launcher_backed_pod(view: ClusterView, model: str, placed: ObservedReservation) -> Object:
    if not placed.node:
        raise ValueError("its launcher does not know its node; set FMA_NODE_NAME on the Ray worker")
    if view.node_is_gone(placed.node):
        raise ValueError(f"its launcher is on the node {placed.node}, which has been deleted")
    if disruptions.is_cordoned(view.nodes[placed.node]):
        raise ValueError(f"its launcher is on the node {placed.node}, which is cordoned")
    return launcher_backed.new_pod(
        view, engine_id=placed.engine, model=model, node=placed.node, gpus=placed.devices
    )


def _check_gpu_memory(view: ClusterView, requester: Object) -> None:
    """Raise _NotYetError while more of a GPU is in use than its sleepers would account for."""
    call = requesters.gpu_memory_call(requester)
    used = _value_of(view, call, failure="its stub does not report the GPUs' memory")
    if not (isinstance(used, dict) and all(type(mib) in (int, float) for mib in used.values())):
        raise ValueError("its stub should report the GPUs' memory as a JSON object of MiB")
    limit_mib = view.budgets.sleepers_per_gpu * _MIB_PER_SLEEPER
    for gpu, mib in used.items():
        if mib > limit_mib:
            problem = (
                f"over {limit_mib} MiB of {gpu} is in use, so the wake waits for it to be freed"
            )
            raise _NotYetError(problem=problem, call=call)
