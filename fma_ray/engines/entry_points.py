"""The entry points that a launcher runs in a zygote, or in a process that it starts for one task.

The launcher names them by import path, and passes their arguments as JSON. In each, `engine` is the
import path of an `EngineServer`. They may run under another interpreter than the launcher's, such
as vLLM's, so they cannot rely on fma-ray's dependencies.

`fetch` and `check` send their results to the launcher on `channel`, as lines of JSON. An entry
point that raises FmaError prints the message as a marked line in its log, and exits.
"""

import json
import pkgutil
import re
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from fma_ray.engines.base import EngineServer, EngineSpec
from fma_ray.engines.gate import GateSecrets
from fma_ray.errors import FmaError
from fma_ray.model_files import hub
from fma_ray.processes import linux

_ERROR_PREFIX = "[fma] Error: "


def preload(engine: str) -> None:
    """Import the engine's slow modules into the zygote."""
    with _exit_on_fma_error():
        _import_server(engine).preload()


def fetch(channel: socket.socket, engine: str, model: str, args: list[str], commit: str) -> None:
    """Download a model's weights, at the hub's `commit` if one is given.

    This reports the download's progress, and finally the weights' location and their commit.
    """

    def progress(done_bytes: int, total_bytes: int) -> None:
        _report(channel, progress=(done_bytes, total_bytes))

    with _exit_on_fma_error():
        server = _import_server(engine)
        from_hub = server._uses_hub(model)
        if from_hub and commit:
            location = _fetch_commit(server, model, args, commit, progress)
        else:
            location = server.fetch(model, args, progress)
    if from_hub and not commit:
        # An engine that downloads for itself may not use the hub's cache, so the hub may be asked.
        with suppress(FmaError):
            commit = hub.commit_at(location) or hub.resolve(model, args)
    _report(channel, location=location, commit=commit)


def check(channel: socket.socket, engine: str, models: dict[str, dict[str, Any]]) -> None:
    """Check each model's flags and look up its commit on the hub, without starting the model.

    `models` holds the fields of a `ModelCheck` for each model's name. This sends one report for
    each model, with its commit or its problem.
    """
    with _exit_on_fma_error():
        server = _import_server(engine)
        if any(model_check["flags"] for model_check in models.values()):
            # If the engine is not installed, this fails once, for all of the models together.
            server._check_args([])

    with ThreadPoolExecutor(hub.LOOKUPS_AT_ONCE) as pool:
        lookups = {
            name: pool.submit(_look_up_commit, server, model_check)
            for name, model_check in models.items()
        }
    for name, model_check in models.items():
        args = model_check["config"]["args"]
        try:
            commit = lookups[name].result()
            if model_check["flags"] and args:
                server._check_args(args)
        except FmaError as error:
            one_line = " ".join(str(error).split())
            _report(channel, name=name, commit="", problem=one_line)
        else:
            _report(channel, name=name, commit=commit, problem="")


def serve(
    listener: socket.socket, engine: str, spec: dict[str, Any], secrets: dict[str, str]
) -> None:
    """Load the model and serve on `listener`, until the launcher ends this process."""
    linux.allow_many_open_files()
    with _exit_on_fma_error():
        _import_server(engine)._serve(EngineSpec(**spec), listener, GateSecrets(**secrets))


def reported_error(log: str) -> str | None:
    """Return the message of the FmaError that ended an entry point, if its log has one.

    The launcher calls this. The result is only the error's first line, which any client may see.
    """
    messages = re.findall(rf"^{re.escape(_ERROR_PREFIX)}(.+)", log, re.MULTILINE)
    return messages[-1] if messages else None


def _fetch_commit(
    server: type[EngineServer],
    model: str,
    args: list[str],
    commit: str,
    progress: Callable[[int, int], None],
) -> str:
    """Download one commit of a model on the hub, and return its location."""
    # If the model's branch is at that commit, the download goes by the branch. The hub's library
    # then records the branch's commit, and `hf cache prune` and offline starts use that record.
    if hub.is_new_head(model, args, commit):
        location = server.fetch(model, args, progress)
        if hub.commit_at(location) == commit:
            return location
    return server.fetch(model, [*args, "--revision", commit], progress)


def _look_up_commit(server: type[EngineServer], model_check: dict[str, Any]) -> str:
    """Return the commit that a model's name stands for, or "" if the hub is not to be asked."""
    model = model_check["config"]["model"]
    if not (model_check["hub"] and server._uses_hub(model)):
        return ""
    return hub.resolve(
        model,
        model_check["config"]["args"],
        model_check["known_commit"],
        needs_config=server._needs_config,
    )


def _report(channel: socket.socket, **fields: object) -> None:
    channel.sendall(json.dumps(fields).encode() + b"\n")


def _import_server(engine: str) -> type[EngineServer]:
    try:
        server = pkgutil.resolve_name(engine)
    except (ImportError, AttributeError) as error:
        message = f"Cannot import {engine}. Put its module beside the config, or install it."
        raise FmaError("engine_start_failed", message, detail=str(error)) from error
    if not (isinstance(server, type) and issubclass(server, EngineServer)):
        raise FmaError("engine_start_failed", f"{engine} is not a subclass of fma_ray.Engine.")
    return server


@contextmanager
def _exit_on_fma_error() -> Iterator[None]:
    """Exit with an FmaError's message. The message names the cause, so it needs no traceback."""
    try:
        yield
    except FmaError as error:
        sys.exit(f"\n{_ERROR_PREFIX}{error}")
