"""`make kubernetes`: runs the test control plane and fma-ray, for a person to try with kubectl."""

import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path

from testkit.control_plane import BIN, ControlPlane, control_plane
from testkit.dual_pods.namespace import namespace
from testkit.dual_pods.servers import ray_server
from testkit.processes import FMA

_GUIDE = """
The cluster is up. It has one node, with two CPU slots in place of GPUs. In another terminal, try:

  export KUBECONFIG={kubeconfig} FMA_URL={url} PATH={path}:$PATH
  kubectl apply -f configs/kubernetes/requester.yaml
  kubectl get pods -o wide -L dual-pods.llm-d.ai/dual,dual-pods.llm-d.ai/sleeping --watch
  kubectl scale replicaset smol --replicas 0
  fma status

Press Ctrl-C to stop everything."""


async def _serve_forever(plane: ControlPlane, directory: Path) -> None:
    async with (
        namespace(plane, directory, "fma-system", probe_s=0.2) as kube,
        ray_server(kube, directory, await kube.add_node()) as server,
    ):
        guide = _GUIDE.format(kubeconfig=plane.admin, url=server.url, path=f"{BIN}:{FMA.parent}")
        print(guide, flush=True)
        await asyncio.Event().wait()


def main() -> None:
    print("Starting a control plane and Ray...", flush=True)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="fma-kubernetes-") as directory,
        control_plane(Path(directory)) as plane,
    ):
        asyncio.run(_serve_forever(plane, Path(directory)))


if __name__ == "__main__":
    main()
