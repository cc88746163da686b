"""Formats the server's status as the text that `fma status` prints.

The progress lines of other commands use the same words for devices and downloads.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fma_ray.cli.terminal import printable
from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.memory import Tier
from fma_ray.status import (
    DeviceStatus,
    DownloadStatus,
    EngineStatus,
    GatewayStatus,
    KeptImageStatus,
    LauncherStatus,
    ModelStatus,
    NodeStatus,
    Status,
)
from fma_ray.units import format_bytes, format_names, format_seconds, plural

_COLUMNS = ("MODEL", "KIND", "STATE", "DEVICE", "ACTIVE", "WAITING", "PID", "DETAIL")
# Every other state is temporary, and is shown in yellow.
_STATE_COLOURS = {"awake": "green", "asleep": "blue", "failed": "red", "stopped": "dim"}
_TIER_TEXTS: dict[str | None, str] = {
    Tier.HOST: "weights in host memory",
    Tier.DISK: "weights on disk",
}
_BAR_WIDTH = 20
_GATEWAYS_SHOWN = 4

_Row = dict[str, Text]  # The cells that are not empty, by their column.


@dataclass(frozen=True, kw_only=True)
class _PlacedEngine:
    engine: EngineStatus
    placement: str  # The text of its DEVICE cell.


def render(status: Status) -> RenderableType:
    """Lay out the launchers, then a table of models, then anything that needs attention."""
    heading = [_launcher_line(launcher) for launcher in status.launchers]
    heading = heading or ["No launcher is running."]
    if status.gateways:
        heading.append(_gateways_line(status.gateways))
    heading += [_node_line(node) for node in status.nodes]
    return Group(
        *(_paragraph(line) for line in heading),
        "",
        _model_table(status),
        *(_paragraph("\n" + notice, style="yellow") for notice in _notices(status)),
    )


def device_label(device: DeviceStatus) -> str:
    """Name a launcher's device, with its portion if the launcher has less than all of it."""
    if device.kind == "gpu" and device.portion < 1:
        return f"{_device_name(device)} ({device.portion:g} of it)"
    return _device_name(device)


def placement_label(engine: EngineStatus, launcher: LauncherStatus) -> str:
    """Name an engine's devices, with its share if that is less than the launcher's portion."""
    devices = [device for device in launcher.devices if device.id in engine.devices]
    first = devices[0]
    if len(devices) > 1:
        kind = "CPU slots" if first.kind == "cpu" else "GPUs"
        return f"{kind} {','.join(str(device.index) for device in devices)}"
    if 0 < engine.share < first.portion:
        return f"{_device_name(first)} ({engine.share:.3g} of it)"
    return device_label(first)


def download_text(download: DownloadStatus) -> str:
    """Describe a download, with a progress bar once its size is known."""
    if not download.total_bytes:
        return "looking for its files"
    filled = min(_BAR_WIDTH, _BAR_WIDTH * download.done_bytes // download.total_bytes)
    bar = ("#" * filled).ljust(_BAR_WIDTH, ".")
    amount = f"{format_bytes(download.done_bytes)} of {format_bytes(download.total_bytes)}"
    return f"downloading [{bar}] {amount}"


def _paragraph(text: str, style: str = "") -> Text:
    """Return text that wraps at the console's width. By default, a group would crop it."""
    return Text(printable(text), style, overflow="fold", no_wrap=False)


def _device_name(device: DeviceStatus) -> str:
    return f"CPU slot {device.index}" if device.kind == "cpu" else f"GPU {device.index}"


def _gateways_line(gateways: list[GatewayStatus]) -> str:
    addresses = [f"{gateway.name}:{gateway.port}" for gateway in gateways]
    return f"Further gateways listen on {format_names(addresses, _GATEWAYS_SHOWN)}."


def _launcher_line(launcher: LauncherStatus) -> str:
    devices = "; ".join(_device_with_memory(device) for device in launcher.devices)
    line = f"Launcher {launcher.id} manages {devices}."
    if launcher.draining:
        line += " Its node is draining."
    used = []
    if launcher.host_bytes:
        used.append(_budget_text("host memory", launcher.host_bytes, launcher.host_budget_bytes))
    if launcher.disk_bytes:
        used.append(_budget_text("disk space", launcher.disk_bytes, launcher.disk_budget_bytes))
    if used:
        line += f" Sleepers use {' and '.join(used)}."
    return line


def _device_with_memory(device: DeviceStatus) -> str:
    if not device.memory_bytes:
        return device_label(device)
    return f"{device_label(device)}: {device.name}, {format_bytes(device.memory_bytes)}"


def _budget_text(resource: str, used_bytes: int, budget_bytes: int) -> str:
    return f"{format_bytes(used_bytes)} of {resource} (limit {format_bytes(budget_bytes)})"


def _node_line(node: NodeStatus) -> str:
    line = f"Node {node.name} has {node.used} of {plural(node.gpus, 'GPU')} in use"
    for gpu, pods in node.holders.items():
        if len(pods) > 1:
            line += f"; {', '.join(pods)} share {gpu}"
    return line


def _model_table(status: Status) -> Table:
    """Build a table with a row for each engine, and for each model that has no engine."""
    engines: defaultdict[str, list[_PlacedEngine]] = defaultdict(list)
    kept: dict[str, tuple[KeptImageStatus, _PlacedEngine]] = {}
    for placed in _placed_engines(status):
        engines[placed.engine.model].append(placed)
        kept |= {image.model: (image, placed) for image in placed.engine.kept}
    downloads = {
        download.model: download_text(download)
        for launcher in status.launchers
        for download in launcher.downloads
    }
    has_kinds = any(model.kind for model in status.models)
    titles = [title for title in _COLUMNS if has_kinds or title != "KIND"]
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold")
    for model in status.models:
        if model.name in engines:
            rows = [
                _engine_row(model, placed, is_first=index == 0)
                for index, placed in enumerate(engines[model.name])
            ]
        elif model.name in kept:
            rows = [_kept_row(model, *kept[model.name])]
        else:
            rows = [_model_row(model, download=downloads.get(model.name))]
        for row in rows:
            cells = row | {"KIND": Text(model.kind or "")}
            table.add_row(*(cells.get(title) for title in titles))
    return table


def _placed_engines(status: Status) -> Iterator[_PlacedEngine]:
    for launcher in status.launchers:
        prefix = f"{launcher.id} " if len(status.launchers) > 1 else ""
        for engine in launcher.engines:
            yield _PlacedEngine(engine=engine, placement=prefix + placement_label(engine, launcher))


def _model_row(model: ModelStatus, download: str | None) -> _Row:
    share = [f"takes {model.share}"] if model.share else []
    return {
        "MODEL": Text(model.name),
        "STATE": _state_cell(model.state),
        "WAITING": _number_cell(model.waiting),
        "DETAIL": Text(download or ", ".join([*share, *_model_facts(model)])),
    }


def _kept_row(model: ModelStatus, image: KeptImageStatus, keeper: _PlacedEngine) -> _Row:
    """Describe a model whose image is kept by the engine of another."""
    weights = f"{format_bytes(image.image_bytes)} of {_TIER_TEXTS.get(image.tier, 'weights')}"
    facts = [f"shares {keeper.engine.model}'s engine", weights, *_model_facts(model)]
    return {
        "MODEL": Text(model.name),
        "STATE": _state_cell(model.state),
        "DEVICE": Text(keeper.placement),
        "ACTIVE": _number_cell(0),
        "WAITING": _number_cell(model.waiting),
        "PID": _number_cell(keeper.engine.pid),
        "DETAIL": Text(", ".join(facts)),
    }


def _engine_row(model: ModelStatus, placed: _PlacedEngine, *, is_first: bool) -> _Row:
    engine = placed.engine
    facts = [*_engine_facts(engine), *_model_facts(model, len(engine.loaded_adapters))]
    return {
        "MODEL": Text(model.name, "" if is_first else "dim"),
        "STATE": _state_cell(engine.state),
        "DEVICE": Text(placed.placement),
        "ACTIVE": _number_cell(engine.in_flight),
        # Requests wait for a model, not for an engine, so only its first row counts them.
        "WAITING": _number_cell(model.waiting if is_first else None),
        "PID": _number_cell(engine.pid),
        "DETAIL": Text(", ".join(facts)),
    }


def _state_cell(state: str) -> Text:
    return Text(state, _STATE_COLOURS.get(state, "yellow"))


def _number_cell(number: int | None) -> Text:
    return Text("" if number is None else str(number))


def _engine_facts(engine: EngineStatus) -> list[str]:
    facts = [f"{plural(engine.paused, 'request')} paused"] if engine.paused else []
    if engine.state == EngineState.AWAKE and engine.start_s is not None:
        facts.append(f"{engine.start} start in {format_seconds(engine.start_s)}")
        if engine.pinned:
            facts.append("pinned")
    if engine.tier in _TIER_TEXTS:
        facts.append(_TIER_TEXTS[engine.tier])
    if engine.state == EngineState.ASLEEP and engine.residue_bytes is not None:
        about = "about " if engine.residue_is_estimate else ""
        facts.append(f"keeps {about}{format_bytes(engine.residue_bytes)} on the GPU")
    facts = facts or [f"for {engine.state_s:.0f} s"]
    if engine.kept:
        facts.append(plural(len(engine.kept), "kept image"))
    return facts


def _model_facts(model: ModelStatus, loaded_adapters: int = 0) -> Iterator[str]:
    """Yield what is unusual about a model. It may have too many adapters and presets to name."""
    if model.lowered_from:
        yield f"context lowered from {model.lowered_from} to {model.max_model_len}"
    if not model.can_sleep:
        yield "cannot sleep"
    if model.adapters:
        adapters = plural(len(model.adapters), "adapter")
        yield f"{loaded_adapters} of {adapters} loaded" if loaded_adapters else adapters
    if model.presets:
        yield plural(len(model.presets), "preset")


def _notices(status: Status) -> Iterator[str]:
    """Yield the paragraphs that go below the table."""
    queues = [_queue_line(model) for model in status.models if model.waiting or model.paused]
    if queues:
        yield "\n".join(queues)
    yield from status.rollout
    yield from (model.error for model in status.models if model.error)
    yield from status.notes


def _queue_line(model: ModelStatus) -> str:
    """Say how many of a model's requests wait or are paused, for how long, and why."""
    waiting = f"{_requests_are(model.waiting)} waiting for {model.name} {_so_far(model.waited_s)}"
    paused = f"{_requests_are(model.paused)} paused on {model.name} {_so_far(model.paused_s)}"
    clauses = [text for text, count in ((waiting, model.waiting), (paused, model.paused)) if count]
    return f"{', and '.join(clauses)}: {model.why_waiting}."


def _requests_are(count: int) -> str:
    return f"{plural(count, 'request')} {'is' if count == 1 else 'are'}"


def _so_far(seconds: float | None) -> str:
    return f"({seconds or 0:.0f} s so far)"
