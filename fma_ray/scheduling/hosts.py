"""Hosts coming and going, with their devices and the engines that they already have."""

from fma_ray.protocol.engine import DiscoveredEngine, EngineState, StartKind
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import actions, events
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.state import Device, Engine, Model, Node, Reservation, Slot

_UNKNOWN_DRAIN = actions.Drain(timeout_s=120.0)


class Topology:
    def __init__(self, books: Books) -> None:
        self._books = books
        self.nodes: dict[str, Node] = {}
        self.refused: dict[tuple[str, str], str] = {}  # Host and device, to who already holds it.

    def join(self, event: events.LauncherJoined) -> None:
        books, node = self._books, self.nodes.setdefault(event.node, Node(event.node))
        if event.host_budget_bytes is not None:
            node.host_budget_bytes = event.host_budget_bytes
        # A launcher that starts later finds less free, because of the images of the others.
        node.disk_budget_bytes = max(node.disk_budget_bytes, event.disk_budget_bytes)
        slots: dict[str, Slot] = {}
        kinds: dict[DeviceCapacity, list[Slot]] = {}
        for device_id, capacity in event.capacities.items():
            device = books.devices.setdefault(device_id, Device(device_id))
            others = [slot for slot in device.slots if not slot.external]
            total = round(capacity.portion + sum(slot.capacity.portion for slot in others), 6)
            if total > 1:  # Fractions may be on two Ray nodes, as when workers share a GPU.
                self.refused[event.launcher, device_id] = others[0].launcher
                continue
            slot = slots[device_id] = Slot(
                node, event.launcher, device, capacity, kinds.setdefault(capacity, [])
            )
            slot.borrowed, slot.group = event.borrowed, event.group
            for group in (slot.peers, device.slots, node.slots):
                group.append(slot)
        books.placement.add(event.launcher, list(slots.values()))
        for found in event.engines:
            # Nobody would report the end of a start that another controller ordered.
            if found.state is not EngineState.STARTING and all(d in slots for d in found.devices):
                self._adopt(found, tuple(slots[device] for device in found.devices))
            else:
                books.actions.append(actions.Stop(event.launcher, found.engine, _UNKNOWN_DRAIN))
        for slot in slots.values():
            books.placement.rank(slot, books.now_s)
            books.touched_slots[slot] = None
        books.touched_models |= {reservation.model: None for reservation in books.unplaced}
        books.touched_models |= {m: None for m in books.waiting_for.values() if m.device_waiters}

    def adopt_guest(self, found: DiscoveredEngine) -> None:
        slots = (self._books.lent_slot(device, external=True) for device in found.devices)
        self._adopt(found, tuple(filter(None, slots)))

    def lose(self, launcher: str) -> list[Model]:
        """Return the models that had an engine there, or were about to."""
        books = self._books
        self.refused = {key: holder for key, holder in self.refused.items() if key[0] != launcher}
        if (slots := books.placement.by_launcher.get(launcher)) is None:
            return []
        bereft = []
        for slot in slots:
            bereft += [e.model for e in slot.engines] + [demand.model for demand in slot.demands]
            while slot.engines:
                books.forget(slot.engines[0])
            while slot.demands:
                owner = slot.demands[0].owner
                books.unplace(owner) if isinstance(owner, Reservation) else books.dequeue(owner)
        for slot in slots:
            slot.node.slots.remove(slot)
            slot.device.slots.remove(slot)
            books.touched_slots |= dict.fromkeys([*slot.node.slots, *slot.device.slots])
        books.touched_slots = {s: None for s in books.touched_slots if s.launcher != launcher}
        books.touched_models |= dict.fromkeys(bereft)
        books.placement.remove(launcher)
        for model in books.models.values():
            model.fetching.pop(launcher, None)
            model.fetched.pop(launcher, None)
        self.nodes = {key: node for key, node in self.nodes.items() if node.slots}
        books.devices = {key: device for key, device in books.devices.items() if device.slots}
        return bereft

    def _adopt(self, found: DiscoveredEngine, slots: tuple[Slot, ...]) -> None:
        books, now_s = self._books, self._books.now_s
        model = books.model(found.model)
        for reservation in model.reservations.values():
            if (
                reservation.engine_id == found.engine
            ):  # It was about to start what was here all along.
                books.unplace(reservation)
        engine = Engine(found.engine, model, slots, found.share, found.state, now_s, now_s)
        engine.direct, engine.read_at_s = None, now_s
        books.add(engine)
        books.weigh(
            engine, found.memory, slept=found.has_slept or found.state is EngineState.ASLEEP
        )
        if model.removed or found.revision != model.policy.revision:
            books.retire(engine, "its model has changed, or is gone")
        elif engine.serving:
            books.grant_all(engine, StartKind.AWAKE)
