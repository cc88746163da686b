"""This module tracks which launchers are attached, which are joining, and which have failed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from fma_ray.controller.launchers.handle import LauncherHandle
from fma_ray.errors import FmaError
from fma_ray.protocol.launcher import LauncherApi
from fma_ray.protocol.shares import DeviceKind
from fma_ray.tasks import until

_JOIN_TIMEOUT_S = 60.0
_ANSWER_TIMEOUT_S = 3.0

T = TypeVar("T")


class LauncherPool:
    """The launchers that should exist, by id. Each is attached, has a problem, or is joining."""

    def __init__(self) -> None:
        self.attached: dict[str, LauncherHandle] = {}
        self.problems: dict[str, str] = {}  # Why each of these could not be started or attached.
        self.draining_nodes: set[str] = set()  # Their launchers are attached, and get no engine.
        self.closing = False  # The whole cluster is about to end, so no launcher will join.
        self._expected: set[str] | None = None  # None until the first call to `expect`.
        self._missing_since_s: dict[str, float] = {}
        self._attachments = 0  # How many times a launcher has been attached, or put back in use.
        self._changed = asyncio.Event()

    @property
    def joining(self) -> set[str]:
        """The launchers that are expected, and have neither been attached nor failed."""
        return (self._expected or set()) - self.attached.keys() - self.problems.keys()

    @property
    def any_overdue(self) -> bool:
        """Whether a launcher has been joining for longer than that should take."""
        cutoff_s = time.monotonic() - _JOIN_TIMEOUT_S
        joining = self.joining
        return any(
            launcher_id in joining and since_s < cutoff_s
            for launcher_id, since_s in self._missing_since_s.items()
        )

    @property
    def owned(self) -> list[LauncherHandle]:
        """The attached launchers whose GPUs are not borrowed."""
        return [launcher for launcher in self.attached.values() if not launcher.node_info.borrowed]

    @property
    def by_device_kind(self) -> dict[DeviceKind, list[LauncherHandle]]:
        found: dict[DeviceKind, list[LauncherHandle]] = {}
        for launcher in self.attached.values():
            found.setdefault(launcher.device_kind, []).append(launcher)
        return found

    @property
    def node_names(self) -> set[str]:
        return {launcher.node_name for launcher in self.attached.values()}

    def node_name(self, launcher_id: str) -> str:
        """Return what metrics call a launcher's node, or "" if that launcher is not attached."""
        launcher = self.attached.get(launcher_id)
        return launcher.node_name if launcher else ""

    def expect(self, launcher_ids: set[str]) -> None:
        """Say which launchers should exist, in place of those that were expected before."""
        now_s = time.monotonic()
        self._expected = launcher_ids
        self._missing_since_s = {
            launcher_id: self._missing_since_s.get(launcher_id, now_s)
            for launcher_id in launcher_ids - self.attached.keys()
        }
        for launcher_id in self.problems.keys() - launcher_ids:
            del self.problems[launcher_id]
        self._changed.set()

    def add(self, launcher: LauncherHandle) -> None:
        self.attached[launcher.id] = launcher
        self.problems.pop(launcher.id, None)
        self._attachments += 1
        self._changed.set()

    def remove(self, launcher_id: str) -> None:
        del self.attached[launcher_id]

    def report_problem(self, launcher_id: str, problem: str) -> None:
        """Record why a launcher cannot join, so that nothing goes on waiting for it."""
        self.problems[launcher_id] = problem
        self._changed.set()

    def set_draining(self, nodes: set[str], *, closing: bool) -> None:
        self._attachments += bool(self.draining_nodes - nodes)
        self.draining_nodes = nodes
        self.closing = closing
        self._changed.set()

    async def wait_for_another(self) -> bool:
        """Wait for one more launcher, but only while one is joining. Return whether it came."""
        before = self._attachments
        await until(
            self._changed,
            lambda: self._attachments > before or self._none_joining(),
            _JOIN_TIMEOUT_S,
        )
        return self._attachments > before

    async def wait_for_all(self, timeout_s: float = _JOIN_TIMEOUT_S) -> None:
        """Return once every expected launcher is attached or has failed, or the time is up."""
        await until(self._changed, self._none_joining, timeout_s)

    async def ask_all(
        self,
        question: Callable[[LauncherApi], Awaitable[T]],
        timeout_s: float = _ANSWER_TIMEOUT_S,
    ) -> dict[str, T]:
        """Call every attached launcher at once, and return the answers that come in time, by id."""
        answers = {}

        async def ask(launcher: LauncherHandle) -> None:
            with suppress(FmaError, TimeoutError):
                answers[launcher.id] = await asyncio.wait_for(question(launcher.api), timeout_s)

        await asyncio.gather(*map(ask, self.attached.values()))
        return answers

    def _none_joining(self) -> bool:
        return self._expected is not None and not self.joining
