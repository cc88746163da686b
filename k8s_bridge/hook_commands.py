"""`fma keep-keys`, `fma reclaim`, `fma resize` and `fma wait`, which the chart's hooks run.

The table in `fma_ray.cli.main` names them by import string. Each imports its work late, because
`fma --help` loads this module even without the `kubernetes` extra.
"""

import asyncio
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from fma_ray.cli.terminal import out, printable
from fma_ray.errors import FmaError

_Release = Annotated[str, typer.Argument(help="The Helm release, which names its RayService.")]
_Namespace = Annotated[str, typer.Option("--namespace", "-n", help="The release's namespace.")]
_Kubeconfig = Annotated[
    Path | None, typer.Option(help="A kubeconfig file. The default is the same as kubectl's.")
]


def keep_keys(
    release: _Release,
    namespace: _Namespace,
    restore: Annotated[bool, typer.Option("--restore", help="Put the keys back.")] = False,
    kubeconfig: _Kubeconfig = None,
) -> None:
    """Set a release's keys aside, so that `helm rollback` does not bring back older ones."""
    _require_extra("keep-keys")
    from k8s_bridge import keep_keys as keys

    move = keys.restore if restore else keys.set_aside
    asyncio.run(keys.move_keys(f"{release}-keys", namespace, kubeconfig, move))
    out.print(f"The keys of {release} are {'back in place' if restore else 'set aside'}.")


def reclaim(release: _Release, namespace: _Namespace, kubeconfig: _Kubeconfig = None) -> None:
    """Let Helm 4 upgrade a RayService that KubeRay has written to."""
    _require_extra("reclaim")
    from k8s_bridge.reclaim import reclaim as reclaim_spec

    asyncio.run(reclaim_spec(release, namespace, kubeconfig))
    out.print(f"KubeRay owns no field in the spec of the RayService {release}.")


def resize(release: _Release, namespace: _Namespace, kubeconfig: _Kubeconfig = None) -> None:
    """Give a release's running Ray cluster the group sizes that its RayService has."""
    _require_extra("resize")
    from k8s_bridge.resize import resize as resize_cluster

    asyncio.run(resize_cluster(release, namespace, kubeconfig, out.print))


def wait(
    release: _Release,
    namespace: _Namespace,
    timeout: Annotated[int, typer.Option(min=0, help="How many seconds to wait.")] = 1200,
    kubeconfig: _Kubeconfig = None,
) -> None:
    """Wait until a release's workers are Ready and its models are rolled out.

    It exits with 1 if the change is refused, or the time runs out.
    """
    _require_extra("wait")
    from k8s_bridge.wait import wait as wait_for_service

    def report(message: str) -> None:
        out.print(printable(message))

    asyncio.run(wait_for_service(release, namespace, kubeconfig, timeout, report))
    out.print(f"The RayService {release} is serving.")


def _require_extra(command: str) -> None:
    if not find_spec("kubernetes"):
        raise FmaError("unavailable", f"To run `fma {command}`, install the `kubernetes` extra.")
