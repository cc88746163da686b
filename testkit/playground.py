"""`make kubernetes`: the test cluster, with fma-ray on a real Ray, for a person to try."""

import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path

from testkit.control_plane import BIN, control_plane
from testkit.dual_pods import namespace, on_ray
from testkit.processes import FMA

GUIDE = """
The cluster is up: one node, with two CPU slots for its GPUs. In another terminal:

  export KUBECONFIG={kubeconfig} FMA_URL={url} PATH={path}:$PATH
  kubectl apply -f configs/kubernetes/requester.yaml
  kubectl get pods -o wide -L dual-pods.llm-d.ai/dual,dual-pods.llm-d.ai/sleeping --watch
  kubectl scale replicaset smol --replicas 0
  fma status

Ctrl-C ends it all."""


async def main(plane, folder):
    async with (
        namespace(plane, folder, "fma-system", probe_s=0.2) as k,
        on_ray(k, folder, await k.add_node()) as server,
    ):
        print(
            GUIDE.format(kubeconfig=plane.admin, url=server.url, path=f"{BIN}:{FMA.parent}"),
            flush=True,
        )
        await asyncio.Event().wait()


if __name__ == "__main__":
    print("Starting a control plane and Ray...", flush=True)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="fma-kubernetes-") as name,
        control_plane(Path(name)) as plane,
    ):
        asyncio.run(main(plane, Path(name)))
