"""Handles the reservations that the bridge makes, binds and releases for requester Pods.

`planner/reservation_review.py` then finds each one a place.
"""

from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling import events
from fma_ray.scheduling.planner import reservation_review
from fma_ray.scheduling.state import ClusterState, Reservation


def on_reservation_requested(state: ClusterState, event: ReservationRequested) -> None:
    reservation = state.reservations.get(event.reservation)
    if reservation is None:
        reservation = state.reservations.create(event, state.models.get_or_create(event.model))
    if event.engine and not reservation.bound:
        state.reservations.bind(reservation, event.engine)
    state.reservations.renew(reservation)


def on_reservations_listed(state: ClusterState, event: events.ReservationsListed) -> None:
    for reservation in list(state.reservations):
        if not (reservation.released or reservation.id in event.reservations):
            _release(state, reservation)
    state.finish_listing_reservations()


def _release(state: ClusterState, reservation: Reservation) -> None:
    state.reservations.release(reservation)
    engine = reservation.engine
    if engine and reservation.bound and engine.state is not EngineState.ASLEEP:
        # The reservation is kept until the engine has left the device.
        reservation_review.vacate(state, engine, f"{reservation.label} has gone")
        return
    if engine and engine.retired:
        state.engines.set_target_state(engine, EngineState.STOPPING, "its model was changed")
    state.reservations.unplace(reservation)
