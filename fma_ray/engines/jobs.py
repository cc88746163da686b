"""The functions that a launcher runs in zygotes and their workers."""

import json
import pkgutil
import re
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from fma_ray.engines.base import EngineSpec, Server
from fma_ray.engines.gate import Secrets
from fma_ray.errors import FmaError
from fma_ray.model_files import hub

_ERROR_PREFIX = "[fma] Error: "


def preload(engine: str) -> None:
    with _plain_errors():
        _find(engine).preload()


def fetch(channel: socket.socket, engine: str, model: str, args: list[str], commit: str) -> None:
    """Report progress, and then the location and the hub's commit."""

    def progress(done_bytes: int, total_bytes: int) -> None:
        _report(channel, progress=(done_bytes, total_bytes))

    with _plain_errors():
        server = _find(engine)
        from_hub = server._uses_hub(model)
        pinned = [*args, "--revision", commit] if from_hub and commit else args
        location = ""
        # By its branch where it can: the hub's library then records which commit that is, and
        # `hf cache prune` and offline starts go by that record.
        if pinned != args and hub.is_new_head(model, args, commit):
            location = server.fetch(model, args, progress)
        if not location or hub.commit_at(location) != commit:
            location = server.fetch(model, pinned, progress)
    if from_hub and not commit:
        with suppress(FmaError):  # An engine that downloads for itself may have a cache of its own.
            commit = hub.commit_at(location) or hub.resolve(model, args)
    _report(channel, location=location, commit=commit)


def check(channel: socket.socket, engine: str, models: dict[str, dict[str, Any]]) -> None:
    """Report on each model. See `Check` for what is asked."""
    with _plain_errors():
        server = _find(engine)
        if any(asked["flags"] for asked in models.values()):
            server._check_args([])  # An engine that is not installed fails here, for all of them.

    def commit_of(asked: dict[str, Any]) -> str:
        model, args = asked["config"]["model"], asked["config"]["args"]
        if not (asked["hub"] and server._uses_hub(model)):
            return ""
        return hub.resolve(model, args, asked["known_commit"], needs_config=server._needs_config)

    with ThreadPoolExecutor(hub.LOOKUPS_AT_ONCE) as pool:
        commits = {name: pool.submit(commit_of, asked) for name, asked in models.items()}
    for name, asked in models.items():
        try:
            commit = commits[name].result()
            if asked["flags"] and asked["config"]["args"]:
                server._check_args(asked["config"]["args"])
        except FmaError as error:
            _report(channel, name=name, commit="", problem=" ".join(str(error).split()))
        else:
            _report(channel, name=name, commit=commit, problem="")


def serve(
    listener: socket.socket, engine: str, spec: dict[str, Any], secrets: dict[str, str]
) -> None:
    with _plain_errors():
        _find(engine)._serve(EngineSpec(**spec), listener, Secrets(**secrets))


def own_error(log: str) -> str | None:
    """Return the message of the FmaError that ended a job, from its log."""
    found = re.findall(rf"^{re.escape(_ERROR_PREFIX)}(.+)", log, re.M)
    return found[-1] if found else None


def _report(channel: socket.socket, **fields: object) -> None:
    channel.sendall(json.dumps(fields).encode() + b"\n")


def _find(engine: str) -> type[Server]:
    try:
        found = pkgutil.resolve_name(engine)
    except (ImportError, AttributeError) as error:
        message = f"Cannot import {engine}."
        raise FmaError("engine_start_failed", message, detail=str(error)) from error
    if not (isinstance(found, type) and issubclass(found, Server)):
        raise FmaError("engine_start_failed", f"{engine} is not a subclass of fma_ray.Engine.")
    return found


@contextmanager
def _plain_errors() -> Iterator[None]:
    """A failure that names its cause needs no traceback in the log."""
    try:
        yield
    except FmaError as error:
        sys.exit(f"\n{_ERROR_PREFIX}{error}")
