"""Telling a person what is going on, from one status after another."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Self, TypeVar

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from fma_ray.cli.report import device_label, download_text, place_text
from fma_ray.cli.terminal import err, plain
from fma_ray.client import Client
from fma_ray.errors import FmaError
from fma_ray.status import Status
from fma_ray.units import format_seconds

_REPEAT_S = 5.0
_POLL_S = 0.5

T = TypeVar("T")


class Progress:
    """On a terminal, work under way is redrawn in place. In a file, it is repeated now and then."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(
            console=console, transient=True, auto_refresh=False, redirect_stdout=False
        )
        self._said: dict[str, str] = {}
        self._repeated_at: dict[str, float] = {}

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, status: Status) -> None:
        """Print what is new in `status`, and show all work under way."""
        news = dict(_news(status))
        for key, line in news.items():
            if line and self._said.get(key) != line:
                self._console.print(plain(line))
        self._said = news
        self.show_work({key: line for _, key, line in _under_way(status)})

    def show_work(self, lines_by_key: Mapping[str, str]) -> None:
        work = {key: plain(line) for key, line in lines_by_key.items()}
        if self._console.is_terminal:
            lines = (Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in work.values())
            self._live.update(Group(*lines), refresh=True)
            return
        now = time.monotonic()
        self._repeated_at = {key: self._repeated_at.get(key, now - _REPEAT_S) for key in work}
        for key, line in work.items():
            if now >= self._repeated_at[key] + _REPEAT_S:
                self._repeated_at[key] = now
                self._console.print(line)

    def say(self, text: str, console: Console) -> None:
        """Print on another console, which may share the screen."""
        self._live.update(Group(), refresh=True)
        console.print(text)


def with_progress(
    client: Client, call: Callable[[], T], lines: Callable[[Status], Mapping[str, str]]
) -> T:
    """Return the result of a slow `call`, and show the `lines` of the status while it lasts."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = Thread(target=run, daemon=True)  # A daemon, so that Ctrl-C does not wait for it.
    thread.start()
    with Progress(err) as progress:
        thread.join(_POLL_S)
        while thread.is_alive():
            with suppress(FmaError):  # If the server has gone, the call says so.
                progress.show_work(lines(client.status()))
            thread.join(_POLL_S)
    return outcome.result()


def model_lines(status: Status, name: str) -> dict[str, str]:
    """Return the work under way for the model with this name or alias."""
    names = {model.name for model in status.models if name in (model.name, *model.aliases)}
    return {key: line for model, key, line in _under_way(status) if model in names}


def rollout_lines(status: Status) -> dict[str, str]:
    """Return what an apply waits for. A download's amount does not make its line a new one."""
    return {line.partition(" (")[0]: line for line in status.rollout}


def _news(status: Status) -> Iterator[tuple[str, str]]:
    """A key and a line for each fact. A line is worth printing when it changes."""
    if status.ready:
        yield from ((note, f"Note: {note}") for note in status.notes)
        if not status.launchers:
            yield "devices", "Note: no node has a device yet, so requests are refused."
    for launcher in status.launchers:
        devices = ", ".join(map(device_label, launcher.devices))
        yield launcher.id, f"Launcher {launcher.id} holds {devices}."
        for engine in launcher.engines:
            if engine.state == "awake":
                how = (
                    f" ({engine.start}, {format_seconds(engine.start_s)})" if engine.start_s else ""
                )
                yield engine.id, f"{engine.model}: awake on {place_text(engine, launcher)}{how}"
            elif engine.state in ("asleep", "stopping"):
                yield engine.id, f"{engine.model}: {engine.state}"
    yield from ((f"error {model.name}", model.error) for model in status.models if model.error)


def _under_way(status: Status) -> Iterator[tuple[str, str, str]]:
    """A model, a key and a line for each piece of work."""
    for launcher in status.launchers:
        for download in launcher.downloads:
            key = f"download {download.model} {bool(download.total_bytes)}"
            yield download.model, key, f"{download.model}: {download_text(download)}"
        for engine in launcher.engines:
            if engine.state == "starting" or (
                engine.state in ("draining", "waking") and engine.state_s > 1
            ):
                line = f"{engine.model}: {engine.state}, {engine.state_s:.0f} s  {engine.message}"
                yield engine.model, engine.id, line.rstrip()
    for model in status.models:
        if model.waiting and model.state in ("queued", "asleep"):
            yield model.name, f"queued {model.name}", f"{model.name} waits: {model.why_waiting}"
