"""This module defines the record that a controller saves for the one that follows it.

It is a stored format: the keys here stay as they are, whatever the code calls the same things.
"""

from collections.abc import Mapping
from fractions import Fraction
from typing import Self

from pydantic import BaseModel

from fma_ray.config import Config
from fma_ray.config.declared import DeclaredModel
from fma_ray.controller.sizing.corrections import Correction
from fma_ray.protocol.adapters import PinsByModel
from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.revision import WeightsId
from fma_ray.protocol.shares import DeviceKind


class StoredReservation(BaseModel):
    """A ReservationRequested, under the keys of the stored format.

    `claim` is the reservation's id, `guest` is `external`, and `part` is `fraction`.
    """

    claim: str
    model: str
    devices: tuple[str, ...]
    engine: str | None
    guest: bool
    label: str
    part: Fraction | None

    @classmethod
    def of(cls, request: ReservationRequested) -> Self:
        return cls(
            claim=request.reservation,
            model=request.model,
            devices=request.devices,
            engine=request.engine,
            guest=request.external,
            label=request.label,
            part=request.fraction,
        )

    def to_request(self) -> ReservationRequested:
        return ReservationRequested(
            reservation=self.claim,
            model=self.model,
            devices=self.devices,
            engine=self.engine,
            external=self.guest,
            label=self.label,
            fraction=self.part,
        )


class ControllerRecord(BaseModel):
    """What launchers could not tell a controller that has restarted."""

    config: Config
    declared: dict[str, DeclaredModel]  # The models from the bridge.
    claims: list[StoredReservation]  # The reservations that are bound to a launcher's engine.
    # These are by the names of the config's models. Only final weights are stored.
    apply_ids: dict[str, str] = {}
    weights: dict[str, WeightsId] = {}
    adapters: PinsByModel = {}
    # An engine that measured its model may be gone, and one that ran out of memory is.
    corrections: dict[str, dict[DeviceKind, Correction]] = {}
    expected_workers: dict[str, int] = {}  # By worker group, from the Helm chart.
    draining_nodes: list[str] = []  # By Ray's ids: the nodes that are to have no engines.

    @classmethod
    def initial(
        cls,
        config: Config,
        weights: Mapping[str, WeightsId] = {},
        adapters: PinsByModel | None = None,
    ) -> Self:
        """Return the record for a cluster's first controller."""
        return cls(
            config=config, declared={}, claims=[], weights=dict(weights), adapters=adapters or {}
        )

    def reservations(self) -> list[ReservationRequested]:
        return [stored.to_request() for stored in self.claims]
