"""`fma serve`: start up, say where, and tell what happens until Ctrl-C."""

import json
import logging
import os
import secrets
import shlex
import sys
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx

from fma_ray import ports
from fma_ray.cli.progress import Progress
from fma_ray.cli.signals import StopSignal
from fma_ray.cli.terminal import err, out, plain
from fma_ray.client import DEFAULT_URL, Client
from fma_ray.cluster.deployment import (
    PUBLIC_ADVICE,
    Deployment,
    PublishToken,
    on_joined_ray,
    on_own_ray,
    wind_down,
)
from fma_ray.config import Config
from fma_ray.config.changes import with_absolute_paths
from fma_ray.devices import find_gpus
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.gateway.auth import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, Access
from fma_ray.state import admin_token, applied
from fma_ray.state import directory as state

_POLL_S = 1.0
_MOST_SILENT_POLLS = 120


@dataclass(frozen=True, kw_only=True)
class Listen:
    """Where the gateway listens, and on which Ray."""

    host: str
    port: int
    ray_address: str | None
    insecure: bool


def run(
    config: Config, directory: Path, source: Path | None, listen: Listen, state_dir: Path | None
) -> None:
    """`source` is the config's file, if it has one. Relative paths start at `directory`."""
    if sys.platform != "linux":
        raise FmaError("unavailable", "fma serve needs Linux, to keep hold of its processes.")
    if config.kubernetes and not find_spec("kubernetes"):
        raise FmaError("unavailable", "The kubernetes section needs fma-ray's `kubernetes` extra.")
    token, on_loopback = secrets.token_urlsafe(), ports.is_loopback(listen.host)
    access = Access.from_env(
        os.environ, listen.insecure, local_token=token, on_loopback=on_loopback
    )
    # Ray's processes need not see them.
    _, key = (os.environ.pop(name, "").strip() for name in (ADMIN_KEY_VARIABLE, API_KEY_VARIABLE))
    if not (access.may_be_public or on_loopback):
        message = f"Anyone who reaches {listen.host} could use your models. {PUBLIC_ADVICE}"
        raise FmaError("invalid_api_key", message)
    if not listen.ray_address:
        if config.launchers.cpu_devices == 0:
            find_gpus(["0"])  # With no CPU slots either, its error says why nothing could run.
        listen = replace(listen, port=ports.free_port(listen.host, listen.port))
    config = with_absolute_paths(config, directory)
    user_directory = state.user_directory()  # Now, because a local Ray changes HOME.
    names = [model.model for model in config.models.values()]
    if source:  # The file itself may be a link that is pointed elsewhere, as in a ConfigMap.
        names = [str(source.parent.resolve() / source.name)]
    wanted = state_dir.expanduser().absolute() if state_dir else state.default_directory(names)
    with state.claimed(wanted, is_default=not state_dir) as folder:
        if folder != wanted:
            err.print(plain(f"Another server has this config, so this one's state is in {folder}"))
        resumed = applied.resume(folder, config, source)
        for note in resumed.notes:
            err.print(plain(note), style="yellow")
        config = resumed.config
        arguments = {
            "config": config.model_dump(),
            "directory": directory,
            "access": access,
            "state": {"path": folder, "weights": resumed.weights},
        }
        stop = StopSignal()
        published = partial(admin_token.published, token, own=folder, users=user_directory)
        with (
            suppress(KeyboardInterrupt),
            _deployment(arguments, config, listen, access, published) as on,
        ):
            stop.install()  # Ray has put in a handler of its own.
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(on.host, on.host)
            url = ports.http_url(host, on.port)
            try:
                with Client(url, token) as client:
                    greeting = _greeting(on, url, config, has_key=bool(key))
                    _narrate(client, greeting, stop)
                _drain(url)
            finally:
                stop.cleaning_up = True


def _deployment(
    arguments: dict[str, Any],
    config: Config,
    listen: Listen,
    access: Access,
    published: PublishToken,
) -> AbstractContextManager[Deployment]:
    logging.getLogger("ray.serve").disabled = True
    host, port, address = listen.host, listen.port, listen.ray_address
    err.print(f"Joining Ray at {address}..." if address else "Starting Ray...")
    if address:
        return on_joined_ray(
            arguments, host, port, address, published, may_be_public=access.may_be_public
        )
    return on_own_ray(arguments, host, port, published, use_gpus=not config.launchers.cpu_devices)


def _narrate(client: Client, greeting: str, stop: StopSignal) -> None:
    silent_polls = 0  # Not a time, which would also pass while the whole machine is paused.
    with Progress(err) as progress:
        while not stop.received:
            try:
                status = client.status()
            except FmaError as error:  # Ray brings a lost gateway or controller back.
                # Without a controller, awake models are served all the same.
                silent_polls = 0 if _health(client.url) is not None else silent_polls + 1
                if silent_polls > _MOST_SILENT_POLLS:
                    raise UnreachableError(f"The gateway has stopped answering. {error}") from None
            else:
                silent_polls = 0
                progress.show(status)
                if greeting and status.ready:
                    progress.say(greeting, out)
                    greeting = ""
            time.sleep(_POLL_S)


def _drain(url: str) -> None:
    deadline_s, told = time.monotonic() + wind_down(), False
    while time.monotonic() < deadline_s and (health := _health(url)):
        left = health.get("requests")  # None until the gateway has heard.
        if left == 0:
            return
        if left and not told:
            err.print(f"Requests still to finish: {left}. Ctrl-C again cuts them off.")
            told = True
        time.sleep(0.05)


def _health(url: str) -> dict[str, Any] | None:
    with suppress(httpx.HTTPError, ValueError):
        return dict(httpx.get(f"{url}/health", trust_env=False, verify=False).json())
    return None


def _greeting(deployment: Deployment, url: str, config: Config, *, has_key: bool) -> str:
    names = list(config.models) or ["NAME"]
    request = {"model": names[0], "messages": [{"role": "user", "content": "Hello!"}]}
    body = shlex.quote(json.dumps(request | {"max_tokens": 40}))
    key = ' -H "Authorization: Bearer $FMA_API_KEY"' if has_key else ""
    lines = [
        "",
        f"Serving {', '.join(names[:8])}" + (f" and {len(names) - 8} more" * (len(names) > 8))
        if not config.kubernetes
        else f"Serving the config and the namespace {config.kubernetes.namespace}",
        f"  OpenAI base URL  {url}/v1",
        f"  Status page      {url}/ui",
        f"  Ray dashboard    {deployment.dashboard_url or 'not running on this cluster'}",
        f"  Status           fma status{f' --url {url}' * (url != DEFAULT_URL)}",
        f"  Admin token      {deployment.token_file}",
    ]
    if not deployment.fast_path:
        lines.append(
            "This cluster's Serve was already running, so its own proxy and port are used."
        )
    lines += ["", "Try it:", f"  curl {url}/v1/chat/completions{key} \\"]
    return "\n".join([*lines, f"    -H 'Content-Type: application/json' -d {body}", ""])
