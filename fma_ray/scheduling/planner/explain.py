"""Writes the reasons that people see: why a model waits, is rejected, wakes or is preempted."""

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.shares import DeviceGroup, Share
from fma_ray.protocol.waits import Wait, WaitCause
from fma_ray.scheduling.fit import why_it_never_fits
from fma_ray.scheduling.policy import pausing
from fma_ray.scheduling.state import (
    ClusterState,
    DevicePortion,
    EngineRecord,
    ModelRecord,
    Obstacle,
    PendingActivation,
    Trigger,
)
from fma_ray.scheduling.state.lifecycle import ACTIVATING
from fma_ray.units import plural


def removed_error(model: str) -> FmaError:
    return FmaError("model_not_found", f"The model {model} has been removed.")


def no_place_error(state: ClusterState, model: ModelRecord, now_s: float) -> FmaError:
    """Return the error for the requests of a model that placement has found no place for."""
    if model.failure and not model.may_start(now_s):
        return model.failure.error
    name = model.name
    groups = state.topology.index.device_groups
    if fits_draining_node(state, model):
        message = f"No device has room for {name}, except on a node that is draining."
    elif not groups and any(portion.borrowed for portion in state.topology.portions):
        borrowed = "The GPUs here are borrowed from Kubernetes"
        message = f"{borrowed}, and no requester Pod holds one for {name}."
    elif not groups:
        message = f"There is no device for {name} to run on."
    elif sizes := _why_no_group_holds(model, groups):
        message = f"{name} can never fit: {sizes}."
    else:
        pins = "requester Pods or replicas.min hold" if state.reservations else "replicas.min holds"
        share = model.policy.share_on(_largest(groups).capacity)
        message = f"{name} needs {share}, but {pins} the devices that it could use."
    return FmaError("no_device", message)


def fits_draining_node(state: ClusterState, model: ModelRecord) -> bool:
    """Return whether a draining node has devices of its own that could hold the model."""
    topology = state.topology
    nodes = filter(None, map(topology.nodes.get, topology.draining_nodes))
    groups = [p.device_group for node in nodes for p in node.portions if not p.borrowed]
    return bool(groups) and _why_no_group_holds(model, groups) is None


def placement_notes(state: ClusterState) -> list[str]:
    """Return a sentence for each model that can never fit, or lacks room for its replicas.min."""
    groups = state.topology.index.device_groups
    if not (groups and state.initial_sync_done) or state.closing:
        return []
    notes = []
    for model in state.models:
        if model.removed or model.reservations or any(e.borrowed for e in model.engines):
            continue
        if model.awaits_size(state.now_s):
            continue
        wanted = model.policy.min_replicas
        pinned = len(model.pinned_replicas)
        sizes = _why_no_group_holds(model, groups)
        if sizes and not fits_draining_node(state, model):
            notes.append(f"{model.name} can never fit: {sizes}.")
        elif pinned < wanted and not (model.activation or model.failure):
            notes.append(f"{model.name}: replicas.min is {wanted}, and there is room for {pinned}.")
    return notes


def _why_no_group_holds(model: ModelRecord, groups: list[DeviceGroup]) -> str | None:
    """Say why the model can never fit, with its share of the largest device, or return None."""
    policy, weight_bytes = model.policy, model.weight_bytes
    if any(group.holds(policy.share_on(group.capacity), weight_bytes) for group in groups):
        return None
    share = policy.share_on(_largest(groups).capacity)
    alike = [group for group in groups if policy.share_on(group.capacity) == share]
    return why_it_never_fits(share, weight_bytes, alike)


def _largest(groups: list[DeviceGroup]) -> DeviceGroup:
    return max(groups, key=lambda group: group.capacity.usable_bytes)


def why_waiting(model: ModelRecord) -> str:
    """Say what the model's requests are waiting for."""
    if model.device_waiters and model.awaits_worker:
        return "a worker has yet to join the cluster"
    if model.device_waiters:
        return "Ray's autoscaler is to bring it a GPU"
    if active := [engine for engine in model.engines if engine.active]:
        return f"its engine is {active[0].state}"
    activations = model.all_activations
    if not model.waiters:  # Only paused requests wait, and they wait for their own engines.
        activations = [each for each in activations if each.trigger is Trigger.RESUME]
    if not (activations or model.policy.is_sized):
        return "its share is being worked out"
    return next((activation.obstacle.reason for activation in activations), "")


def wait_of(model: ModelRecord, now_s: float) -> Wait | None:
    """Return the cause of `why_waiting` and the model that is in the way, or None if none waits."""
    if model.device_waiters and model.awaits_worker:
        return Wait(WaitCause.WORKER)
    # A request that has just been refused a place may still wait for a launcher to join.
    if model.device_waiters or (model.no_place_at_s == now_s and not model.waiters):
        return Wait(WaitCause.DEVICE)
    if not model.waiters:
        return None
    if active := next((engine for engine in model.engines if engine.active), None):
        return Wait(WaitCause.START if active.state is EngineState.STARTING else WaitCause.WAKE)
    if activations := model.all_activations:
        _, blocker, cause = activations[0].obstacle
        return Wait(cause, blocker.name if blocker and blocker is not model else None)
    # Its share is being worked out, or the launchers have yet to report their devices.
    return Wait(WaitCause.DEVICE if model.policy.is_sized else WaitCause.START)


def why_activated(activation: PendingActivation, now_s: float) -> str:
    """Say why an engine is started or woken."""
    model = activation.model
    match activation.trigger:
        case Trigger.PIN if activation.reservation:
            return f"{activation.reservation.label} has reserved it"
        case Trigger.PIN:
            return f"replicas.min is {model.policy.min_replicas}"
        case Trigger.RESUME if activation.engine:
            return f"it holds {plural(activation.engine.paused, 'paused request')}"
        case Trigger.SCALE_UP:
            load = sum(engine.load(now_s) for engine in model.engines)
            return f"its replicas have {load} requests in flight"
        case Trigger.RESTART:
            return f"its share is now {share_text(activation.share, activation.portions[0])}"
        case Trigger.PRELOAD:
            return "it is preloaded"
        case Trigger.OWN_ENGINE:
            return "it keeps taking turns in a shared engine, and there is room for its own"
        case Trigger.STANDBY:
            return "its requests may find its devices busy, so it gets a standby replica here"
    requests = sum(waiter.ticket for waiter in model.waiters.values())
    if not requests:
        return "an administrator woke it"
    return "1 request waits" if requests == 1 else f"{requests} requests wait"


def why_preempted(victim: EngineRecord, preemptor: PendingActivation, now_s: float) -> str:
    name = preemptor.model.name
    if victim.state is EngineState.DRAINING:
        return f"it is preempted by {name}"
    if not victim.load(now_s):
        needed = "engine" if preemptor.engine is victim else "device"
        return f"it is idle, and {name} needs its {needed}"
    if now_s >= preemptor.deadline_s:
        return f"{name} has waited its max_wait"
    if preemptor.model.policy.priority > victim.model.policy.priority:
        return f"{name} waits, and has a higher priority"
    return f"its time slice is over, and {name} waits"


def why_replaced(engine: EngineRecord, waiting: ModelRecord) -> str:
    """Say why an engine is stopped for its excess, which stands in the way of `waiting`."""
    share = engine.model.policy.share_on(engine.portions[0].capacity)
    if engine.excess_bytes == engine.share_bytes and share.devices == engine.share.devices:
        change = "it is now planned for another device"
    else:
        old, new = (share_text(each, engine.portions[0]) for each in (engine.share, share))
        change = f"its share has changed from {old} to {new}"
    if waiting is engine.model:
        return f"{change}, and it does not fit beside the pinned engines"
    return f"{change}, and {waiting.name} needs the room"


def why_started_again(engine: EngineRecord, share: Share) -> str:
    old, new = (share_text(each, engine.portions[0]) for each in (engine.share, share))
    return f"{old} is too little, so it starts again in {new}"


def share_text(share: Share, portion: DevicePortion) -> str:
    """Describe a share of this portion, which may be a CPU slot."""
    return share.text_on("gpu" if portion.capacity.memory_bytes else "cpu")


def obstacle(model: ModelRecord, predicate: str) -> Obstacle:
    """Return a model that is in the way, with a reason that has its name for a subject."""
    return Obstacle(f"{model.name} {predicate}", model)


def in_time_slice(engine: EngineRecord) -> Obstacle:
    return obstacle(engine.model, "is busy, and its time slice is not over")


def blocked_by(engine: EngineRecord, now_s: float) -> Obstacle:
    """Say what an engine is doing that another model has to wait for."""
    model = engine.model
    if engine.state in ACTIVATING or engine.state is EngineState.STOPPING:
        return obstacle(model, f"is {engine.state} on its device")
    load = engine.load(now_s)
    if load and engine.state is not EngineState.SLEEPING:
        return obstacle(model, f"is finishing {plural(load, 'request')}{_why_not_paused(engine)}")
    sleeps = engine.can_sleep and not engine.ends
    return obstacle(model, "is going to sleep" if sleeps else "is going to stop")


def _why_not_paused(engine: EngineRecord) -> str:
    """Return a clause that says why a draining engine's requests are not simply paused."""
    if engine.model.policy.drain_timeout_s is not None:
        return ", because a model with a drain_timeout is never paused"
    if any(a.engine is engine and a.is_swap for a in engine.portions[0].activations):
        return " on the engine that they share"
    if not engine.can_pause:
        return ", which its engine cannot pause"
    if engine.pausable < engine.in_flight:
        return f", of which {engine.in_flight - engine.pausable} cannot be paused"
    if not pausing.may_pause(engine):
        return ", because replicas.min or a requester Pod is to hold its device"
    return ""
