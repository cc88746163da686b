"""The functions that a launcher runs in zygotes and their workers."""

import json
import pkgutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fma_ray.engines.base import EngineSpec, Server
from fma_ray.engines.gate import Secrets
from fma_ray.errors import FmaError


def preload(engine: str) -> None:
    with _plain_errors():
        _find(engine).preload()


def fetch(channel: socket.socket, engine: str, model: str, args: list[str]) -> None:
    """Report progress, and then the location, as lines of JSON."""

    def report(**fields: object) -> None:
        channel.sendall(json.dumps(fields).encode() + b"\n")

    with _plain_errors():
        location = _find(engine).fetch(model, args, lambda *done: report(progress=done))
    report(location=location)


def serve(
    listener: socket.socket, engine: str, spec: dict[str, Any], secrets: dict[str, str]
) -> None:
    with _plain_errors():
        _find(engine)._serve(EngineSpec(**spec), listener, Secrets(**secrets))


def _find(engine: str) -> type[Server]:
    try:
        found = pkgutil.resolve_name(engine)
    except (ImportError, AttributeError) as error:
        raise FmaError("engine_start_failed", f"Cannot import {engine}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Server)):
        raise FmaError("engine_start_failed", f"{engine} is not a subclass of fma_ray.Engine.")
    return found


@contextmanager
def _plain_errors() -> Iterator[None]:
    """A failure that names its cause needs no traceback in the log."""
    try:
        yield
    except FmaError as error:
        sys.exit(error.message)
