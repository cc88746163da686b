"""What the pages copy from the code still matches it: a diagram, a table, messages and names."""

import ast
import re
from fractions import Fraction

import pytest

from fma_ray.config.schema import Budgets
from fma_ray.protocol.shares import DeviceCapacity, Share
from fma_ray.scheduling.state.lifecycle import TRANSITIONS
from testkit.processes import ROOT
from tests.docs.pages import code_blocks, code_spans

GIB = 2**30


def test_the_state_diagram_draws_exactly_the_schedulers_transitions():
    [diagram] = code_blocks("docs/concepts.md", "mermaid")
    drawn = set(re.findall(r"(\w+) --> (\w+)", diagram))
    allowed = {(source, target) for source, targets in TRANSITIONS.items() for target in targets}
    assert drawn == allowed


def test_the_table_of_gpu_sizes_follows_the_default_budget():
    page = (ROOT / "docs/sizing.md").read_text()
    rows = re.findall(r"(?m)^" + 4 * r"\| ([\d.]+) GiB " + r"\|$", page)
    assert rows
    for memory_gib, *shown_gib in rows:
        memory_bytes = int(memory_gib) * GIB
        gpu = DeviceCapacity(memory_bytes=memory_bytes, reserve=Budgets().reserve(memory_bytes))
        half = Share(fraction=Fraction(1, 2))
        computed = [gpu.reserve_bytes, gpu.share_bytes(Share()), gpu.share_bytes(half)]
        assert [float(size) * GIB for size in shown_gib] == pytest.approx(computed)


def test_every_message_that_troubleshooting_quotes_is_in_the_source():
    files = [path for top in ("fma_ray", "actors") for path in (ROOT / top).rglob("*.py")]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    literals = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    strings = "\n".join(str(node.value) for node in literals)
    # The page writes `…` where the code inserts a value, or where it shortens a message.
    quoted = "".join(code_blocks("docs/troubleshooting.md", "text"))
    fragments = [fragment.strip() for fragment in re.split(r"[…\n]", quoted)]
    assert any(fragments)
    assert [fragment for fragment in fragments if fragment not in strings] == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/contributing.md"])
def test_every_class_function_and_constant_that_a_contributor_is_sent_to_exists(page):
    tops = ("fma_ray", "actors", "k8s_bridge", "charts", "testkit", "tests/scheduling")
    source = "\n".join(path.read_text() for top in tops for path in (ROOT / top).rglob("*.py"))
    spans = [
        span for span in code_spans(page) if re.fullmatch(r"[A-Z_]\w+(\.(?!py$|md$)\w+)?", span)
    ]
    names = {name for span in spans for name in span.split(".")}
    assert names
    assert names - set(re.findall(r"\w+", source)) <= {"PIP_EXTRA_INDEX_URL"}  # That one is pip's.
