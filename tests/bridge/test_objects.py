"""The helpers that fit names into Kubernetes' limits."""

from k8s_bridge.kube import objects


def test_long_names_make_valid_labels_that_differ():
    one, other = (objects.label_value("x" * 70 + end) for end in "ab")
    assert len(one) == 63
    assert one != other
    assert objects.label_value("short") == "short"
