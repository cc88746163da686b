"""Runs a server as a child of the engine's process, and ties the lives of the two together.

Nothing here stops the server. It is in the engine's process group, so the supervisor does that.
"""

import errno
import http.client
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import NoReturn

from fma_ray import masking
from fma_ray.engines.command.driver import EXITED_PREFIX, WAITING_PREFIX
from fma_ray.engines.command.port import HOST, is_on_all_interfaces
from fma_ray.engines.command.settings import DEFAULT_HEALTH, NO_HEALTH
from fma_ray.errors import FmaError
from fma_ray.processes import linux
from fma_ray.processes.process_tree import describe_exit

# The pause between two polls is this part of the wait so far, within the two limits. So a start is
# noticed at once, and a long one does not fill the server's log with health checks.
_POLL_FRACTION = 0.02
_MIN_POLL_S = 0.002
_MAX_POLL_S = 0.25
_PROBE_TIMEOUT_S = 5.0
# A server that gives a 4xx on the default path for this long lacks that route, and its device is
# better given back. On a path that the user chose, a 4xx may mean that it is still loading.
_WRONG_ROUTE_S = 10.0


@dataclass(frozen=True, kw_only=True)
class ServerCommand:
    """How to run one server, and how to talk to it."""

    argv: Sequence[str]
    model_name: str  # The `model` in each request that it is sent.
    health: str = DEFAULT_HEALTH
    api_key: str = ""  # It is sent as a bearer token, unless it is empty.
    env: Mapping[str, str] = field(default_factory=dict)  # On top of the engine's own.
    has_timings: bool = False  # Whether it is known to be llama-server, which counts in `timings`.

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}


def start(command: ServerCommand, port: int) -> None:
    """Run the server, and return once it is healthy. This process exits whenever the server does.

    Raise FmaError if it cannot be run, or will never be fit to serve. There is no deadline here.
    """
    print(f"[fma] Running {masking.mask_command(command.argv)}", flush=True)
    process = _spawn(command)
    threading.Thread(target=_exit_with, args=(process,), daemon=True).start()
    _wait_until_healthy(command, port)


def note_unhealthy(problem: str) -> None:
    """Say in the log what is wrong with the server. The driver may quote `problem` to clients."""
    print(f"{WAITING_PREFIX}{problem}.", flush=True)


def _spawn(command: ServerCommand) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command.argv,
            env={**os.environ, **command.env},
            # This ends the server even if its supervisor and its launcher are killed together.
            preexec_fn=partial(linux.die_with_parent, signal.SIGTERM),
        )
    except OSError as error:
        program = Path(command.argv[0]).name
        message = f"the program {program} cannot be run: {error.strerror}"
        if error.errno == errno.ENOENT:
            message = (
                f"the program {program} was not found. Install it on the launcher's node, or give "
                "its full path in `command`"
            )
        raise FmaError("engine_start_failed", message) from None


def _exit_with(process: subprocess.Popen[bytes]) -> NoReturn:
    """Wait for the server to end, and end in the same way, so that the launcher sees how it did."""
    exit_code = process.wait()
    # The server may have left a line unfinished.
    sys.stdout.write(f"\n{EXITED_PREFIX}{describe_exit(exit_code)}.\n")
    sys.stdout.flush()
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        linux.raise_with_default_action(-exit_code)
    os._exit(exit_code)


def _wait_until_healthy(command: ServerCommand, port: int) -> None:
    began_s = time.monotonic()
    last_problem, problem_since_s = "", began_s
    while True:
        status, problem = _probe(command, port)
        if is_on_all_interfaces(port):
            raise FmaError(
                "engine_start_failed",
                "its server listens on all interfaces, where anyone could reach it without going "
                f"through fma-ray. Have it listen on {HOST} only, such as with --host {HOST}",
            )
        if not problem:
            return
        now_s = time.monotonic()
        if problem != last_problem:
            note_unhealthy(problem)
            last_problem, problem_since_s = problem, now_s
        is_route_missing = status // 100 == 4 and command.health == DEFAULT_HEALTH
        if is_route_missing and now_s - problem_since_s > _WRONG_ROUTE_S:
            advice = (
                "Set the model's `health` to a path on which the server answers 200, or to none"
            )
            raise FmaError("engine_start_failed", f"{problem}. {advice}")
        time.sleep(min(max((now_s - began_s) * _POLL_FRACTION, _MIN_POLL_S), _MAX_POLL_S))


def _probe(command: ServerCommand, port: int) -> tuple[int, str]:
    """Return the status of one health check or 0, and what is wrong or an empty string."""
    with closing(http.client.HTTPConnection(HOST, port, timeout=_PROBE_TIMEOUT_S)) as connection:
        try:
            connection.connect()
        except OSError:
            return 0, f"nothing listens on {HOST} at ${{PORT}}"
        if command.health == NO_HEALTH:
            return 0, ""
        with suppress(OSError, http.client.HTTPException):
            connection.request("GET", command.health, headers=command.headers)
            response = connection.getresponse()
            response.read()
            if response.status == HTTPStatus.OK:
                return response.status, ""
            return response.status, f"GET {command.health} answers with HTTP {response.status}"
        return 0, f"GET {command.health} gets no answer"
