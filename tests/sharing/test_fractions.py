"""KAI's annotations are parsed as KAI parses them, and come to the same bytes as in its binder."""

from fractions import Fraction

import pytest

from k8s_bridge.sharing import fractions, portions, quantities
from k8s_bridge.sharing.fractions import FractionRequest

GIB = 2**30
MIB = 2**20
HALF = Fraction(1, 2)

# The keys are spelled out here, because they are KAI's and must not follow a change in our code.
FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
COUNT = "gpu-fraction-num-devices"
CONTAINER = "gpu-fraction-container-name"
REQUEST = "nvidia.com/container.a.gpu-memory.request"
LIMIT = "nvidia.com/container.a.gpu-memory.limit"
DEVICES = "nvidia.com/container.a.gpus.devices"
PORTION_LIMIT = "kai.scheduler/container.a.gpu-memory.portion.limit"


def request(container="a", **fields):
    return FractionRequest(container=container, **fields)


def parse(annotations, **limits):
    def container(name):
        return {"name": name, "resources": {"limits": limits.get(name, {})}}

    spec = {"initContainers": [container("init")], "containers": [container("a"), container("b")]}
    return fractions.parse({"metadata": {"annotations": annotations}, "spec": spec})


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({}, None),
        ({DEVICES: "GPU-1", "nvidia.com/container.a.gpu-compute.mode": "sm-sharing"}, None),
        ({FRACTION: "0.5"}, request(fraction=HALF)),
        ({FRACTION: "5e-1", MEMORY: "", COUNT: "2"}, request(devices=2, fraction=HALF)),
        ({MEMORY: "1024", FRACTION: ""}, request(request_bytes=GIB)),
        ({MEMORY: "1024", REQUEST: "1Gi"}, request(request_bytes=GIB)),
        ({REQUEST: "1G"}, request(request_bytes=10**9)),
        ({LIMIT: "2Gi"}, request(request_bytes=2 * GIB, limit_bytes=2 * GIB)),
        ({REQUEST: "1Gi", LIMIT: "2Gi"}, request(request_bytes=GIB, limit_bytes=2 * GIB)),
        ({FRACTION: "0.5", REQUEST: "1Gi"}, request(fraction=HALF, request_bytes=GIB)),
        ({FRACTION: "0.5", PORTION_LIMIT: "0.5"}, request(fraction=HALF, portion_limit=HALF)),
        (
            {FRACTION: "0.5", PORTION_LIMIT: "0.75", REQUEST: "1Gi", LIMIT: "2Gi"},
            request(
                fraction=HALF, request_bytes=GIB, limit_bytes=2 * GIB, portion_limit=Fraction(3, 4)
            ),
        ),
        ({FRACTION: "0.5", CONTAINER: "b"}, request("b", fraction=HALF)),
        ({FRACTION: "0.5", CONTAINER: "init"}, request("init", fraction=HALF)),
        ({REQUEST.replace(".a.", ".b."): "1Gi"}, request("b", request_bytes=GIB)),
        ({REQUEST: "1Gi", CONTAINER: "a"}, request(request_bytes=GIB)),
    ],
)
def test_a_valid_request_is_parsed(annotations, expected):
    assert parse(annotations) == expected


@pytest.mark.parametrize(
    ("key", "value", "beside"),
    [
        *(
            (FRACTION, value, {})
            for value in ("NaN", "inf", "0", "1", "1.5", "-0.5", "half", "1/2", "")
        ),
        *((MEMORY, value, {}) for value in ("0", "-1", "1.5", "1Gi", "")),
        *((COUNT, value, {FRACTION: "0.5"}) for value in ("0", "1.5", "")),
        *(
            (key, value, {})
            for key in (REQUEST, LIMIT)
            for value in ("0", "-1Gi", "lots", "1GB", "")
        ),
        *((PORTION_LIMIT, value, {FRACTION: "0.5"}) for value in ("0.4", "1", "NaN", "0.512345")),
        (MEMORY, "1024", {FRACTION: "0.5"}),
        (LIMIT, "1Gi", {FRACTION: "0.5"}),
        (LIMIT, "1Gi", {MEMORY: "1024"}),
        (REQUEST, "2Gi", {MEMORY: "1024"}),
        (REQUEST, "2Gi", {LIMIT: "1Gi"}),
        (COUNT, "2", {}),
        (PORTION_LIMIT, "0.8", {}),
        (PORTION_LIMIT, "0.8", {MEMORY: "1024"}),
        (PORTION_LIMIT, "0.8", {FRACTION: "0.5", CONTAINER: "b"}),
        ("nvidia.com/container..gpu-memory.request", "1Gi", {}),
        ("nvidia.com/container.a.gpu-memory-request", "1Gi", {}),
        ("nvidia.com/container.a.gpu-compute.mode", "fast", {FRACTION: "0.5"}),
        (LIMIT.replace(".a.", ".b."), "1Gi", {REQUEST: "1Gi"}),
        (CONTAINER, "b", {REQUEST: "1Gi"}),
        (CONTAINER, "absent", {FRACTION: "0.5"}),
        (REQUEST.replace(".a.", ".absent."), "1Gi", {}),
    ],
)
def test_an_invalid_annotation_is_named_with_its_value(key, value, beside):
    with pytest.raises(fractions.InvalidError) as refusal:
        parse({key: value, **beside})
    assert str(refusal.value).startswith(f"{key}: {value!r} ")


@pytest.mark.parametrize("container", ["init", "b"])
def test_a_fraction_conflicts_with_a_whole_gpu_on_any_container(container):
    with pytest.raises(fractions.InvalidError, match=f"nvidia.com/gpu: '1' on {container}"):
        parse({FRACTION: "0.5"}, **{container: {"nvidia.com/gpu": "1"}})


@pytest.mark.parametrize(
    ("mib", "text"), [(1000, "1000Mi"), (1536, "1536Mi"), (40960, "40Gi"), (1048576, "1Ti")]
)
def test_sizes_are_written_in_the_largest_unit_that_divides_them(mib, text):
    assert quantities.render_bytes(mib * MIB) == text


def bind(annotations, memory_label, ids=("GPU-1",), cdi=False):
    """Return a Pod's annotations after binding, on a node with this nvidia.com/gpu.memory label."""
    labels = {} if memory_label is None else {portions.MEMORY_LABEL: memory_label}
    node = {"metadata": {"name": "n", "labels": labels}}
    portion = portions.resolve(parse(annotations), portions.gpu_memory_mib(node))
    added = portions.annotations(portion, container="a", gpu_ids=ids, existing=annotations, cdi=cdi)
    return annotations | added


@pytest.mark.parametrize(
    ("annotations", "label", "sizes"),
    [
        ({FRACTION: "0.5", PORTION_LIMIT: "0.8"}, "81559", ("40779Mi", "65247Mi")),
        ({FRACTION: "0.5", COUNT: "2"}, "81920", ("40Gi", None)),
        ({FRACTION: "0.29"}, "100", ("28Mi", None)),
        ({FRACTION: "0.335"}, "1000.5", ("340Mi", None)),
        ({MEMORY: "1000"}, "81559", ("1000Mi", None)),
        (
            {FRACTION: "0.5", PORTION_LIMIT: "0.8", REQUEST: "1G", LIMIT: "2G"},
            "81559",
            ("1G", "2G"),
        ),
        # The limit is never below the request.
        ({FRACTION: "0.495", PORTION_LIMIT: "0.496"}, "1000", ("500Mi", "500Mi")),
    ],
)
def test_binding_gives_a_request_and_a_limit_and_keeps_those_that_are_there(
    annotations, label, sizes
):
    bound = bind(annotations, label)
    assert (bound[REQUEST], bound.get(LIMIT), bound.get(PORTION_LIMIT)) == (
        *sizes,
        annotations.get(PORTION_LIMIT),
    )


def test_the_devices_are_always_written_in_order_and_with_cdi_by_their_full_names():
    annotations = {FRACTION: "0.5", DEVICES: "old"}
    kind = "k8s.device-plugin.nvidia.com/gpu="
    assert [bind(annotations, "100", ids)[DEVICES] for ids in (("y", "x"), ())] == ["y,x", ""]
    assert bind(annotations, "100", ("y", "x"), cdi=True)[DEVICES] == f"{kind}y,{kind}x"


@pytest.mark.parametrize(
    ("annotations", "label", "message"),
    [
        ({FRACTION: "0.5"}, None, "the node n lacks the label nvidia.com/gpu.memory"),
        *(
            ({FRACTION: "0.5"}, bad, f"gpu.memory of the node n: '{bad}'")
            for bad in ("0", "-1", "NaN", "80GB")
        ),
        ({FRACTION: "0.004"}, "81559", "gpu-fraction: '0.004' of 81559 MiB rounds down to 0 MiB"),
        ({FRACTION: "0.5"}, "1", "rounds down to 0 MiB"),
        ({REQUEST: "2Gi"}, "1024", "'2Gi' is more than a GPU's 1Gi"),
    ],
)
def test_a_request_that_cannot_be_bound_says_why(annotations, label, message):
    with pytest.raises(ValueError, match=message):
        bind(annotations, label)


def test_with_no_node_there_is_no_binding():
    with pytest.raises(ValueError, match="its node is not known"):
        portions.gpu_memory_mib(None)
