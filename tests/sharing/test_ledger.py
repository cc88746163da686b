"""The ledger counts a GPU that several Pods share once, and never leaks a count."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k8s_bridge.sharing.ledger import Ledger, LedgerEntry


def entry(keys, requested=None):
    """Return an entry for one-character device keys. By default, it asks for just those GPUs."""
    requested = len(keys) if requested is None else requested
    return LedgerEntry(pod_name="pod", device_keys=frozenset(keys), requested_gpus=requested)


def add_or_remove(ledger, pod, node, held):
    if held:
        ledger.add(pod, node, held)
    else:
        ledger.remove(pod)


# Each step has a Pod, its entry (or None when it leaves), and the GPUs in use afterwards.
EXAMPLES = {
    "two Pods on one device": [
        ("A", entry("0"), 1),
        ("B", entry("0"), 1),
        ("A", None, 1),
        ("B", None, 0),
    ],
    "overlapping": [
        ("A", entry("0"), 1),
        ("C", entry("01"), 2),
        ("A", None, 2),
        ("C", None, 0),
    ],
    "a reservation Pod": [("R", entry("0", 0), 0), ("A", entry("0"), 1), ("R", None, 1)],
    "a Pod that asks for fewer GPUs than it has devices": [
        ("C", entry("01"), 2),
        ("E", entry("01", 1), 2),
        ("C", None, 2),
        ("E", None, 0),
    ],
    "replayed": [("A", entry("0"), 1), ("A", entry("0"), 1), ("A", None, 0), ("A", None, 0)],
    "a device plugin's GPUs beside a claim's": [
        ("A", entry("0", 3), 3),
        ("B", entry("", 1), 4),
    ],
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_gpus_in_use_after_each_step(example):
    ledger = Ledger()
    for pod, held, used in EXAMPLES[example]:
        add_or_remove(ledger, pod, "n", held)
        assert ledger.used("n") == used


def test_sharing_a_device_that_is_in_use_needs_no_free_gpu():
    ledger = Ledger()
    ledger.add("R", "n", entry("0", 0))
    assert ledger.holders("n") == {}
    ledger.add("A", "n", entry("0"))
    assert ledger.fits("n", 1, entry("0"))
    assert not ledger.fits("n", 1, entry("", 1))


ENTRIES = st.builds(entry, st.sets(st.sampled_from("0123")), st.integers(0, 5))
STEPS = st.tuples(st.sampled_from("ABCDE"), st.sampled_from("mn"), st.none() | ENTRIES)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(STEPS, max_size=30), st.permutations("ABCDE"))
def test_the_counts_depend_only_on_the_present_pods_and_return_to_zero(steps, leaving):
    ledger = Ledger()
    fresh = Ledger()
    present = {}
    for pod, node, held in steps:
        add_or_remove(ledger, pod, node, held)
        present[pod] = (node, held)
    for pod, (node, held) in sorted(present.items()):
        if held:
            fresh.add(pod, node, held)
    assert [ledger.used(node) for node in "mn"] == [fresh.used(node) for node in "mn"]
    for pod in leaving:
        ledger.remove(pod)
    assert [(ledger.used(node), ledger.holders(node)) for node in "mn"] == [(0, {})] * 2
