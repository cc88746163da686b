"""Giving another environment some of this one's packages, and no others.

The real dependencies are gigabytes, so tests of an installed fma-ray cannot download them. Linking
only what the requirements name lets such a test fail when a dependency is not declared.
"""

from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def link_requirements(requirements: Iterable[str], site_packages: Path) -> None:
    """Link into `site_packages` the distributions that pip would install for `requirements`."""
    for distribution in _with_dependencies(requirements):
        top_level = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
        for name in top_level:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(str(distribution.locate_file(name)))


def _with_dependencies(requirements: Iterable[str]) -> list[metadata.Distribution]:
    found: dict[tuple[str, str], metadata.Distribution] = {}  # By name and extra.
    pending = _that_apply(requirements, extra="")
    while pending:
        requirement = pending.pop()
        distribution = metadata.distribution(requirement.name)
        for extra in ("", *requirement.extras):
            if (distribution.name, extra) not in found:
                found[distribution.name, extra] = distribution
                pending += _that_apply(distribution.requires or (), extra)
    return list(found.values())


def _that_apply(requirements: Iterable[str], extra: str) -> list[Requirement]:
    parsed = map(Requirement, requirements)
    return [each for each in parsed if not each.marker or each.marker.evaluate({"extra": extra})]
