"""`fma requester` and `fma provider`, the two programs that run in Kubernetes Pods.

They must start in the slim image, which has no typer, so this module uses only the standard
library. Their code is in `k8s_bridge`, a layer above this one, so it is named by import string.
"""

import argparse
import inspect
from collections.abc import Sequence
from pkgutil import resolve_name


def requester() -> None:
    """Run in a requester Pod, to hold its GPUs and report its readiness.

    It listens on PROBES_PORT (8080) and SPI_PORT (8081).
    """
    resolve_name("k8s_bridge.programs.requester:main")()


def provider() -> None:
    """Run in a provider Pod, to forward its requests to an engine.

    The bridge creates these Pods. It listens on PROVIDER_PORT (8000).
    """
    resolve_name("k8s_bridge.programs.provider:main")()


PROGRAMS = {"requester": requester, "provider": provider}


def run(name: str, arguments: Sequence[str]) -> None:
    """Run one of the programs. The only argument that they take is `--help`."""
    program = PROGRAMS[name]
    parser = argparse.ArgumentParser(prog=f"fma {name}", description=inspect.getdoc(program))
    parser.parse_args(arguments)
    program()
