"""`fma serve`: start up, say where, and tell what happens until Ctrl-C."""

import json
import logging
import os
import shlex
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import httpx

from fma_ray import ports
from fma_ray.cli.progress import Progress
from fma_ray.cli.signals import StopSignal
from fma_ray.cli.terminal import err, out
from fma_ray.client import DEFAULT_URL, Client
from fma_ray.cluster.deployment import (
    PUBLIC_ADVICE,
    Deployment,
    on_joined_ray,
    on_own_ray,
    wind_down,
)
from fma_ray.config import Config, ModelConfig
from fma_ray.config.changes import anchored
from fma_ray.devices import find_gpus
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.gateway.access import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, Access

_POLL_S = 1.0
_GIVE_UP_S = 120
_USUAL = ModelConfig(model="any")


def run(
    config: Config, directory: Path, host: str, port: int, address: str | None, *, insecure: bool
) -> None:
    if sys.platform != "linux":
        raise FmaError("unavailable", "fma serve needs Linux, to keep hold of its processes.")
    if config.kubernetes and not find_spec("kubernetes"):
        raise FmaError("unavailable", "The kubernetes section needs fma-ray's `kubernetes` extra.")
    access = Access.from_env(os.environ, insecure)
    # Ray's processes need not see them.
    admin_key, key = (os.environ.pop(v, "").strip() for v in (ADMIN_KEY_VARIABLE, API_KEY_VARIABLE))
    if not (access.may_be_public or ports.is_loopback(host)):
        message = f"Anyone who reaches {host} could use and stop your models. {PUBLIC_ADVICE}"
        raise FmaError("invalid_api_key", message)
    arguments = {
        "config": anchored(config, directory).model_dump(),
        "directory": directory,
        "access": access,
    }
    if address:
        deployment = on_joined_ray(
            arguments, host, port, address, may_be_public=access.may_be_public
        )
    else:
        if config.launchers.cpu_devices == 0:
            find_gpus(["0"])  # With no CPU slots either, its error says why nothing could run.
        port, use_gpus = ports.free_port(host, port), not config.launchers.cpu_devices
        deployment = on_own_ray(arguments, host, port, use_gpus=use_gpus)
    stop = StopSignal()
    logging.getLogger("ray.serve").disabled = True
    err.print(f"Joining Ray at {address}..." if address else "Starting Ray...")
    with suppress(KeyboardInterrupt), deployment as on:
        stop.install()  # Ray has put in a handler of its own.
        url = ports.http_url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(on.host, on.host), on.port)
        try:
            with Client(url, admin_key or key) as client:
                _narrate(client, _greeting(on, url, config, has_key=bool(key)), stop)
            _drain(url, max(m.drain_timeout for m in config.models.values() or [_USUAL]))
        finally:
            stop.cleaning_up = True


def _narrate(client: Client, greeting: str, stop: StopSignal) -> None:
    answered_at = time.monotonic()
    with Progress(err) as progress:
        while not stop.received:
            try:
                status = client.status()
            except FmaError as error:  # Ray brings a lost gateway or controller back.
                if time.monotonic() - answered_at > _GIVE_UP_S:
                    raise UnreachableError(f"The gateway has stopped answering. {error}") from None
            else:
                answered_at = time.monotonic()
                progress.show(status)
                if greeting and status.ready:
                    progress.say(greeting, out)
                    greeting = ""
            time.sleep(_POLL_S)


def _drain(url: str, timeout_s: float) -> None:
    wind_down()
    deadline_s, told = time.monotonic() + timeout_s, False
    with suppress(httpx.HTTPError, ValueError), httpx.Client(trust_env=False) as http:
        while time.monotonic() < deadline_s:
            left = http.get(f"{url}/health").json().get("requests")  # None until it has heard.
            if left == 0:
                return
            if left and not told:
                err.print(f"Requests still to finish: {left}. Ctrl-C again cuts them off.")
                told = True
            time.sleep(0.05)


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
    ]
    if not deployment.fast_path:
        lines.append(
            "This cluster's Serve was already running, so its own proxy and port are used."
        )
    lines += ["", "Try it:", f"  curl {url}/v1/chat/completions{key} \\"]
    return "\n".join([*lines, f"    -H 'Content-Type: application/json' -d {body}", ""])
