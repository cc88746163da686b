"""fma_ray.protocol loads under any interpreter, such as vLLM's or the slim image's."""

import pkgutil
import subprocess
import sys

from fma_ray import protocol
from testkit.processes import ROOT


def test_every_module_imports_without_site_packages():
    modules = [
        module.name for module in pkgutil.iter_modules(protocol.__path__, "fma_ray.protocol.")
    ]
    assert "fma_ray.protocol.bridge" in modules
    subprocess.run(
        [sys.executable, "-S", "-c", f"import {', '.join(modules)}"], cwd=ROOT, check=True
    )
