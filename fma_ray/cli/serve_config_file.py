"""Follows the config file of `fma serve`: it reports each save, and with `--watch` applies it.

This runs in the process of `fma serve`, which has the file's node and its variables. An apply goes
to the controller like any other, so a bad one changes nothing, and a later one supersedes it.
"""

import asyncio
import pkgutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Thread
from typing import Any, Protocol

from fma_ray.cli.apply import change_text
from fma_ray.cli.serve_file_saves import FileVersion, is_open_for_writing, read_version
from fma_ray.cli.terminal import err, printable
from fma_ray.cluster import names
from fma_ray.config import Config, ConfigError
from fma_ray.errors import FmaError
from fma_ray.protocol.config_file import ConfigFileApi, ConfigFileReport
from fma_ray.state import applied
from fma_ray.status import Change
from fma_ray.tasks import Tasks
from fma_ray.units import plural

POLL_S = 0.1
# A save is applied once the file has stood still for this long.
QUIET_S = 0.4
# A file that is half written can be a valid config. So one that lacks something waits longer.
REMOVAL_QUIET_S = 3.0
# A writer that keeps the file open for this long is mentioned in the status.
OPEN_NOTE_S = 5.0
RETRY_S = 5.0  # After an apply that failed through no fault of the file.
_CONTROLLER_POLL_S = 1.0
_STOP_TIMEOUT_S = 1.0


class ControllerApi(ConfigFileApi, Protocol):
    """All that the follower asks of the controller."""

    async def apply(self, new: Config, dry_run: bool) -> list[Change]: ...


@dataclass(frozen=True, kw_only=True)
class ConfigFile:
    """The file that `fma serve` was given, and how it was when the server started."""

    path: Path
    version: FileVersion | None  # It is taken before `config` is read, so that no save is missed.
    config: Config
    load: Callable[[], Config]  # Reads it again, with the same variables and options.
    watch: bool


class ConfigFileFollower:
    """Reports the file to the controller after each save, and applies it if it is watched.

    A save is compared with the previous one, and not with what is served. So the more recent of an
    edit and an `fma apply` wins, and an edit of comments undoes no apply.
    """

    def __init__(self, file: ConfigFile, state_directory: Path) -> None:
        self._file = file
        self._state_directory = state_directory
        self._tasks = Tasks()
        self._version = file.version
        # The last valid config in the file, and the apply of it that is under way or has ended.
        self._saved = ConfigFileReport(path=str(file.path), config=file.config)
        self._applying: asyncio.Task[None] | None = None
        self._unusable: ConfigFileReport | None = None  # A later version that is not a config.
        self._changed = asyncio.Event()
        self.printed_notes: set[str] = set()  # They also come back in the status.

    async def run(self, controller: ControllerApi) -> None:
        """Follow the file until this is cancelled."""
        self._tasks.spawn(self._keep_reported(controller))
        try:
            while True:
                self._on_save(await self._next_save(), controller)
        finally:
            await self._tasks.cancel()

    async def _next_save(self) -> Config | ConfigError:
        """Wait until a new version of the file is complete, and return what it holds."""
        path = self._file.path
        while True:
            await asyncio.sleep(POLL_S)
            version = read_version(path)
            quiet_s = QUIET_S if self._file.watch else POLL_S
            if version == self._version or not await self._stays(version, quiet_s):
                continue
            if self._file.watch and not await self._is_closed(version):
                continue
            loaded = await asyncio.to_thread(self._load)
            needs_longer = self._file.watch and _lacks_something(loaded, self._saved.config)
            if await self._stays(version, REMOVAL_QUIET_S - QUIET_S if needs_longer else 0):
                self._version = version
                return loaded

    async def _stays(self, version: FileVersion | None, seconds: float) -> bool:
        """Return True if the file is `version` for `seconds`, or False as soon as it is not."""
        deadline_s = time.monotonic() + seconds
        while read_version(self._file.path) == version:
            if time.monotonic() >= deadline_s:
                return True
            await asyncio.sleep(POLL_S)
        return False

    async def _is_closed(self, version: FileVersion | None) -> bool:
        """Wait until no writer has the file open. Return False if it changes first."""
        note_at_s = time.monotonic() + OPEN_NOTE_S
        while version and is_open_for_writing(self._file.path):
            if time.monotonic() >= note_at_s:
                note_at_s = float("inf")
                self._set_unusable("is still open for writing. It is applied once it is closed.")
            if not await self._stays(version, QUIET_S):
                return False
        return True

    def _load(self) -> Config | ConfigError:
        path = self._file.path
        try:
            if path.exists() and not path.is_file():  # Reading a pipe could block for good.
                return ConfigError(f"{path}: not a regular file.")
            return self._file.load()
        except ConfigError as error:
            return error
        except Exception as error:  # Whatever a file holds, the next save must still be seen.
            return ConfigError(f"{path}: {error}")

    def _on_save(self, loaded: Config | ConfigError, controller: ControllerApi) -> None:
        if isinstance(loaded, ConfigError):
            self._set_unusable(f"is not valid, so the served models stay as they are.\n{loaded}")
            return
        was_unusable, self._unusable = self._unusable, None
        self._changed.set()
        if not self._file.watch:
            self._saved = replace(self._saved, config=loaded)
        # Saving a refused config again retries it, since its cause may lie outside the file.
        elif loaded != self._saved.config or self._saved.problem:
            self._saved = replace(self._saved, config=loaded, problem="", is_being_applied=True)
            self._applying = self._tasks.spawn(self._apply(loaded, controller))
        elif was_unusable:
            self._print("is valid again.")

    async def _apply(self, config: Config, controller: ControllerApi) -> None:
        """Apply `config`, and show how that ended, unless a later save has taken its place."""
        self._print("has changed. Applying it...")
        while self._applying is asyncio.current_task():
            try:
                changes = await controller.apply(config, False)
            except FmaError as error:
                if self._applying is not asyncio.current_task():
                    return
                self._on_failure(error)
                if error.code != "unavailable":
                    return
                await asyncio.sleep(RETRY_S)
            else:
                await self._on_applied(config, changes)
                return

    def _on_failure(self, error: FmaError) -> None:
        problem = self._note(f"was not applied, so the served models stay as they are.\n{error}")
        if problem != self._saved.problem:
            self._print_note(problem)
        if error.code == "superseded":  # An administrator has chosen something else.
            problem = ""
        self._saved = replace(self._saved, problem=problem, is_being_applied=False)
        self._changed.set()

    async def _on_applied(self, config: Config, changes: list[Change]) -> None:
        with suppress(FmaError):  # The apply itself was saved.
            await asyncio.to_thread(applied.mark_as_from_file, self._state_directory, config.models)
        if self._applying is asyncio.current_task():
            self._saved = replace(self._saved, problem="", is_being_applied=False)
            self._changed.set()
        for change in changes:
            err.print(change_text(change))
        err.print(f"Applied {plural(len(changes), 'change')}." if changes else "Nothing to change.")

    def _set_unusable(self, why: str) -> None:
        problem = self._note(why)
        self._print_note(problem)
        self._unusable = replace(self._saved, config=None, problem=problem)
        self._changed.set()

    async def _keep_reported(self, controller: ControllerApi) -> None:
        """Send the report whenever it changes, and again to a controller that has restarted."""
        sent = None
        while True:
            self._changed.clear()
            report = self._unusable or self._saved
            with suppress(FmaError):
                if report is not sent or not await controller.knows_config_file():
                    await controller.report_config_file(report)
                    sent = report
            with suppress(TimeoutError):
                async with asyncio.timeout(_CONTROLLER_POLL_S):
                    await self._changed.wait()

    def _note(self, predicate: str) -> str:
        return f"The config file {self._file.path} {predicate}"

    def _print(self, predicate: str) -> None:
        err.print(printable(self._note(predicate)))

    def _print_note(self, note: str) -> None:
        self.printed_notes.add(note)
        err.print(printable(note), style="yellow")


@contextmanager
def following(follower: ConfigFileFollower) -> Iterator[None]:
    """Run the follower in a thread for the duration of the block. Ray must be connected."""
    stopped: Future[None] = Future()

    async def follow() -> None:
        while not (controller := await pkgutil.resolve_name(names.CONTROLLER_FINDER)()):
            await asyncio.sleep(_CONTROLLER_POLL_S)
        await follower.run(controller)

    async def follow_until_stopped() -> None:
        tasks = Tasks()
        tasks.spawn(follow())
        await asyncio.wrap_future(stopped)
        await tasks.cancel()

    thread = Thread(target=asyncio.run, args=[follow_until_stopped()], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set_result(None)
        thread.join(_STOP_TIMEOUT_S)


def _lacks_something(new: Config | ConfigError, old: Config | None) -> bool:
    """Return whether `new` lacks a model or a setting of `old`, or has only the start of one."""
    if isinstance(new, ConfigError) or old is None:
        return False
    return _is_cut_short(
        new.model_dump(exclude_defaults=True), old.model_dump(exclude_defaults=True)
    )


def _is_cut_short(new: Any, old: Any) -> bool:
    if isinstance(new, dict) and isinstance(old, dict):
        return any(key not in new or _is_cut_short(new[key], old[key]) for key in old)
    if isinstance(new, str | list) and isinstance(old, str | list):
        return len(new) < len(old)
    return False
