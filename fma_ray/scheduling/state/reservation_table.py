"""The reservations, and the changes that take one from requested to placed, bound and released."""

from collections.abc import Iterator

from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.scheduling.state.activation import PendingActivation, Reservation
from fma_ray.scheduling.state.activation_queues import ActivationQueues
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.engine_record import EngineRecord
from fma_ray.scheduling.state.keyed_records import KeyedRecords
from fma_ray.scheduling.state.model_record import ModelRecord


class ReservationTable(KeyedRecords[Reservation]):
    """The reservations, by id."""

    def __init__(
        self, changes: ChangeSet, activations: ActivationQueues, engine_ids: Iterator[str]
    ) -> None:
        super().__init__()
        self._changes = changes
        self._activations = activations
        self._engine_ids = engine_ids
        self.unplaced: dict[Reservation, None] = {}
        self._cordoned: frozenset[str] = frozenset()

    def set_cordoned(self, launchers: frozenset[str]) -> None:
        self._cordoned = launchers
        self._changes.mark_models(reservation.model for reservation in self)

    def closed_to(self, reservation: Reservation) -> frozenset[str]:
        """Return the cordoned launchers, unless the reservation has no choice of its place."""
        return frozenset() if reservation.bound or reservation.devices else self._cordoned

    def create(self, requested: ReservationRequested, model: ModelRecord) -> Reservation:
        reservation = Reservation(
            id=requested.reservation,
            model=model,
            devices=requested.devices,
            external=requested.external,
            label=requested.label,
            fraction=requested.fraction,
        )
        self._records[reservation.id] = model.reservations[reservation.id] = reservation
        self._changes.mark_model(model)
        return reservation

    def bind(self, reservation: Reservation, engine_id: str) -> None:
        """Fix the reservation's engine. If another was proposed, it has to be placed again."""
        if engine_id != reservation.engine_id:
            self.unplace(reservation)
        reservation.engine_id = engine_id
        reservation.bound = True
        self._mark(reservation)

    def renew(self, reservation: Reservation) -> None:
        """Record that the reservation is wanted, even if it had been released."""
        reservation.released = False
        self._mark(reservation)

    def release(self, reservation: Reservation) -> None:
        """Record that its requester has gone. `unplace` then forgets it."""
        reservation.released = True
        reservation.served = False
        self._activations.dequeue(reservation)
        self._mark(reservation)

    def place(self, reservation: Reservation, activation: PendingActivation) -> None:
        """Set aside the activation's room, and its engine if it has one, for the reservation."""
        engine = activation.engine
        activation.reservation = reservation
        reservation.engine = engine
        if engine:
            engine.reservation = reservation
        if not reservation.bound:
            reservation.engine_id = engine.id if engine else next(self._engine_ids)
        reservation.why_unplaced = ""
        reservation.lacks_room = False
        self.unplaced.pop(reservation, None)
        self._activations.enqueue(activation)

    def record_unplaced(self, reservation: Reservation, reason: str, *, lacks_room: bool) -> None:
        """Note that the reservation has no place. It is tried again whenever room may be free."""
        reservation.why_unplaced = reason
        reservation.lacks_room = lacks_room
        self.unplaced[reservation] = None

    def pin_engine(self, reservation: Reservation, engine: EngineRecord) -> None:
        """Pin the reservation's engine. It serves or is about to, so it needs no activation."""
        self._activations.dequeue(reservation)
        engine.pinned = True
        engine.prewarm = None
        reservation.served = engine.serving
        self._changes.mark(engine)
        self._changes.mark_models_queued_on(engine.portions)

    def unplace(self, reservation: Reservation) -> None:
        """Take back the reservation's room and its engine. Forget it if it has been released."""
        had_place = reservation.activation or reservation.engine
        self._activations.dequeue(reservation)
        if engine := reservation.engine:
            reservation.engine = None
            engine.reservation = None
            engine.pinned = False
            self._changes.mark(engine)
        if reservation.released:
            del self._records[reservation.id]
            del reservation.model.reservations[reservation.id]
            self.unplaced.pop(reservation, None)
        self._changes.mark_model(reservation.model)
        if had_place:  # Another reservation may fit where this one was.
            self._changes.mark_models(other.model for other in self.unplaced)

    def _mark(self, reservation: Reservation) -> None:
        self._changes.mark_model(reservation.model)
        if reservation.activation:
            self._changes.mark(reservation.activation)
