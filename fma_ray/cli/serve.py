"""`fma serve`, which starts the server and runs it until it is told to stop.

It checks what it can before Ray starts, locks the state directory, and deploys the application
(see `fma_ray.cluster.deployment`). Requests never pass through this process.
"""

import logging
import os
import secrets
import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from fma_ray import ports
from fma_ray.cli import options, serve_progress
from fma_ray.cli.serve_banner import ready_banner
from fma_ray.cli.serve_config_file import ConfigFile, ConfigFileFollower, following
from fma_ray.cli.serve_file_saves import read_version
from fma_ray.cli.serve_signals import StopSignal
from fma_ray.cli.terminal import err, printable
from fma_ray.client import Client
from fma_ray.cluster.deployment import PUBLIC_ADVICE, Deployment, on_joined_ray, on_own_ray
from fma_ray.config import Config, from_arguments, load
from fma_ray.devices import find_gpus
from fma_ray.errors import FmaError
from fma_ray.gateway.auth import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, Access
from fma_ray.keys import KeySet
from fma_ray.protocol.adapters import PinsByModel
from fma_ray.protocol.revision import WeightsId
from fma_ray.state import admin_token, applied, directory, keys

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True, kw_only=True)
class _Credentials:
    access: Access  # What the gateway checks requests against.
    admin_token: str


@dataclass(frozen=True, kw_only=True)
class _ServerSpec:
    """Everything that is decided before Ray starts."""

    config: Config
    config_directory: Path
    config_file: ConfigFile | None  # None if there is no file that could be read again.
    weights: dict[str, WeightsId]  # The exact weights that models keep from the last run.
    adapters: PinsByModel  # Likewise for their adapters.
    state_directory: Path
    credentials: _Credentials
    host: str
    port: int
    ray_address: str | None  # None means that this process starts a Ray of its own.


def serve(
    sources: options.ConfigOrModels,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")
    ] = 8000,
    cpu_devices: Annotated[
        int | None,
        typer.Option(
            min=0, max=1024, help="How many CPU slots stand in for GPUs on a node that has none."
        ),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(help="Join this Ray cluster (HOST:PORT, or auto) instead of starting one."),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow a public --host without any key.")
    ] = False,
    state_dir: Annotated[
        Path | None,
        typer.Option(
            envvar="FMA_STATE_DIR", help="Where to keep applied models, keys and the request log."
        ),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Apply the config file whenever it is saved.")
    ] = False,
) -> None:
    """Serve models behind one OpenAI-compatible endpoint, until Ctrl-C."""
    version = read_version(Path(sources[0]))
    loaded = from_arguments(sources, ask_hub=True)
    config = _as_served(loaded.config, loaded.directory, cpu_devices)
    config_file = None
    if loaded.file and version:
        reload = partial(_reload, loaded.file, dict(os.environ), cpu_devices)
        config_file = ConfigFile(
            path=loaded.file, version=version, config=config, load=reload, watch=watch
        )
    elif watch:
        message = "--watch needs a config file, and not a pipe or the names of models."
        raise FmaError("invalid_request", message)
    _require_support(config)
    if not address:
        _require_a_device(config)
        port = ports.free_port(host, port)
    with _locked_state_directory(state_dir, config, loaded.file) as state_directory:
        credentials = _take_credentials(host, keys.load(state_directory), insecure=insecure)
        resumed = applied.resume(state_directory, config, loaded.file)
        for note in resumed.notes:
            err.print(printable(note), style="yellow")
        spec = _ServerSpec(
            config=resumed.config,
            config_directory=loaded.directory,
            config_file=config_file,
            weights=resumed.weights,
            adapters=resumed.adapters,
            state_directory=state_directory,
            credentials=credentials,
            host=host,
            port=port,
            ray_address=address,
        )
        _run_until_stopped(spec)


def _reload(path: Path, env: Mapping[str, str], cpu_devices: int | None) -> Config:
    """Read the config file again. `env` has the variables from before the keys were taken out."""
    return _as_served(load(path, ask_hub=True, env=env), path.parent, cpu_devices)


def _as_served(config: Config, config_directory: Path, cpu_devices: int | None) -> Config:
    config = config.with_absolute_paths(config_directory)
    if cpu_devices is None:
        return config
    launchers = config.launchers.model_copy(update={"cpu_devices": cpu_devices})
    return config.model_copy(update={"launchers": launchers})


def _require_support(config: Config) -> None:
    """Raise FmaError if this platform or this installation cannot serve `config`."""
    if sys.platform != "linux":
        message = "`fma serve` runs only on Linux, which it needs to supervise engine processes."
        raise FmaError("unavailable", message)
    if config.kubernetes and not find_spec("kubernetes"):
        message = "The config has a `kubernetes` section. Install fma-ray's `kubernetes` extra."
        raise FmaError("unavailable", message)


def _require_a_device(config: Config) -> None:
    """With CPU slots turned off, raise an FmaError that says why there is no GPU either."""
    if config.launchers.cpu_devices == 0:
        find_gpus(["0"])


def _take_credentials(host: str, named: KeySet, *, insecure: bool) -> _Credentials:
    """Move the keys out of the environment, so that Ray's processes do not inherit them.

    Raise FmaError if anyone on the network could use the models without a key.
    """
    token = secrets.token_urlsafe()
    on_loopback = ports.is_loopback(host)
    access = Access.from_env(
        os.environ, insecure, local_token=token, on_loopback=on_loopback, named_keys=named.required
    )
    _refuse_named_keys_in_variables(access, named)
    os.environ.pop(ADMIN_KEY_VARIABLE, None)
    os.environ.pop(API_KEY_VARIABLE, None)
    if not (access.may_be_public or on_loopback):
        message = (
            f"Anyone who can reach {host} could use your models. {PUBLIC_ADVICE} Or first serve "
            "on loopback, and run `fma keys create`."
        )
        raise FmaError("invalid_api_key", message)
    return _Credentials(access=access, admin_token=token)


def _refuse_named_keys_in_variables(access: Access, named: KeySet) -> None:
    """Clients read the same variables, so the shell that starts a server may hold a named key."""
    digests = {API_KEY_VARIABLE: access.api_key_sha256, ADMIN_KEY_VARIABLE: access.admin_key_sha256}
    for variable, sha256 in digests.items():
        if key := named.by_digest.get(sha256 or ""):
            message = (
                f"{variable} holds the named key {key.name!r}, which could then be neither limited "
                "nor revoked. Unset the variable for `fma serve`."
            )
            raise FmaError("invalid_api_key", message)


@contextmanager
def _locked_state_directory(
    chosen: Path | None, config: Config, config_file: Path | None
) -> Iterator[Path]:
    """Lock the directory that the user has chosen, or else the default one for this config."""
    if chosen:
        wanted = chosen.expanduser().absolute()
    elif config_file:
        # The file itself may be a link whose target changes, as in a ConfigMap, so only its
        # directory is resolved.
        wanted = directory.default_directory([str(config_file.parent.resolve() / config_file.name)])
    else:
        models = config.models.values()
        sources = [source for model in models for source in (model.model, *model.adapters.values())]
        wanted = directory.default_directory(sources)
    with directory.locked(wanted, is_default=not chosen) as path:
        if path != wanted and keys.load(wanted).required:
            message = (
                "Another server is running this config, and this one would not have its keys. "
                "Stop it, or pass --state-dir for a server with keys of its own."
            )
            raise FmaError("unavailable", message)
        if path != wanted:
            note = f"Another server is running this config, so this one keeps its state in {path}"
            err.print(printable(note))
        yield path


def _run_until_stopped(spec: _ServerSpec) -> None:
    stop = StopSignal()
    stop.install()
    home = str(Path.home())
    with suppress(KeyboardInterrupt), _deploy(spec) as deployment:
        stop.install()  # Ray has replaced the handlers while it started.
        os.environ["HOME"] = home  # A local Ray has changed it, but the config file may use `~`.
        host = _LOOPBACK_FOR_WILDCARD.get(deployment.host, deployment.host)
        url = ports.http_url(host, deployment.port)
        try:
            banner = partial(ready_banner, deployment, url, spec.config, spec.credentials.access)
            with Client(url, spec.credentials.admin_token) as client, _following(spec) as printed:
                serve_progress.report_until_stopped(client, banner, stop, printed)
            serve_progress.drain(url)
        finally:
            stop.cleaning_up = True


@contextmanager
def _following(spec: _ServerSpec) -> Iterator[Container[str]]:
    """Follow the config file, if there is one. Yield the notes that this prints by itself."""
    if spec.config_file is None:
        yield ()
        return
    follower = ConfigFileFollower(spec.config_file, spec.state_directory)
    with following(follower):
        yield follower.printed_notes


def _deploy(spec: _ServerSpec) -> AbstractContextManager[Deployment]:
    """Return a context in which the application runs, on a new Ray or on an existing one."""
    access = spec.credentials.access
    arguments = {  # These go to `actors.app:build`.
        "config": spec.config.model_dump(),
        "directory": spec.config_directory,
        "access": access,
        "state": {"path": spec.state_directory, "weights": spec.weights, "adapters": spec.adapters},
    }
    publish_token = partial(
        admin_token.published,
        spec.credentials.admin_token,
        state_directory=spec.state_directory,
        # It is looked up before Ray starts, because starting a local Ray changes HOME.
        user_directory=directory.user_directory(),
    )
    logging.getLogger("ray.serve").disabled = True
    if spec.ray_address:
        err.print(f"Joining the Ray cluster at {spec.ray_address}...")
        return on_joined_ray(
            arguments,
            spec.host,
            spec.port,
            spec.ray_address,
            publish_token,
            may_be_public=access.may_be_public,
        )
    err.print("Starting Ray...")
    use_gpus = not spec.config.launchers.cpu_devices
    return on_own_ray(arguments, spec.host, spec.port, publish_token, use_gpus=use_gpus)
