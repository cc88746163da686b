"""This script is a zygote's entry point, under whichever interpreter its engine needs.

Its one argument is the file descriptor of the control socket that leads to the launcher.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def _import_fma_ray() -> None:
    """Import the package from its file, without adding its parent directory to `sys.path`.

    That directory is the launcher's site-packages, which would shadow this interpreter's own.
    """
    spec = spec_from_file_location("fma_ray", Path(__file__).parents[1] / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["fma_ray"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["fma_ray"])


# This call is outside the `__main__` test, because a child that vLLM spawns runs this file under
# another name, and then imports fma-ray's worker class.
_import_fma_ray()

if __name__ == "__main__":
    from fma_ray.processes.forkserver import main

    main(int(sys.argv[1]))
