"""`fma wake`, `fma sleep` and `fma stop`, which change a model's state manually."""

import time
from collections.abc import Callable

from fma_ray.cli import options
from fma_ray.cli.progress import model_activity, models_named, with_progress
from fma_ray.cli.terminal import out
from fma_ray.client import DEFAULT_URL, Client
from fma_ray.protocol.engine import StartKind
from fma_ray.units import format_seconds


def wake(model: options.ModelName, url: options.Url = DEFAULT_URL) -> None:
    """Wake or start a model, and wait until it can serve."""
    began_s = time.monotonic()
    start = _run(Client.wake, model, url)
    if start == StartKind.AWAKE:
        out.print(f"{model} is already awake.")
    else:
        elapsed = format_seconds(time.monotonic() - began_s)
        out.print(f"{model} is awake ({start} start, {elapsed}).")


def sleep(model: options.ModelName, url: options.Url = DEFAULT_URL) -> None:
    """Let a model's requests finish, then put it to sleep.

    The next request for the model wakes it again. An engine that cannot sleep is stopped.
    """
    state = _run(Client.sleep, model, url)
    if state == "stopped" and not _can_sleep(model, url):
        out.print(f"{model} is stopped, because its engine cannot sleep.")
    else:
        out.print(f"{model} is {state}.")


def stop(model: options.ModelName, url: options.Url = DEFAULT_URL) -> None:
    """Let a model's requests finish, then stop its engine.

    The next request for the model starts a new engine.
    """
    out.print(f"{model} is {_run(Client.stop, model, url)}.")


def _can_sleep(name: str, url: str) -> bool:
    with Client(url) as client:
        return all(model.can_sleep for model in models_named(client.status(), name))


def _run(command: Callable[[Client, str], str], model: str, url: str) -> str:
    """Run a command, and show meanwhile what it waits for. Return its result."""
    client = Client(url)
    return with_progress(
        client,
        call=lambda: command(client, model),
        activity=lambda status: model_activity(status, model),
    )
