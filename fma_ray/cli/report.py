"""The status, as a table."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fma_ray.cli.terminal import plain
from fma_ray.status import DeviceStatus, DownloadStatus, EngineStatus, Status
from fma_ray.units import format_bytes, format_seconds

_COLOURS = {"awake": "green", "asleep": "blue", "failed": "red", "stopped": "dim"}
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


def render(status: Status) -> RenderableType:
    table = Table(box=None, pad_edge=False)
    for title in ("MODEL", "STATE", "DEVICE", "ACTIVE", "WAITING", "PID", "DETAIL"):
        table.add_column(title, overflow="fold")
    places: dict[str, tuple[str, EngineStatus]] = {}
    downloads: dict[str, str] = {}
    above = []
    for launcher in status.launchers:
        labels = {device.id: device_label(device) for device in launcher.devices}
        held = (
            f"{labels[d.id]}: {d.name}, {format_bytes(d.memory_bytes)}"
            if d.memory_bytes
            else labels[d.id]
            for d in launcher.devices
        )
        above.append(f"Launcher {launcher.id} holds {'; '.join(held)}")
        prefix = f"{launcher.id} " if len(status.launchers) > 1 else ""
        places |= {e.model: (prefix + labels[e.devices[0]], e) for e in launcher.engines}
        downloads |= {download.model: download_text(download) for download in launcher.downloads}
    for model in status.models:
        place, engine = places.get(model.name, ("", None))
        numbers = (engine and engine.in_flight, model.waiting, engine and engine.pid)
        table.add_row(
            Text(model.name),
            Text(model.state, _COLOURS.get(model.state, "yellow")),
            Text(place),
            *("" if number is None else str(number) for number in numbers),
            Text(downloads.get(model.name) or (_detail(engine) if engine else "")),
        )
    below = [model.error for model in status.models if model.error] + status.notes
    return Group(
        *(Text(line, overflow="fold") for line in above or ["No launcher is running."]),
        "",
        table,
        *(Text("\n" + plain(line), "yellow", overflow="fold", no_wrap=False) for line in below),
    )


def _detail(engine: EngineStatus) -> str:
    if engine.state == "awake" and engine.start_s is not None:
        return f"{engine.start} in {format_seconds(engine.start_s)}"
    if engine.state == "asleep" and engine.residue_bytes is not None:
        return f"keeps {'about ' * engine.residue_is_estimate}{format_bytes(engine.residue_bytes)}"
    return f"for {engine.state_s:.0f} s"
