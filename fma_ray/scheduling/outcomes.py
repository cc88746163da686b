"""Recording what hosts report of their engines and downloads."""

from dataclasses import replace
from typing import assert_never

from fma_ray.protocol.engine import EngineState, EngineStats, WakeDeferred
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.scheduling import events
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.failures import Casualty, Failure
from fma_ray.scheduling.lifecycle import COMING
from fma_ray.scheduling.state import Engine, Model, Purpose, Shortfall

_DISK_RETRY_S = 60.0
_SAME_SHORTFALL_S = 5.0  # A wake that is short of memory later than this begins a new wait.


def fetched(books: Books, event: events.FetchFinished) -> None:
    model = books.models.get(event.model)
    if model is None or event.launcher not in model.fetching:
        return
    wanted = model.fetching.pop(event.launcher)
    books.touched_models[model] = None
    places = {demand.launcher for demand in model.demands}
    if event.error and places and event.launcher not in places:
        return  # Its waiters have moved on.
    if wanted and event.error:
        devices = {slot.device.id for slot in books.placement.by_launcher[event.launcher]}
        _cannot_start(books, model, Failure(event.error, books.now_s, None), devices)
    elif wanted:
        model.fetched[event.launcher], model.weight_bytes = None, event.weight_bytes
    for demand in model.demands:
        books.touch(demand)
        if not wanted:  # It may have come since, and needs a download of its own.
            books.enqueue(demand)


def reported(books: Books, engine: Engine, event: events.EngineEvent) -> None:
    match event:
        case EngineStats():
            _read(books, engine, event)
        case events.EngineReady():
            if engine.state in COMING:  # Or else its start has been called off.
                _awoke(books, engine, event)
        case events.EngineSlept():
            _slept(books, engine, event.memory)
        case WakeDeferred():
            _deferred(books, engine, event)
        case events.ImageMoved():
            _check_sharing(engine, engine.transfer, event.memory.image)
            books.end_transfer(engine)
            books.weigh(engine, event.memory)
        case events.ImageStoreFailed():
            _store_failed(books, engine, event.why)
        case events.EngineExited():
            _ended(books, engine, event)
        case _:
            assert_never(event)


def _read(books: Books, engine: Engine, reading: EngineStats) -> None:
    now_s, history = books.now_s, engine.model.history
    arrived = 0 if engine.direct is None else reading.direct - engine.direct
    history.requests.add(arrived, now_s)
    history.request_seconds.add(engine.in_flight * (now_s - engine.read_at_s), now_s)
    if arrived or engine.in_flight or reading.in_flight:
        engine.used_at_s = now_s
    engine.in_flight, engine.tickets_seen = reading.in_flight, reading.tickets
    engine.direct, engine.read_at_s = reading.direct, now_s
    if reading.memory and engine.has_slept:
        books.reweigh(engine, reading.memory)
    books.touch(engine)


def _awoke(books: Books, engine: Engine, event: events.EngineReady) -> None:
    now_s, model = books.now_s, engine.model
    if engine.state is EngineState.WAKING:
        # The sleep of an idle neighbour is as good as a switch gets.
        free_s = engine.since_s - model.history.cost_s[EngineState.SLEEPING]
        delays_s = (max(0.0, free_s - waiter.since_s) for waiter in model.waiters.values())
        model.history.delay_s.add(sum(delays_s), now_s)
    if engine.state is not EngineState.REOPENING:
        engine.start, engine.start_s = event.start, now_s - engine.since_s
        model.history.measured(engine.state, engine.start_s)
    engine.turn_began_s, engine.shortfall = now_s, None
    if engine.state is EngineState.STARTING:
        engine.born_s = now_s
    if model.failure and (engine.state is EngineState.STARTING or not model.failure.failed_starts):
        model.failure = None
    if event.memory:
        books.weigh(engine, event.memory)
    engine.tickets = engine.tickets_seen = 0
    books.enter(engine, EngineState.AWAKE)
    if engine.reservation and engine.pinned:
        engine.reservation.served = True
    if engine.spare and not model.waiters:
        kind = "preloaded" if engine.spare is Purpose.PRELOAD else "a spare copy"
        books.dismiss(engine, EngineState.ASLEEP, f"it is {kind}, and nobody has asked for it yet")
    elif engine.serving or not engine.retired:  # A requester keeps a retired engine serving.
        engine.spare, engine.used_at_s = None, now_s
        books.grant_all(engine, event.start)


def _slept(books: Books, engine: Engine, memory: SleeperMemory) -> None:
    # A sleep that found requests includes their drain, and a first one the making of the image.
    if engine.used_at_s <= engine.since_s and engine.memory.image == memory.image:
        engine.model.history.measured(EngineState.SLEEPING, books.now_s - engine.since_s)
    _check_sharing(engine, engine.memory.image, memory.image)
    books.weigh(engine, memory)
    books.enter(engine, EngineState.ASLEEP)
    _at_rest(books, engine)


def _check_sharing(engine: Engine, foreseen: WeightImage | None, made: WeightImage | None) -> None:
    """If it was to share a twin's image and made its own, never count on that again."""
    if foreseen and made and foreseen.id not in (engine.id, made.id):
        engine.shares_image = False


def _deferred(books: Books, engine: Engine, event: WakeDeferred) -> None:
    books.enter(engine, EngineState.ASLEEP)
    _at_rest(books, engine)
    for other, memory in event.grown.items():
        if other in books.engines:
            books.reweigh(books.engines[other], memory)
    if event.lacking_bytes:
        earlier, now_s = engine.shortfall, books.now_s
        is_same = earlier is not None and now_s < earlier.last_s + _SAME_SHORTFALL_S
        first_s = earlier.first_s if earlier and is_same else now_s
        engine.shortfall = Shortfall(event.lacking_bytes, first_s, now_s)


def _store_failed(books: Books, engine: Engine, why: str) -> None:
    image = engine.transfer or engine.memory.image
    assert image is not None
    if image.tier is Tier.DISK:
        engine.node.disk_retry_at_s = books.now_s + _DISK_RETRY_S
    books.note(engine, "move", f"its weights stay where they are: {why}")
    books.end_transfer(engine)
    if engine.state is EngineState.SLEEPING:  # The next plan finds it another tier, or stops it.
        books.uncharge(engine)
        books.weigh(engine, replace(engine.memory, image=WeightImage(size_bytes=image.size_bytes)))
        books.enter(engine, EngineState.DRAINING)


def _at_rest(books: Books, engine: Engine) -> None:
    engine.spare, engine.pinned, engine.tickets = None, False, 0
    if engine.lasting:
        engine.goal = None
    books.settle_orders(engine, EngineState.ASLEEP)
    if engine.reservation and engine.reservation.released and engine.lasting:
        books.unplace(engine.reservation)


def _ended(books: Books, engine: Engine, event: events.EngineExited) -> None:
    model, state, reservation, error = engine.model, engine.state, engine.reservation, event.error
    books.forget(engine, error if state in (EngineState.DRAINING, EngineState.SLEEPING) else None)
    if reservation and reservation.exit_reason and error:
        reservation.exit_reason = str(error)
    if error is None or state is EngineState.STOPPING:
        return
    books.note(engine, "fail", error.message)
    if engine.retired:
        return
    failure = Failure(error, books.now_s, Casualty(engine.id, engine.launcher, engine.devices))
    if state is EngineState.STARTING:
        # The files may be what is wrong, so the next attempt looks at them again.
        model.fetched.pop(engine.launcher, None)
        if not model.engines:  # Then on every host, so that they may be newer ones.
            model.fetched.clear()
        _cannot_start(books, model, failure, set(engine.devices))
    elif event.by_request:  # No back-off, or one client could shut the others out.
        model.failure = failure
    else:  # Its waiters stay, and get another engine.
        model.failure = model.crashes.add(failure, engine.born_s)


def _cannot_start(books: Books, model: Model, failure: Failure, devices: set[str]) -> None:
    """Until the back-off ends, its waiters get a sleeper if it has one, and otherwise the error."""
    model.failure = failure.as_failed_start(devices, model.failure)
    books.touched_models[model] = None
