"""`fma prestop`, the preStop hook of a Ray Pod, which returns once the Pod's node is drained.

It only asks the node's gateway, and prints what that says. It uses nothing but the standard
library, so it starts at once and takes little of the Pod's memory.
"""

import argparse
import json
import math
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from fma_ray.protocol.drain import DEFAULT_GRACE_PERIOD_S, DRAINED, SOCKET_VARIABLE, DrainRequest

# A gateway that has died is replaced within the first of these, unless Ray is down on this node.
# Once a drain has begun, the node is known to have had work, so the hook waits for longer.
GATEWAY_TIMEOUT_S = 10.0
MID_DRAIN_TIMEOUT_S = 30.0
_RETRY_S = 0.2


def run(arguments: Sequence[str]) -> None:
    """Read the command line without typer, and run the hook."""
    parser = argparse.ArgumentParser(prog="fma prestop", description=prestop.__doc__)
    parser.add_argument("--cluster", action="store_true", help="on the head, drain all nodes")
    parser.add_argument(
        "--grace-period",
        type=_seconds,
        default=DEFAULT_GRACE_PERIOD_S,
        metavar="SECONDS",
        help="the Pod's terminationGracePeriodSeconds (default: %(default).0f)",
    )
    prestop(**vars(parser.parse_args(arguments)))


def prestop(cluster: bool = False, grace_period: float = DEFAULT_GRACE_PERIOD_S) -> None:
    """Run as a Ray Pod's preStop hook, to let its requests finish before it ends."""
    path = os.environ.get(SOCKET_VARIABLE)
    if not path:
        sys.exit(f"{SOCKET_VARIABLE} is not set. Outside the chart's Pods, use `fma drain NODE`.")
    if not Path(path).exists():
        print("No gateway has run on this node, so there is nothing to drain.")
        return
    _drain(path, DrainRequest(grace_period_s=grace_period, whole_cluster=cluster))


def _drain(path: str, request: DrainRequest) -> None:
    shown = ""
    give_up_s = time.monotonic() + GATEWAY_TIMEOUT_S
    while time.monotonic() < give_up_s:
        with suppress(OSError):
            for line in _ask_gateway(path, request):
                if line != shown:
                    print(shown := line, flush=True)
                if line == DRAINED:
                    return
                give_up_s = time.monotonic() + MID_DRAIN_TIMEOUT_S
        time.sleep(_RETRY_S)
    if shown:
        sys.exit("This node's gateway was lost during the drain, so requests may be cut off.")
    # Ray is down here, or the controller has given the idle node back to Ray's autoscaler.
    print("No gateway answers on this node, so it is not drained.")


def _ask_gateway(path: str, request: DrainRequest) -> Iterator[str]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(GATEWAY_TIMEOUT_S)
        connection.connect(path)
        connection.sendall(json.dumps(asdict(request)).encode() + b"\n")
        with connection.makefile(encoding="utf-8") as lines:
            yield from map(str.rstrip, lines)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
