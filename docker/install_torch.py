"""Make a conda environment with torch's CPU build, and the same release of Python as this one.

Arguments: CHANNEL CONSTRAINTS DIRECTORY
"""

import asyncio
import compileall
import os
import platform
import sys
import tempfile
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve

SYSTEM_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


async def main(channel: str, constraints: Path, directory: Path) -> None:
    pins = [line for line in constraints.read_text().splitlines() if not line.startswith("#")]
    specs = [f"python =={platform.python_version()}", "pip", "pytorch * cpu_*"]
    with tempfile.TemporaryDirectory() as cache:
        found = await solve(
            [channel],
            specs,
            gateway=Gateway(cache_dir=Path(cache)),
            constraints=pins,
            virtual_packages=VirtualPackage.detect(),
        )
        await install(found, directory, cache_dir=Path(cache), show_progress=False)
    # This Python should trust the same authorities as the rest of the image.
    (directory / "ssl/cert.pem").unlink()
    (directory / "ssl/cert.pem").symlink_to(SYSTEM_CERTIFICATES)
    # Some packages come without bytecode, which a read-only root could not keep.
    compileall.compile_dir(directory / "lib", quiet=2)


asyncio.run(main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
os._exit(0)  # Its threads may still call into the interpreter as that shuts down.
