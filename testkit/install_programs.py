"""Install a set of programs from conda-forge.

Arguments: SET DIRECTORY
"""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve

SETS = {
    "kubernetes": [
        "kubernetes-server ==1.34.3",
        "kubernetes-client ==1.34.3",
        "etcd ==3.4.16",
        "kubernetes-helm ==4.2.0",
        "redis-server ==7.2.11",
    ],
    # The tests also run Helm 3, which needs a directory of its own because it is also called helm.
    "helm3": ["kubernetes-helm ==3.19.0"],
    # These two need a directory each: in one, Ollama loads llama.cpp's libggml-base and crashes.
    "ollama": ["ollama ==0.24.0 cpu*"],
    "llama.cpp": ["llama.cpp ==9222 cpu*"],
}


async def main(name, directory):
    found = await solve(["conda-forge"], SETS[name], virtual_packages=VirtualPackage.detect())
    await install(found, directory, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # Its threads may still call into the interpreter as that shuts down.
