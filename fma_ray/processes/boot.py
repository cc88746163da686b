"""The script that a zygote runs, under whichever interpreter its engine needs."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def _load_package() -> None:
    # By file, because putting our site-packages on the path would shadow that interpreter's.
    spec = spec_from_file_location("fma_ray", Path(__file__).parents[1] / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["fma_ray"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["fma_ray"])


# Outside the guard: a child that vLLM spawns runs this file too, and then imports our worker.
_load_package()

if __name__ == "__main__":
    from fma_ray.processes.forkserver import main

    main(int(sys.argv[1]))
