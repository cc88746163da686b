"""The status, events and changes, as people read them."""

import time
from collections import defaultdict

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fma_ray.cli.terminal import plain
from fma_ray.status import (
    Change,
    DeviceStatus,
    DownloadStatus,
    EngineStatus,
    EventRecord,
    LauncherStatus,
    ModelStatus,
    NodeStatus,
    Status,
)
from fma_ray.units import format_bytes, format_seconds

_COLOURS = {"awake": "green", "asleep": "blue", "failed": "red", "stopped": "dim"}
_COLOURS |= {"start": "green", "wake": "green", "sleep": "blue", "evict": "yellow", "fail": "red"}
_CHANGES = {
    "add": ("+", "green", ""),
    "update": ("~", "yellow", " (its engines go on)"),
    "replace": ("~", "yellow", " (its engines finish their requests, and are replaced)"),
    "remove": ("-", "red", " (its engines finish their requests, and stop)"),
}
_TIERS: dict[str | None, str] = {"host": "in host memory", "disk": "on disk"}
_BAR_CELLS = 20


def device_label(device: DeviceStatus) -> str:
    if device.kind == "cpu":
        return f"CPU slot {device.index}"
    return f"GPU {device.index}" + (f" ({device.portion:g} of it)" if device.portion < 1 else "")


def download_text(download: DownloadStatus) -> str:
    if not download.total_bytes:
        return "looking for its files"
    full = min(_BAR_CELLS, _BAR_CELLS * download.done_bytes // download.total_bytes)
    sizes = f"{format_bytes(download.done_bytes)} of {format_bytes(download.total_bytes)}"
    return f"downloading [{'#' * full:.<{_BAR_CELLS}}] {sizes}"


def place_text(engine: EngineStatus, launcher: LauncherStatus) -> str:
    held = [device for device in launcher.devices if device.id in engine.devices]
    if len(held) > 1:
        kind = "CPU slots" if held[0].kind == "cpu" else "GPUs"
        return f"{kind} {','.join(str(device.index) for device in held)}"
    partly = 0 < engine.share < held[0].portion
    return device_label(held[0].model_copy(update={"portion": 1} if partly else {})) + (
        f" ({engine.share:.3g} of it)" * partly
    )


def event_text(event: EventRecord) -> Text:
    when = time.strftime("%H:%M:%S", time.localtime(event.time))
    kind = (f"{event.kind:<6}", _COLOURS.get(event.kind, ""))
    return Text.assemble(
        (when, "dim"), "  ", kind, f"  {event.model} ({event.engine}): ", plain(event.reason)
    )


def change_text(change: Change) -> Text:
    sign, colour, effect = _CHANGES[change.kind]
    lines = [f"{sign} {change.model}{effect}", *(f"    {detail}" for detail in change.details)]
    return Text(plain("\n".join(lines)), colour)


def render(status: Status) -> RenderableType:
    """A row for each engine, and for each model that has none."""
    table = Table(box=None, pad_edge=False)
    for title in ("MODEL", "STATE", "DEVICE", "ACTIVE", "WAITING", "PID", "DETAIL"):
        table.add_column(title, overflow="fold")
    places: defaultdict[str, list[tuple[str, EngineStatus | None]]] = defaultdict(list)
    downloads: dict[str, str] = {}
    for launcher in status.launchers:
        prefix = f"{launcher.id} " if len(status.launchers) > 1 else ""
        for held in launcher.engines:
            places[held.model].append((prefix + place_text(held, launcher), held))
        downloads |= {download.model: download_text(download) for download in launcher.downloads}
    for model in status.models:
        for row, (place, engine) in enumerate(places[model.name] or [("", None)]):
            state = engine.state if engine else model.state
            numbers = (
                engine and engine.in_flight,
                None if row else model.waiting,
                engine and engine.pid,
            )
            table.add_row(
                Text(model.name, "dim" if row else ""),
                Text(state, _COLOURS.get(state, "yellow")),
                Text(place),
                *("" if number is None else str(number) for number in numbers),
                Text(_detail(engine) if engine else downloads.get(model.name, "")),
            )
    above = [_holdings(launcher) for launcher in status.launchers] or ["No launcher is running."]
    above += [_books(node) for node in status.nodes]
    waits = "\n".join(_waiting(model) for model in status.models if model.waiting)
    below = filter(
        None, [waits, *status.rollout, *(model.error for model in status.models), *status.notes]
    )
    return Group(
        *(Text(line, overflow="fold") for line in above),
        "",
        table,
        *(Text("\n" + plain(line), "yellow", overflow="fold", no_wrap=False) for line in below),
    )


def _holdings(launcher: LauncherStatus) -> str:
    held = (
        device_label(d) + f": {d.name}, {format_bytes(d.memory_bytes)}" * bool(d.memory_bytes)
        for d in launcher.devices
    )
    used, budget = format_bytes(launcher.host_bytes), format_bytes(launcher.host_budget_bytes)
    memory = f". Sleepers take {used} of {budget} of host memory" * bool(launcher.host_bytes)
    if launcher.disk_bytes:
        used, budget = format_bytes(launcher.disk_bytes), format_bytes(launcher.disk_budget_bytes)
        memory += f", and {used} of {budget} of the disk"
    return f"Launcher {launcher.id} holds {'; '.join(held)}{memory}"


def _books(node: NodeStatus) -> str:
    shared = (f"; {', '.join(pods)} share {gpu}" for gpu, pods in node.holders.items() if pods[1:])
    return f"Node {node.name} has {node.used} of {node.gpus} GPUs in use{''.join(shared)}"


def _waiting(model: ModelStatus) -> str:
    who = f"{model.waiting} requests wait" if model.waiting > 1 else "1 request waits"
    return f"{who} for {model.name} ({model.waited_s or 0:.0f} s so far): {model.why_waiting}."


def _detail(engine: EngineStatus) -> str:
    if engine.state == "awake" and engine.start_s is not None:
        return f"{engine.start} in {format_seconds(engine.start_s)}" + ", pinned" * engine.pinned
    facts = [_TIERS[engine.tier]] if engine.tier in _TIERS else []
    if engine.state == "asleep" and engine.residue_bytes is not None:
        about = "about " if engine.residue_is_estimate else ""
        facts.append(f"keeps {about}{format_bytes(engine.residue_bytes)}")
    return ", ".join(facts) or f"for {engine.state_s:.0f} s"
