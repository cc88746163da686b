"""Progress output, made by polling the server's status.

There are two kinds of line. A milestone, such as "smol: asleep", is printed once. An activity,
such as a download, is redrawn in place on a terminal and repeated every few seconds in a log file.
Each line has a key, which identifies it from one poll to the next while its text changes.
"""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Self, TypeVar

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from fma_ray.cli.report import device_label, download_text, placement_label
from fma_ray.cli.terminal import err, printable
from fma_ray.client import Client
from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState
from fma_ray.status import EngineStatus, LauncherStatus, ModelStatus, Status
from fma_ray.units import format_seconds, plural

_REPEAT_S = 5.0
_POLL_S = 0.5
_QUICK_STEP_S = 1.0  # A drain or a wake is shown only once it has taken longer than this.

T = TypeVar("T")


class ProgressDisplay:
    """Prints milestones and activities on one console. Use it as a context manager."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(
            console=console, transient=True, auto_refresh=False, redirect_stdout=False
        )
        self._milestones: dict[str, str] = {}
        self._next_repeat_s: dict[str, float] = {}

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, status: Status) -> None:
        """Print the milestones that are new in `status`, and show all of its activities."""
        milestones = _milestones(status)
        for key, line in milestones.items():
            if self._milestones.get(key) != line:
                self._console.print(printable(line))
        self._milestones = milestones
        self.show_activity(_activity(status))

    def show_activity(self, lines_by_key: Mapping[str, str]) -> None:
        """Show these activities in place of the earlier ones."""
        lines = {key: printable(line) for key, line in lines_by_key.items()}
        if self._console.is_terminal:
            self._redraw(lines)
        else:
            self._repeat_when_due(lines)

    def clear_activity(self) -> None:
        """Take the activities off the screen, so that another console can print there."""
        self._live.update(Group(), refresh=True)

    def _redraw(self, lines: Mapping[str, str]) -> None:
        texts = (Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in lines.values())
        self._live.update(Group(*texts), refresh=True)

    def _repeat_when_due(self, lines: Mapping[str, str]) -> None:
        now_s = time.monotonic()
        self._next_repeat_s = {key: self._next_repeat_s.get(key, now_s) for key in lines}
        for key, line in lines.items():
            if now_s >= self._next_repeat_s[key]:
                self._next_repeat_s[key] = now_s + _REPEAT_S
                self._console.print(line)


def with_progress(
    client: Client, *, call: Callable[[], T], activity: Callable[[Status], Mapping[str, str]]
) -> T:
    """Run a slow `call` and return its result. Meanwhile, show the `activity` in each status."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    thread = Thread(target=run, daemon=True)  # Ctrl-C does not wait for a daemon thread.
    thread.start()
    with ProgressDisplay(err) as display:
        thread.join(_POLL_S)
        while thread.is_alive():
            with suppress(FmaError):  # If the server is gone, the call itself reports that.
                display.show_activity(activity(client.status()))
            thread.join(_POLL_S)
    return result.result()


def models_named(status: Status, name: str) -> list[ModelStatus]:
    """Return the model that clients may ask for by this name, or no model if there is none."""
    return [
        model
        for model in status.models
        if name in (model.name, *model.aliases, *model.adapters, *model.presets)
    ]


def model_activity(status: Status, name: str) -> dict[str, str]:
    """Return the activity lines of the model that clients may ask for by this name."""
    return _activity(status, only={model.name for model in models_named(status, name)})


def rollout_activity(status: Status) -> dict[str, str]:
    """Return the lines that say what an apply is waiting for."""
    # A line may end with a download's amount in brackets. That changes, so the key leaves it out.
    return {line.partition(" (")[0]: line for line in status.rollout}


def _milestones(status: Status) -> dict[str, str]:
    lines: dict[str, str] = {}
    if status.ready:
        lines |= {note: f"Note: {note}" for note in status.notes}
        if not status.launchers:
            lines["devices"] = "Note: no node has a GPU or a CPU slot yet, so requests are refused."
    for launcher in status.launchers:
        devices = ", ".join(device_label(device) for device in launcher.devices)
        lines[launcher.id] = f"Launcher {launcher.id} manages {devices}."
        for engine in launcher.engines:
            # A key names the model too, so a sleeper that is swapped out is not reported again.
            for image in engine.kept:
                lines[f"{engine.id} {image.model}"] = f"{image.model}: {EngineState.ASLEEP}"
            key = f"{engine.id} {engine.model}"
            if engine.state == EngineState.AWAKE:
                lines[key] = _awake_line(engine, launcher)
            elif engine.state in (EngineState.ASLEEP, EngineState.STOPPING):
                lines[key] = f"{engine.model}: {engine.state}"
    lines |= {f"error {model.name}": model.error for model in status.models if model.error}
    return lines


def _awake_line(engine: EngineStatus, launcher: LauncherStatus) -> str:
    line = f"{engine.model}: awake on {placement_label(engine, launcher)}"
    if engine.start_s:
        line += f" ({engine.start} start, {format_seconds(engine.start_s)})"
    return line


def _activity(status: Status, only: Collection[str] | None = None) -> dict[str, str]:
    """Return a line for each download, slow engine step and queue, or for `only` these models'."""

    def is_shown(model: str) -> bool:
        return only is None or model in only

    lines = {}
    for launcher in status.launchers:
        for download in launcher.downloads:
            if is_shown(download.model):
                # The key changes once the size is known, so that a log shows that at once.
                step = "download" if download.total_bytes else "lookup"
                lines[f"{step} {download.model}"] = f"{download.model}: {download_text(download)}"
        for engine in launcher.engines:
            if is_shown(engine.model) and _is_in_a_slow_step(engine):
                lines[engine.id] = _slow_step_line(engine)
    for model in status.models:
        if is_shown(model.name) and (line := _queue_line(model)):
            lines[f"queued {model.name}"] = line
    return lines


def _slow_step_line(engine: EngineStatus) -> str:
    detail = engine.message
    if engine.state == EngineState.DRAINING and engine.in_flight:
        detail = f"{plural(engine.in_flight, 'request')} to finish"
    return f"{engine.model}: {engine.state} ({engine.state_s:.0f} s)  {detail}".rstrip()


def _queue_line(model: ModelStatus) -> str | None:
    """Say why a model's requests are held up, unless its own download or engine has a line."""
    if model.paused and model.state != EngineState.WAKING:
        paused = plural(model.paused, "request")
        return f"{model.name}: {paused} paused, because {model.why_waiting}"
    if model.waiting and model.state in ("queued", "asleep", "draining"):
        return f"{model.name}: waiting, because {model.why_waiting}"
    return None


def _is_in_a_slow_step(engine: EngineStatus) -> bool:
    if engine.state in (EngineState.DRAINING, EngineState.WAKING):
        return engine.state_s > _QUICK_STEP_S
    return engine.state == EngineState.STARTING
