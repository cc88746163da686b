"""Install a control plane, kubectl, Helm and Redis from conda-forge into the named folder."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve

PACKAGES = [
    "kubernetes-server ==1.34.3",
    "kubernetes-client ==1.34.3",
    "etcd ==3.4.16",
    "kubernetes-helm ==4.2.0",
    "redis-server ==7.2.11",
]


async def main(folder):
    found = await solve(["conda-forge"], PACKAGES, virtual_packages=VirtualPackage.detect())
    await install(found, folder, show_progress=False)


asyncio.run(main(sys.argv[1]))
os._exit(0)  # Its threads may still call into the interpreter as that shuts down.
