"""This module starts the private Ray of `fma serve`.

That Ray listens only on loopback, calls no outside address, and leaves no process behind.
"""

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
from pathlib import Path

from fma_ray import ports
from fma_ray.cluster import ray_internals
from fma_ray.cluster.reaper import reaped_if_killed
from fma_ray.errors import FmaError
from fma_ray.processes import linux

# A local Ray gets a temporary HOME. This variable keeps the real one, for engines and the bridge.
USER_HOME_VARIABLE = "FMA_USER_HOME"
# Despite its name, this variable also works on Linux.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Some of Ray's gRPC channels would follow `http_proxy`, even to loopback. Empty means no proxy.
NO_GRPC_PROXY = {"grpc_proxy": ""}

# Idle workers would only take memory, because nothing here runs tasks.
_NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
# On a busy machine, Ray's processes take longer to start than it waits for them by default.
START_TIMEOUTS = {
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_raylet_start_wait_time_s": "180",
    "RAY_gcs_server_port_wait_time_s": "180",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "240",
}
_DASHBOARD_PORT = 8265
_EXIT_GRACE_S = 5.0  # Ray's processes get this long after SIGTERM, and again after SIGKILL.


@contextmanager
def local_ray(*, use_gpus: bool = True) -> Iterator[str]:
    """Run a Ray for the duration of the block, as its driver. Yield the dashboard's URL."""
    not_rays = _descendants()
    with tempfile.TemporaryDirectory(prefix="fma-ray-") as home, ExitStack() as held:
        agent_ports = {name: _reserve_port(held) for name in ray_internals.AGENT_PORT_NAMES}
        os.environ.update(private_environment(Path(home)))
        os.environ.update(_NO_IDLE_WORKERS)
        for name, value in START_TIMEOUTS.items():
            os.environ.setdefault(name, value)
        import ray

        try:
            # Ray puts the working directory first on its workers' path, where a user's own
            # `actors.py` would hide our package.
            with chdir(home):
                context = ray_internals.init_on_loopback(
                    agent_ports,
                    num_gpus=None if use_gpus else 0,
                    object_store_memory=100 * 2**20,
                    include_dashboard=True,
                    dashboard_host="127.0.0.1",
                    dashboard_port=_dashboard_port(held),
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            with reaped_if_killed(_descendants() - not_rays, home):
                yield f"http://{context.dashboard_url}"
        finally:
            linux.adopt_orphans()
            ray.shutdown()
            _end_descendants(keep=not_rays)


def private_environment(home: Path) -> dict[str, str]:
    """Prepare the empty directory `home`, and return the variables for a Ray that stays local."""
    ray_internals.prevent_cloud_detection(home)
    return {
        "HOME": str(home),
        USER_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # A head from `ray start` sends one report even when they are off, so it gets no address.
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
    # This fails if the token exists, or if the home is read-only. Ray then makes one in ours.
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(secrets.token_hex(32))
    return {"RAY_AUTH_TOKEN_PATH": str(path)} if os.access(path, os.R_OK) else {}


def _reserve_port(held: ExitStack) -> int:
    """Return a port for one of Ray's processes, which stays reserved until `held` is closed.

    If an agent chooses its own, the raylet waits a fixed 15 s to hear which, and then crashes.
    """
    return held.enter_context(ports.reserved("127.0.0.1"))


def _dashboard_port(held: ExitStack) -> int:
    """Return Ray's usual dashboard port, or another one if that is taken.

    The dashboard binds its port only seconds later. So servers that start together compete for an
    abstract socket, which serves as a lock. Otherwise both would find the usual port free.
    """
    try:
        lock = held.enter_context(socket.socket(socket.AF_UNIX))
        lock.bind(f"\0fma-ray-dashboard-{_DASHBOARD_PORT}")
        return ports.free_port("127.0.0.1", _DASHBOARD_PORT)
    except (OSError, FmaError):
        return _reserve_port(held)


def _descendants() -> set[int]:
    return set(linux.descendants(os.getpid()))


def _end_descendants(keep: set[int]) -> None:
    """End Ray's workers and agents, which are still running when `ray.shutdown()` returns."""
    kill_at_s = time.monotonic() + _EXIT_GRACE_S
    give_up_at_s = kill_at_s + _EXIT_GRACE_S
    while (running := _descendants() - keep) and time.monotonic() <= give_up_at_s:
        for pid in running:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL if time.monotonic() > kill_at_s else signal.SIGTERM)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.05)
