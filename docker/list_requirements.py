"""Write what each image needs from PyPI, as one requirements file for each.

Arguments: PYPROJECT DIRECTORY

pip cannot install a project's dependencies without the project. With these lists they get a layer
of their own, which an edit of the source or of the rest of pyproject.toml leaves in the cache.
"""

import sys
import tomllib
from pathlib import Path


def list_requirements(pyproject: Path) -> dict[str, list[str]]:
    """Return the requirements of each image, and those for building our `wheel`."""
    settings = tomllib.loads(pyproject.read_text())
    extras = settings["project"]["optional-dependencies"]
    cpu = settings["project"]["dependencies"] + extras["kubernetes"]
    return {
        "wheel": settings["build-system"]["requires"],
        "slim": ["aiohttp", "nvidia-ml-py"],  # The Pod programs import only these.
        "cpu": cpu,
        "gpu": cpu + extras["vllm"],
    }


def main(pyproject: Path, directory: Path) -> None:
    directory.mkdir()
    for name, requirements in list_requirements(pyproject).items():
        (directory / f"{name}.txt").write_text("\n".join(requirements) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
