"""What `fma serve` does while the server runs: it reports progress, and at the end it drains."""

import time
from collections.abc import Callable, Container
from typing import Any

import httpx

from fma_ray.cli.progress import ProgressDisplay
from fma_ray.cli.serve_signals import StopSignal
from fma_ray.cli.terminal import err, out
from fma_ray.client import Client
from fma_ray.cluster.deployment import requests_on_other_nodes, wind_down
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.processes import watchdog
from fma_ray.status import Status

_STATUS_POLL_S = 1.0
_DRAIN_POLL_S = 0.05
# A gateway that is only slow must not end a drain. One that is frozen is killed within this time.
_HEALTH_TIMEOUT_S = watchdog.TIMEOUT_S + 5
# The limit counts polls rather than seconds, which would also pass while the machine is suspended.
_MAX_UNANSWERED_POLLS = 120


def report_until_stopped(
    client: Client, banner: Callable[[Status], str], stop: StopSignal, printed_notes: Container[str]
) -> None:
    """Print progress until a stop signal comes, and the `banner` of the first ready status.

    `printed_notes` are the status's notes that something else prints.

    Ray restarts a dead gateway or controller, so a failed poll is not yet an error. Raise
    UnreachableError only if the gateway does not come back.
    """
    unanswered_polls = 0
    banner_is_printed = False
    with ProgressDisplay(err) as display:
        while not stop.received:
            try:
                status = client.status()
            except FmaError as error:
                # The status needs the controller. A gateway without one still serves awake models.
                gateway_answers = _read_health(client.url) is not None
                unanswered_polls = 0 if gateway_answers else unanswered_polls + 1
                if unanswered_polls > _MAX_UNANSWERED_POLLS:
                    raise UnreachableError(f"The gateway has stopped answering. {error}") from None
            else:
                unanswered_polls = 0
                status.notes = [note for note in status.notes if note not in printed_notes]
                display.show(status)
                if status.ready and not banner_is_printed:
                    display.clear_activity()
                    out.print(banner(status))
                    banner_is_printed = True
            time.sleep(_STATUS_POLL_S)


def drain(url: str) -> None:
    """Make the gateways refuse new requests, and wait until those in flight finish or time out."""
    deadline_s = time.monotonic() + wind_down()
    count_is_printed = False
    while time.monotonic() < deadline_s:
        health = _read_health(url)
        if not health:
            return
        in_flight = health.get("requests")  # It is None until the gateway learns of the drain.
        if in_flight is not None:
            in_flight += requests_on_other_nodes()
        if in_flight == 0:
            return
        if in_flight and not count_is_printed:
            err.print(f"Requests still to finish: {in_flight}. Press Ctrl-C again to abort them.")
            count_is_printed = True
        time.sleep(_DRAIN_POLL_S)


def _read_health(url: str) -> dict[str, Any] | None:
    """Return the body of the gateway's /health, or None if it does not answer."""
    try:
        response = httpx.get(
            f"{url}/health", timeout=_HEALTH_TIMEOUT_S, trust_env=False, verify=False
        )
        return dict(response.json())
    except (httpx.HTTPError, ValueError):
        return None
