"""The launchers that have joined, with their nodes, devices and portions."""

import math
from collections.abc import Mapping

from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling.events import EXTERNAL_LAUNCHER, LauncherJoined
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.hardware import DevicePortion, DeviceRecord, NodeRecord
from fma_ray.scheduling.state.portion_index import PortionIndex
from fma_ray.scheduling.views import UnusedDevice


class Topology:
    """The cluster's hardware. `ClusterState` adds and removes launchers, with what is on them."""

    def __init__(self, changes: ChangeSet, limits: SleeperLimits) -> None:
        self._changes = changes
        self.index = PortionIndex(limits)
        self.nodes: dict[str, NodeRecord] = {}
        self.devices: dict[str, DeviceRecord] = {}
        self.portions_by_launcher: dict[str, list[DevicePortion]] = {}
        self.unused_devices: list[UnusedDevice] = []
        # As in `NodesDraining`. It may name nodes whose launchers have yet to join.
        self.draining_nodes: Mapping[str, float] = {}
        # The portions of external engines are on no known node, and count as each other's peers.
        self._external_node = NodeRecord(id=EXTERNAL_LAUNCHER)
        self._external_peers: list[DevicePortion] = []

    @property
    def portions(self) -> list[DevicePortion]:
        """The portions of all launchers."""
        return [portion for node in self.nodes.values() for portion in node.portions]

    def borrowed_portion(self, device_id: str) -> DevicePortion | None:
        """Return the portion of the launcher that has borrowed this GPU, if one has."""
        device = self.devices.get(device_id)
        portions = device.portions if device else []
        return next((p for p in portions if p.borrowed and not p.external), None)

    def external_portion(self, device_id: str) -> DevicePortion:
        """Return the portion for this GPU's external engines, and make it if there is none."""
        device = self.devices.setdefault(device_id, DeviceRecord(id=device_id))
        portion = next((portion for portion in device.portions if portion.external), None)
        if portion is None:
            portion = DevicePortion(
                node=self._external_node,
                launcher=EXTERNAL_LAUNCHER,
                device=device,
                capacity=DeviceCapacity(),
                peers=self._external_peers,
                borrowed=True,
            )
            device.portions.append(portion)
        return portion

    def add_portions(self, joined: LauncherJoined) -> list[DevicePortion]:
        """Give a new launcher a portion of each of its devices that others leave room for."""
        node = self._update_node(joined)
        portions = self.portions_by_launcher[joined.launcher] = []
        peers: dict[DeviceCapacity, list[DevicePortion]] = {}
        for device_id, capacity in joined.capacities.items():
            device = self.devices.setdefault(device_id, DeviceRecord(id=device_id))
            # These may be on another Ray node, as when the Pods of two workers share a GPU.
            held = [portion for portion in device.portions if not portion.external]
            if round(capacity.portion + sum(p.capacity.portion for p in held), 6) > 1:
                holder = held[0].launcher
                unused = UnusedDevice(launcher=joined.launcher, device=device_id, held_by=holder)
                self.unused_devices.append(unused)
                continue
            portion = DevicePortion(
                node=node,
                launcher=joined.launcher,
                device=device,
                capacity=capacity,
                peers=peers.setdefault(capacity, []),
                borrowed=joined.borrowed,
                worker_group=joined.group,
            )
            for listed_in in (portions, portion.peers, device.portions, node.portions):
                listed_in.append(portion)
        for portion in portions:
            self.index.register(portion)
        return portions

    def remove_portions(self, launcher: str) -> None:
        """Remove a launcher's portions, which must have no engines or activations left."""
        portions = self.portions_by_launcher.pop(launcher)
        for portion in portions:
            portion.node.portions.remove(portion)
            portion.device.portions.remove(portion)
            self.index.unregister(portion)
            # Its neighbours may have waited for its device, or for its node's host memory.
            self._changes.mark_portions([*portion.node.portions, *portion.device.portions])
        for portion in portions:
            self._changes.dirty_portions.pop(portion, None)
        self.unused_devices = [u for u in self.unused_devices if u.launcher != launcher]
        self.nodes = {key: node for key, node in self.nodes.items() if node.portions}
        self.devices = {key: device for key, device in self.devices.items() if device.portions}

    def set_draining(self, nodes: Mapping[str, float]) -> list[DevicePortion]:
        """Say which nodes drain. Return the portions of those for which that is a change."""
        before, self.draining_nodes = self.draining_nodes, dict(nodes)
        changed = [node for key, node in self.nodes.items() if before.get(key) != nodes.get(key)]
        portions = [portion for node in changed for portion in node.portions]
        for node in changed:
            self._update_draining(node)
        for portion in portions:
            self.index.unregister(portion)
            self.index.register(portion)
            portion.place = None
        for portion in portions:
            self.index.refresh(portion, self._changes.now_s)
        return portions

    def _update_draining(self, node: NodeRecord) -> None:
        node.draining = node.id in self.draining_nodes
        node.replace_by_s = self.draining_nodes.get(node.id, -math.inf)

    def _update_node(self, joined: LauncherJoined) -> NodeRecord:
        node = self.nodes.setdefault(joined.node, NodeRecord(id=joined.node))
        self._update_draining(node)
        if joined.host_budget_bytes is not None:
            node.host_budget_bytes = joined.host_budget_bytes
        # A launcher that starts later finds less of the disk free, because of the others' images.
        node.disk_budget_bytes = max(node.disk_budget_bytes, joined.disk_budget_bytes)
        return node
