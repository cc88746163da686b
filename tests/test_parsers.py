"""Every parser of ours reads back what was written, and refuses all else with its own error."""

import csv
import io
import json
import math
from contextlib import suppress
from fractions import Fraction

import httpx
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fma_ray import units
from fma_ray.config import ConfigError, load
from fma_ray.config.shares import parse_share
from fma_ray.errors import FmaError
from fma_ray.gateway import model_field
from fma_ray.simulation import trace
from k8s_bridge import names
from k8s_bridge.rules import direct
from k8s_bridge.sharing import fractions, quantities

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def made_of(*pieces, max_pieces=8):
    """Return a strategy for text that is mostly made of `pieces`.

    Text that is nearly right finds more faults than random text does.
    """
    piece = st.sampled_from(pieces) | st.text(max_size=2)
    return st.lists(piece, max_size=max_pieces).map("".join)


NUMBERS = ("0", "1", "7", "9" * 400, ".", "-", "+", "e", "/", ",", " ", "nan", "inf", "٣", "²")
AMOUNTS = made_of(*NUMBERS, "%", "ms", "s", "m", "h", "Gi", "GiB", "M", "T", "k", max_pieces=5)
YAML = made_of(
    *("models:", "\n", "\n  ", "\n    ", "a:", " b", "- ", "[", "]", "{", "}", "&x ", "*x", "<<: "),
    *("!!int ", "!!timestamp ", "!!bool ", "!!binary ", "!!set ", "? ", "2026-13-45", "=", "'"),
    *("{{", "}}", " .NodeName ", "gpu: ", "args: ", "env: ", "replicas: ", "model: ", ".nan"),
    max_pieces=14,
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "file"


def pod(annotations):
    metadata = {"name": "r", "uid": "u", "annotations": annotations}
    return {"metadata": metadata, "spec": {"nodeName": "n-1", "containers": [{"name": "c"}]}}


@seeded
@given(st.integers(0, 99), st.integers(0, 999), st.integers(0, 10**5), st.sampled_from(["", " "]))
def test_durations_read_back(hours, minutes, ms, gap):
    text = gap.join([f"{hours}h", f"{minutes}m", f"{ms}ms"])
    assert units.parse_seconds(text) == pytest.approx(3600 * hours + 60 * minutes + ms / 1000)


@seeded
@given(
    st.integers(1, 10**8), st.sampled_from(["M", "Mi", "MB", " MiB", "mib"]), st.integers(0, 2**70)
)
def test_sizes_read_back(mib, unit, count):
    assert units.parse_bytes(f"{mib}{unit}") == parse_share(f"{mib}{unit}").size_bytes == mib << 20
    assert units.parse_quantity(quantities.render_bytes(count)) == count


@seeded
@given(AMOUNTS)
def test_an_amount_is_in_range_or_a_value_error(text):
    with suppress(ValueError):
        assert 0 <= units.parse_seconds(text) < math.inf
    with suppress(ValueError):
        assert units.parse_bytes(text) >= 1
    with suppress(ValueError):
        assert 0 <= units.parse_percent(text) < 1
    with suppress(ValueError):
        assert isinstance(units.parse_quantity(text), Fraction)
    with suppress(ValueError):
        share = parse_share(text)
        assert share.devices >= 1
        assert share.fraction is None or 0 < share.fraction < 1


ANNOTATION_KEYS = [fractions.FRACTION, fractions.MEMORY, fractions.COUNT, fractions.CONTAINER]
ANNOTATION_KEYS += [
    f"{fractions.NVIDIA}{c}{end}" for c in "cd" for end in (fractions.REQUEST, fractions.LIMIT)
]
ANNOTATION_KEYS += ["kai.scheduler/container.c.gpu-memory.portion.limit"]


@seeded
@given(
    st.dictionaries(
        st.sampled_from(ANNOTATION_KEYS),
        AMOUNTS | st.sampled_from(["0.5", "2", "1Gi", "c"]),
        max_size=3,
    )
)
def test_annotations_give_a_size_or_an_error_that_names_a_key(annotations):
    try:
        request = fractions.parse(pod(annotations))
    except fractions.InvalidError as error:
        assert str(error).partition(": ")[0] in ANNOTATION_KEYS  # noqa: PT017
    else:
        assert request is None or (request.request_bytes or 0) > 0 or 0 < request.fraction < 1


@seeded
@given(YAML)
def test_a_template_gives_a_mapping_or_a_value_error(text):
    with suppress(ValueError):
        assert isinstance(direct.dry_run_patch(pod({names.PATCH: text})).patch, dict)


@seeded
@given(st.text(st.characters(categories=["L", "N", "P", "Zs"], exclude_characters="{}\xa0")))
def test_a_template_changes_nothing_but_its_fields(text):
    template = yaml.safe_dump({"spec": {"text": text}}) + "node: x-{{ .NodeName }}{{.LocalVolume}}"
    patch = direct.dry_run_patch(pod({names.PATCH: template})).patch
    assert patch == {"spec": {"text": text}, "node": "x-n-1"}


@seeded
@given(YAML)
def test_a_config_loads_or_its_error_names_a_line(file, text):
    file.write_text(f"models:\n  m: x\n  {text}")
    try:
        assert "m" in load(file).models
    except ConfigError as error:
        assert str(error).split(":")[1].isdecimal()  # noqa: PT017


TRACE_NAMES = st.text(st.characters(categories=["L", "N", "P"]), min_size=1).map(
    lambda name: f"m{name}"
)
TRACE_ROWS = st.lists(
    st.tuples(st.integers(0, 10**6), TRACE_NAMES, st.integers(1, 999)), min_size=1
)


@seeded
@given(TRACE_ROWS, st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_trace_reads_back(file, rows, delimiter, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("time", "model", "duration"), *rows])
    file.write_bytes(text.getvalue().encode(encoding))
    first_s = min(at_s for at_s, _, _ in rows)
    expected = sorted((at_s - first_s, name, duration_s) for at_s, name, duration_s in rows)
    assert trace.read(file, {}, tokens_per_s=50) == expected


TRACE_CELLS = AMOUNTS | made_of(
    "2026-03-01", "1/2/26", "T", " ", "14:05", ":00", "Z", "+25:00", '"', "1"
)


@seeded
@given(
    st.lists(st.tuples(TRACE_CELLS, TRACE_CELLS), max_size=3),
    st.sampled_from(["duration", "tokens"]),
)
def test_a_trace_is_finite_and_in_order_or_a_trace_error(file, rows, column):
    file.write_text(f"time;model;{column}\n" + "".join(f"{at};m;{n}\n" for at, n in rows))
    with suppress(trace.TraceError):
        requests = trace.read(file, {}, tokens_per_s=50)
        assert requests[0].at_s == 0
        assert all(0 <= r.at_s < math.inf and 0 <= r.duration_s < math.inf for r in requests)


MODEL_NAMES = st.text(st.characters(codec="utf-8"), min_size=1)
FILE_NAMES = made_of("a", "model", "name=", "; ", ";", '"', "\\", ".wav", "\r\n").filter(bool)
FILE_CONTENTS = made_of("RIFF", "--", "\r\n", 'Content-Disposition: form-data; name="model"')


@seeded
@given(MODEL_NAMES, st.booleans())
def test_a_json_body_gives_its_top_level_model(name, ensure_ascii):
    fields = {"before": {"model": "decoy"}, "model": name, "after": '"model": "decoy"'}
    assert model_field.from_json(json.dumps(fields, ensure_ascii=ensure_ascii).encode()) == name


@seeded
@given(MODEL_NAMES, FILE_NAMES, FILE_CONTENTS)
@example(name="smol", file_name="a; name=model;.wav", content="RIFF")
def test_a_form_gives_its_model_field_whatever_its_files_hold(name, file_name, content):
    upload = (file_name, content.encode())
    parts = [("before", upload), ("model", (None, name.encode())), ("after", upload)]
    request = httpx.Request("POST", "http://127.0.0.1/", files=parts)
    assert model_field.from_form(request.read(), request.headers["content-type"].encode()) == name


@seeded
@given(made_of("{", "}", '"model"', ":", '"a"', "[", ",") | st.just('{"model": "a"}'))
def test_any_json_body_gives_the_name_that_json_loads_finds_or_a_bad_request(body):
    try:
        name = model_field.from_json(body.encode())
    except FmaError as error:
        assert error.code == "invalid_request"  # noqa: PT017
    else:
        assert name == json.loads(body)["model"]


@seeded
@given(
    made_of("--b", "--", "\r\n", "a", 'content-disposition: f; name="model"'),
    made_of("; boundary=", "b", '"').map(lambda options: f"multipart/form-data{options}"),
)
def test_any_form_gives_a_name_that_is_in_it_or_a_bad_request(body, content_type):
    try:
        name = model_field.from_form(body.encode(), content_type.encode())
    except FmaError as error:
        assert error.code == "invalid_request"  # noqa: PT017
    else:
        assert f"\r\n\r\n{name}\r\n--" in body
