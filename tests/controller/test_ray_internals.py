"""Only fma_ray/cluster/ray_internals.py may use what is private to Ray.

import-linter cannot check this, because it sees a third-party package only as a whole.
"""

import re

import pytest

from testkit.processes import ROOT

RAY_INTERNALS = ROOT / "fma_ray/cluster/ray_internals.py"
PRIVATE_USE = re.compile(
    r"""
    \b(ray|serve)(\.\w+)*\._[a-z]  # A private module or attribute.
    | \bfrom\ ray[\w.]*\ import\ (\([^)]*|.*)\b_[a-z]  # An import of a private name.
    | internal_kv | __internal_head__ | RayletSocketName | ray_bootstrap_config
    | \b_node_ip_address
    """,
    re.VERBOSE,
)


def test_no_other_module_uses_anything_private_to_ray():
    packages = ("actors", "fma_ray", "k8s_bridge")
    sources = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    assert [path for path in sources if PRIVATE_USE.search(path.read_text())] == [RAY_INTERNALS]


@pytest.mark.parametrize(
    "line",
    [
        "from ray.serve._private import replica",
        "from ray.serve.context import _get_global_client",
        "from ray.serve.context import (\n    _get_global_client,\n)",
        'import_module("ray._private.services")',
        "from ray.experimental import internal_kv",
        'ray.init(_node_ip_address="127.0.0.1")',
    ],
)
def test_the_check_finds_each_kind_of_private_use(line):
    assert PRIVATE_USE.search(line)
