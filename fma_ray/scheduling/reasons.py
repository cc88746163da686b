"""For people: why a model waits or is refused, and why an engine wakes or gives way."""

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.lifecycle import COMING
from fma_ray.scheduling.shares import why_it_never_fits
from fma_ray.scheduling.state import Demand, Engine, Model, Purpose


def why_no_place(books: Books, model: Model) -> FmaError:
    if model.failure and not model.may_start(books.now_s):
        return model.failure.error
    shapes = books.placement.shapes
    if not shapes and any(
        slots[0].borrowed for slots in books.placement.by_launcher.values() if slots
    ):
        why = "The GPUs here are borrowed from Kubernetes"
        return FmaError("no_device", f"{why}, and no requester Pod holds one for {model.name}.")
    if not shapes:
        return FmaError("no_device", f"There is no device for {model.name} to run on.")
    if sizes := why_it_never_fits(model.policy.share, model.weight_bytes, shapes):
        return FmaError("no_device", f"{model.name} can never fit: {sizes}.")
    holders = "requester Pods or replicas.min hold" if books.reservations else "replicas.min holds"
    held = f"{holders} the devices that it could use"
    return FmaError("no_device", f"{model.name} needs {model.policy.share}, but {held}.")


def why_waiting(model: Model) -> str:
    if model.device_waiters:
        return "Ray's autoscaler is to bring it a GPU"
    if coming := [engine for engine in model.engines if engine.active]:
        return f"its engine is {coming[0].state}"
    return next((demand.why_waiting for demand in model.demands), "")


def why_wanted(demand: Demand, now_s: float) -> str:
    model = demand.model
    match demand.purpose:
        case Purpose.RESERVATION if demand.reservation:
            return f"{demand.reservation.label} claims it"
        case Purpose.RESERVATION:
            return f"replicas.min is {model.policy.min_replicas}"
        case Purpose.GROWTH:
            load = sum(engine.load(now_s) for engine in model.engines)
            return f"its replicas have {load} requests in flight"
        case Purpose.PRELOAD:
            return "it is preloaded"
        case Purpose.COPY:
            return "its requests have waited for other models, and this device has room for a copy"
    if not (requests := sum(waiter.ticket for waiter in model.waiters.values())):
        return "it was woken by hand"
    return f"{requests} request{'s wait' if requests > 1 else ' waits'}"


def doing(engine: Engine, now_s: float) -> str:
    name, load = engine.model.name, engine.load(now_s)
    if engine.state in COMING or engine.state is EngineState.STOPPING:
        return f"{name} is {engine.state} on its device"
    if load and engine.state is not EngineState.SLEEPING:
        return f"{name} is finishing {load} request{'s' * (load > 1)}"
    return f"{name} is going to sleep"


def why_giving_way(engine: Engine, rival: Demand, now_s: float) -> str:
    name = rival.model.name
    if engine.state is EngineState.DRAINING:
        return f"it gives way to {name}"
    if not engine.load(now_s):
        return f"it is idle, and {name} needs its device"
    if now_s >= rival.deadline_s:
        return f"{name} has waited its max_wait"
    if rival.model.policy.priority > engine.model.policy.priority:
        return f"{name} waits, and has a higher priority"
    return f"its turn is over, and {name} waits"
