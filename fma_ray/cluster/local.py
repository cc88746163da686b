"""A Ray of our own: on loopback, calling nobody, and leaving nothing behind."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from fma_ray import ports
from fma_ray.cluster.sweeper import sweeping
from fma_ray.errors import FmaError
from fma_ray.processes import linux

USER_HOME_VARIABLE = "FMA_USER_HOME"
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Despite its name, on Linux too.
# Some of Ray's gRPC channels would follow `http_proxy`, even to loopback. Empty means no proxy.
NO_GRPC_PROXY = {"grpc_proxy": ""}

# On a busy machine, Ray's processes take longer to start than it waits for them by default.
_START_TIMEOUTS = {
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_raylet_start_wait_time_s": "180",
    "RAY_gcs_server_port_wait_time_s": "180",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "240",
}
_AGENT_HTTP_PORT = "dashboard_agent_listen_port"
_AGENT_PORTS = (
    _AGENT_HTTP_PORT,
    "metrics_agent_port",
    "metrics_export_port",
    "runtime_env_agent_port",
)
# The autoscaler and the log forwarder would take 90 MiB to do nothing: there is one node, and the
# driver asks for no logs.
_WITHOUT_MONITORS = {"no_monitor": True, "include_log_monitor": False}
_DASHBOARD_PORT = 8265
_EXIT_GRACE_S = 5.0


def private_environment(home: Path) -> dict[str, str]:
    """Prepare the empty folder `home`, and return the variables for a Ray that stays local.

    Ray's dashboard process asks the cloud metadata addresses where it runs, even with usage
    statistics off, unless it finds this file in its home.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        USER_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # A head from `ray start` reports even that they are off. This is no address.
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        **LOOPBACK_ONLY,
        **NO_GRPC_PROXY,
        **_token_environment(),
    }


def _token_environment() -> dict[str, str]:
    """Keep Ray's token in the user's real home, where `ray get-auth-token` looks for it."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    path = Path.home() / ".ray" / "auth_token"
    with suppress(OSError):  # It exists; or the home is read-only, and Ray makes one in ours.
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(secrets.token_hex(32))
    return {"RAY_AUTH_TOKEN_PATH": str(path)} if os.access(path, os.R_OK) else {}


@contextmanager
def local_ray(*, use_gpus: bool = True) -> Iterator[str]:
    """Start Ray with this process as its driver. Yield the dashboard's URL."""
    others = set(linux.descendants(os.getpid()))
    with tempfile.TemporaryDirectory(prefix="fma-ray-") as home, _agent_ports() as agent_ports:
        os.environ.update(private_environment(Path(home)))
        # Idle workers would only take memory: nothing here runs tasks.
        os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
        os.environ.update(_START_TIMEOUTS | os.environ)
        import ray

        try:
            # Ray puts the working folder first on its workers' path, where an `actors.py` of the
            # user's would hide ours.
            with (
                chdir(home),
                _ray_parameters(**_WITHOUT_MONITORS, **agent_ports),
                _raylet_flag(_AGENT_HTTP_PORT, agent_ports[_AGENT_HTTP_PORT]),
            ):
                context = ray.init(
                    address="local",
                    num_gpus=None if use_gpus else 0,
                    object_store_memory=100 * 2**20,
                    include_dashboard=True,
                    dashboard_host="127.0.0.1",
                    dashboard_port=_dashboard_port(),
                    _node_ip_address="127.0.0.1",
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            with sweeping(set(linux.descendants(os.getpid())) - others, home):
                yield f"http://{context.dashboard_url}"
        finally:
            linux.adopt_orphans()
            ray.shutdown()
            _end_descendants(spare=others)


@contextmanager
def _agent_ports() -> Iterator[dict[str, int]]:
    """Reserve ports for Ray's agents.

    If an agent chooses its own, the raylet waits a fixed 15 s to hear which, and then crashes. A
    socket that is bound but does not listen keeps the kernel from handing its port to others,
    while the agent can still bind it.
    """
    with ExitStack() as stack:
        reserved = {name: stack.enter_context(socket.socket()) for name in _AGENT_PORTS}
        for sock in reserved.values():
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(("127.0.0.1", 0))
        yield {name: sock.getsockname()[1] for name, sock in reserved.items()}


@contextmanager
def _ray_parameters(**values: object) -> Iterator[None]:
    """Set parameters of the node for which `ray.init` has no option."""
    parameters: Any = import_module("ray._private.parameter")
    stock = parameters.RayParams
    parameters.RayParams = lambda **given: stock(**given | values)
    try:
        yield
    finally:
        parameters.RayParams = stock


@contextmanager
def _raylet_flag(name: str, value: object) -> Iterator[None]:
    """Give the raylet a flag that it has, but that Ray passes only to its agent."""
    services: Any = import_module("ray._private.services")
    stock = services.start_ray_process

    def start(command: list[str], process_type: str, *args: object, **options: object) -> object:
        more = [f"--{name}={value}"] if process_type == "raylet" else []
        return stock([*command, *more], process_type, *args, **options)

    services.start_ray_process = start
    try:
        yield
    finally:
        services.start_ray_process = stock


def _dashboard_port() -> int:
    try:
        return ports.free_port("127.0.0.1", _DASHBOARD_PORT)
    except FmaError:
        return ports.free_port("127.0.0.1")


def _end_descendants(spare: set[int]) -> None:
    """ray.shutdown() returns while its workers and agents are still on their way out."""
    deadline = time.monotonic() + _EXIT_GRACE_S
    while left := set(linux.descendants(os.getpid())) - spare:
        if time.monotonic() > deadline + _EXIT_GRACE_S:
            return
        for pid in left:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL if time.monotonic() > deadline else signal.SIGTERM)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.05)
