"""The controller's side of the bridge: declarations become events, and the state a snapshot.

An engine in a Pod of its own is a guest. Its phase in the snapshot is the bridge's order, and the
phase that the bridge declares is the outcome. So either side can restart at any moment.
"""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace

from fma_ray.controller.declarations import (
    ClaimView,
    Declaration,
    Duality,
    EngineView,
    GpuView,
    Snapshot,
)
from fma_ray.controller.hosts import Hosts
from fma_ray.errors import FmaError
from fma_ray.launcher.messages import Route
from fma_ray.scheduling import events
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.lifecycle import COMING, Phase
from fma_ray.scheduling.state import Claim, Engine
from fma_ray.status import Event, NodeStatus
from fma_ray.tasks import until


class Desk:
    def __init__(self, books: Books, hosts: Hosts, handle: Callable[[events.Event], None]) -> None:
        self._books, self._hosts, self._handle = books, hosts, handle
        self.claims: dict[str, events.Claimed] = {}
        self.notes: list[str] = []
        self.nodes: list[NodeStatus] = []
        self.dualities: list[Duality] = []
        self._guests: dict[str, events.Found] = {}
        self._generation = 0
        self._version = secrets.randbits(62)
        self._changed = asyncio.Event()

    def take(self, declaration: Declaration) -> None:
        self._generation, self.notes = declaration.generation, declaration.notes
        self.nodes = declaration.nodes
        self.dualities = declaration.dualities if declaration.leading else []
        if declaration.leading:
            self._guests = {found.engine: found for found in declaration.guests}
            for found in declaration.guests:
                if found.engine not in self._books.engines and found.phase is not Phase.STOPPING:
                    self._handle(events.GuestFound(found))
            for engine in declaration.doomed:
                self._handle(events.Dismissed(engine, "its provider Pod was deleted"))
            self._list(declaration.claims)
        elif declaration.leading is False:
            self._withdraw()
        self.settle_guests()
        self.changed()

    def restore(self, claims: list[events.Claimed]) -> None:
        for claim in claims:
            self.claims[claim.claim] = claim
            self._handle(claim)

    def settle_guests(self) -> None:
        while outcomes := [
            outcome
            for engine in self._books.engines.values()
            if engine.guest and (outcome := self._outcome(engine))
        ]:
            for outcome in outcomes:
                self._handle(outcome)

    def changed(self) -> None:
        self._version += 1
        self._changed.set()

    async def await_change(self, version: int) -> None:
        await until(self._changed, lambda: version != self._version)

    def snapshot(self, routes: Mapping[str, Route], recent: list[Event]) -> Snapshot:
        engines = {
            key: EngineView(
                model=engine.model.name,
                phase=engine.phase,
                devices=engine.devices,
                node=self._node(engine.host),
                route=routes.get(key),
                claim=engine.claim.id if engine.claim else None,
                guest=engine.guest,
                borrowed=engine.borrowed,
                part=engine.share.fraction or engine.slots[0].part(engine.need),
            )
            for key, engine in self._books.engines.items()
        }
        gpus = {
            device.id: GpuView(member.site.node, device.index, member.site.borrowed)
            for member in self._hosts.members.values()
            for device in member.devices
        }
        claims = {key: self._view(claim) for key, claim in self._books.claims.items()}
        return Snapshot(self._version, self._generation, engines, claims, gpus, recent)

    def _list(self, claims: list[events.Claimed]) -> None:
        """A claim cannot change what it is for, so one that has is released and made again."""
        before, self.claims = self.claims, {claim.claim: claim for claim in claims}
        kept = {
            key
            for key, new in self.claims.items()
            if replace(before.get(key, new), engine=new.engine) == new
        }
        # At first the claims come before the list, so that no adopted engine seems unwanted.
        if self._books.claims_known and before.keys() - kept:
            self._handle(events.ClaimsListed(frozenset(kept)))
            self.settle_guests()
        for key, claim in self.claims.items():
            if claim != before.get(key):
                self._handle(claim)
        if not self._books.claims_known:
            self._handle(events.ClaimsListed(frozenset(self.claims)))

    def _withdraw(self) -> None:
        """Borrowed GPUs go with the Lease. Guests run on, for whoever holds it next."""
        self._guests = {}
        borrowed = [e for e in self._books.engines.values() if e.borrowed]
        if self.claims:  # First, or a claim would start its engine again.
            self._list([])
        for engine in borrowed:
            why = "another Ray cluster has the bridge's Lease"
            self._handle(
                events.Ended(engine.id) if engine.guest else events.Dismissed(engine.id, why)
            )

    def _outcome(self, engine: Engine) -> events.Event | None:
        seen = self._guests[engine.id].phase if engine.id in self._guests else None
        if seen is None and engine.phase is not Phase.STARTING:
            gone = FmaError("engine_failed", "Its provider Pod is gone.")
            return events.Ended(engine.id, None if engine.phase is Phase.STOPPING else gone)
        if engine.phase in COMING and (seen is Phase.AWAKE or engine.phase is Phase.REOPENING):
            return events.Awoke(engine.id, "cold" if engine.phase is Phase.STARTING else "hot")
        if engine.phase is Phase.SLEEPING and seen is Phase.ASLEEP:
            return events.Slept(engine.id)
        return None

    def _view(self, claim: Claim) -> ClaimView:
        if not (place := claim.demand or claim.engine):
            return ClaimView("", (), "", claim.why_unplaced, claim.death)
        devices = tuple(slot.device.id for slot in place.slots)
        failure = None if claim.served else claim.model.failure
        here = failure is not None and not failure.failed_on.isdisjoint(devices)
        problem = str(failure.error) if failure and here else ""
        return ClaimView(claim.engine_id, devices, self._node(place.host), problem)

    def _node(self, host: str) -> str:
        member = self._hosts.members.get(host)
        return member.site.node if member else ""
