"""KAI's annotations, and the arithmetic of its binder."""

from fractions import Fraction

import pytest

from k8s_bridge.sharing import allotment, fractions, quantities
from k8s_bridge.sharing.fractions import Request

GIB, MIB, HALF = 2**30, 2**20, Fraction(1, 2)
F, M, N, NAME = (
    "gpu-fraction",
    "gpu-memory",
    "gpu-fraction-num-devices",
    "gpu-fraction-container-name",
)
REQ, LIM, DEV = (
    f"nvidia.com/container.a.{end}"
    for end in ("gpu-memory.request", "gpu-memory.limit", "gpus.devices")
)
PL = "kai.scheduler/container.a.gpu-memory.portion.limit"


def parse(notes, **limits):
    def container(name):
        return {"name": name, "resources": {"limits": limits.get(name, {})}}

    spec = {"initContainers": [container("init")], "containers": [container("a"), container("b")]}
    return fractions.parse({"metadata": {"annotations": notes}, "spec": spec})


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        ({}, None),
        ({DEV: "GPU-1", "nvidia.com/container.a.gpu-compute.mode": "sm-sharing"}, None),
        ({F: "0.5"}, Request("a", fraction=HALF)),
        ({F: "5e-1", M: "", N: "2"}, Request("a", 2, HALF)),
        ({M: "1024", F: ""}, Request("a", request_bytes=GIB)),
        ({M: "1024", REQ: "1Gi"}, Request("a", request_bytes=GIB)),
        ({REQ: "1G"}, Request("a", request_bytes=10**9)),
        ({LIM: "2Gi"}, Request("a", request_bytes=2 * GIB, limit_bytes=2 * GIB)),
        ({REQ: "1Gi", LIM: "2Gi"}, Request("a", request_bytes=GIB, limit_bytes=2 * GIB)),
        ({F: "0.5", REQ: "1Gi"}, Request("a", 1, HALF, GIB)),
        ({F: "0.5", PL: "0.5"}, Request("a", 1, HALF, portion_limit=HALF)),
        (
            {F: "0.5", PL: "0.75", REQ: "1Gi", LIM: "2Gi"},
            Request("a", 1, HALF, GIB, 2 * GIB, Fraction(3, 4)),
        ),
        ({F: "0.5", NAME: "b"}, Request("b", fraction=HALF)),
        ({F: "0.5", NAME: "init"}, Request("init", fraction=HALF)),
        ({REQ.replace(".a.", ".b."): "1Gi"}, Request("b", request_bytes=GIB)),
        ({REQ: "1Gi", NAME: "a"}, Request("a", request_bytes=GIB)),
    ],
)
def test_what_is_read(notes, expected):
    assert parse(notes) == expected


@pytest.mark.parametrize(
    ("key", "value", "beside"),
    [
        *((F, value, {}) for value in ("NaN", "inf", "0", "1", "1.5", "-0.5", "half", "1/2", "")),
        *((M, value, {}) for value in ("0", "-1", "1.5", "1Gi", "")),
        *((N, value, {F: "0.5"}) for value in ("0", "1.5", "")),
        *((key, value, {}) for key in (REQ, LIM) for value in ("0", "-1Gi", "lots", "1GB", "")),
        *((PL, value, {F: "0.5"}) for value in ("0.4", "1", "NaN", "0.512345")),
        (M, "1024", {F: "0.5"}),
        (LIM, "1Gi", {F: "0.5"}),
        (LIM, "1Gi", {M: "1024"}),
        (REQ, "2Gi", {M: "1024"}),
        (REQ, "2Gi", {LIM: "1Gi"}),
        (N, "2", {}),
        (PL, "0.8", {}),
        (PL, "0.8", {M: "1024"}),
        (PL, "0.8", {F: "0.5", NAME: "b"}),
        ("nvidia.com/container..gpu-memory.request", "1Gi", {}),
        ("nvidia.com/container.a.gpu-memory-request", "1Gi", {}),
        ("nvidia.com/container.a.gpu-compute.mode", "fast", {F: "0.5"}),
        (LIM.replace(".a.", ".b."), "1Gi", {REQ: "1Gi"}),
        (NAME, "b", {REQ: "1Gi"}),
        (NAME, "absent", {F: "0.5"}),
        (REQ.replace(".a.", ".absent."), "1Gi", {}),
    ],
)
def test_what_is_refused_is_named_with_its_value(key, value, beside):
    with pytest.raises(fractions.InvalidError) as refusal:
        parse({key: value, **beside})
    assert str(refusal.value).startswith(f"{key}: {value!r} ")


@pytest.mark.parametrize("container", ["init", "b"])
def test_a_fraction_conflicts_with_a_whole_gpu_on_any_container(container):
    with pytest.raises(fractions.InvalidError, match=f"nvidia.com/gpu: '1' on {container}"):
        parse({F: "0.5"}, **{container: {"nvidia.com/gpu": "1"}})


@pytest.mark.parametrize(
    ("mib", "text"), [(1000, "1000Mi"), (1536, "1536Mi"), (40960, "40Gi"), (1048576, "1Ti")]
)
def test_sizes_are_written_in_the_largest_unit_that_divides_them(mib, text):
    assert quantities.render_bytes(mib * MIB) == text


def bind(notes, label, ids=("GPU-1",), cdi=False):
    node = {
        "metadata": {
            "name": "n",
            "labels": {} if label is None else {allotment.MEMORY_LABEL: label},
        }
    }
    given = allotment.allot(parse(notes), allotment.card_mib(node))
    return notes | allotment.annotations(given, "a", ids, notes, cdi=cdi)


@pytest.mark.parametrize(
    ("notes", "label", "sizes"),
    [
        ({F: "0.5", PL: "0.8"}, "81559", ("40779Mi", "65247Mi")),
        ({F: "0.5", N: "2"}, "81920", ("40Gi", None)),
        ({F: "0.29"}, "100", ("28Mi", None)),
        ({F: "0.335"}, "1000.5", ("340Mi", None)),
        ({M: "1000"}, "81559", ("1000Mi", None)),
        ({F: "0.5", PL: "0.8", REQ: "1G", LIM: "2G"}, "81559", ("1G", "2G")),
        ({F: "0.495", PL: "0.496"}, "1000", ("500Mi", "500Mi")),  # Never a limit below the request.
    ],
)
def test_binding_gives_a_request_and_a_limit_and_keeps_those_that_are_there(notes, label, sizes):
    bound = bind(notes, label)
    assert (bound[REQ], bound.get(LIM), bound.get(PL)) == (*sizes, notes.get(PL))


def test_the_devices_are_always_written_in_order_and_with_cdi_by_their_full_names():
    notes, kind = {F: "0.5", DEV: "old"}, "k8s.device-plugin.nvidia.com/gpu="
    assert [bind(notes, "100", ids)[DEV] for ids in (("y", "x"), ())] == ["y,x", ""]
    assert bind(notes, "100", ("y", "x"), cdi=True)[DEV] == f"{kind}y,{kind}x"


@pytest.mark.parametrize(
    ("notes", "label", "said"),
    [
        ({F: "0.5"}, None, "the node n lacks the label nvidia.com/gpu.memory"),
        *(
            ({F: "0.5"}, bad, f"gpu.memory of the node n: '{bad}'")
            for bad in ("0", "-1", "NaN", "80GB")
        ),
        ({F: "0.004"}, "81559", "gpu-fraction: '0.004' of 81559 MiB comes to nothing"),
        ({F: "0.5"}, "1", "comes to nothing"),
        ({REQ: "2Gi"}, "1024", "'2Gi' is more than a GPU's 1Gi"),
    ],
)
def test_what_cannot_be_bound(notes, label, said):
    with pytest.raises(ValueError, match=said):
        bind(notes, label)


def test_with_no_node_there_is_no_binding():
    with pytest.raises(ValueError, match="its node is not known"):
        allotment.card_mib(None)
