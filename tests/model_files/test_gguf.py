"""A GGUF model's files are chosen by their names, and a damaged one is found before a start."""

import struct
import threading
from contextlib import suppress

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tqdm import tqdm

from fma_ray.errors import FmaError
from fma_ray.model_files import gguf_files, gguf_header, gguf_hub, hub, locations, validation
from fma_ray.model_files.gguf_header import DamagedGgufError, read_header
from fma_ray.model_files.identity import identify
from testkit import gguf_models

REPOSITORY = [
    "README.md",
    "imatrix.gguf",
    "mmproj-F32.gguf",
    "mmproj-F16.gguf",
    "m-Q4_0.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "BF16/m-BF16-00001-of-00002.gguf",
    "m-BF16.imatrix.gguf",
    "mtp-m-Q8_0.gguf",
    "MTP/m-Q8_0-MTP.gguf",
]
PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return gguf_models.make_chat(tmp_path_factory.mktemp("gguf") / "m.gguf").read_bytes()


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":latest", ["m-Q4_K_M.gguf"]),
        (":q4_0", ["m-Q4_0.gguf"]),
        (":Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (":m-Q4_0.gguf", ["m-Q4_0.gguf"]),
        (":Q8_0", PARTS),
        (f"/{PARTS[1]}", PARTS),
    ],
)
def test_a_name_selects_one_quantization_and_the_projector(suffix, expected):
    assert gguf_hub.select(f"o/m{suffix}", [], REPOSITORY) == [*expected, "mmproj-F16.gguf"]
    assert gguf_hub.select(f"o/m{suffix}", ["--no-mmproj"], REPOSITORY) == expected


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        (":Q4", "has no tag Q4. Its tags are BF16, Q8_0, Q4_0, Q4_K_M, UD-Q4_K_XL."),
        ("/mmproj-F16.gguf", "has no model file mmproj-F16.gguf"),
        (":BF16", "lacks BF16/m-BF16-00002-of-00002.gguf"),
    ],
)
def test_a_name_that_selects_no_whole_model_is_refused(suffix, expected):
    with pytest.raises(FmaError, match=expected):
        gguf_hub.select(f"o/m{suffix}", [], REPOSITORY)


@pytest.mark.parametrize(
    "best_first",
    [
        ("UD-Q4_K_M", "UD-Q4_K_XL", "MXFP4_MOE", "Q8_0", "BF16"),
        ("Q4_K_M", "UD-Q4_K_M", "q4", "IQ4_XS-imatrix", "Q5_0", "Q3_K_S", "Q2_K", "fp16", "F32"),
    ],
)
def test_without_a_tag_the_quantization_nearest_to_the_default_is_taken(best_first):
    files = [f"m-{quantization}.gguf" for quantization in best_first]
    for first, file in enumerate(files):
        assert gguf_hub.select("o/m", [], files[first:]) == [file]


def test_a_repository_with_only_safetensors_is_refused_with_advice():
    with pytest.raises(FmaError, match="set `engine: vllm`"):
        gguf_hub.select("o/m-GGUF", [], ["config.json", "model.safetensors"])


def test_files_that_were_downloaded_one_by_one_are_found_in_the_cache(tmp_path):
    repository, commit = tmp_path / "models--o--m", "a" * 40
    snapshot = repository / "snapshots" / commit
    (snapshot / "Q8_0").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    def cached():
        return [gguf_hub.cached(name, [], tmp_path) for name in ("o/m:Q8_0", "o/m")]

    (snapshot / PARTS[0]).touch()
    assert cached() == [None, None]
    (snapshot / PARTS[1]).touch()
    assert cached() == [snapshot / PARTS[0], None]
    (snapshot / "m-Q4_K_M.gguf").touch()
    assert cached() == [snapshot / PARTS[0], snapshot / "m-Q4_K_M.gguf"]


def test_a_download_leaves_no_thread_and_no_bar_that_other_bars_could_trip_over():
    threads, reports = set(threading.enumerate()), []
    bar = hub.progress_bar_class(lambda *report: reports.append(report))(unit="B", total=2)
    assert reports == [(0, 2)]
    assert set(threading.enumerate()) <= threads
    assert all(other is not bar for other in tqdm._instances)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mmproj-F16.gguf"], "mmproj-F16.gguf"),
        (["mmproj-F16.gguf", "a-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-F16.gguf", "b-Q8_0.gguf"], None),
        (["mmproj-b-F16.gguf"], None),
        (["mmproj-b-F16.gguf", "mmproj-a-F16.gguf", "b-Q8_0.gguf"], "mmproj-a-F16.gguf"),
    ],
)
def test_a_model_never_gets_a_projector_that_may_be_anothers(tmp_path, others, expected):
    for name in ("a-Q4_0.gguf", *others):
        (tmp_path / name).touch()
    assert gguf_files.projector_of(tmp_path / "a-Q4_0.gguf") == (expected and tmp_path / expected)


def test_a_directory_stands_for_its_model_only_if_it_has_just_one(tmp_path):
    for name in ("a-Q8_0.gguf", "a-Q4_K_M.gguf"):
        (tmp_path / name).touch()
    assert locations.gguf_file_in(tmp_path) == tmp_path / "a-Q4_K_M.gguf"
    (tmp_path / "b-Q8_0.gguf").touch()
    assert locations.gguf_file_in(tmp_path) is None
    assert "Name one of them" in validation.why_not_a_model(tmp_path, [])


def test_the_header_agrees_with_llama_cpps_own_reader(tmp_path):
    file = gguf_models.make_reranker(tmp_path / "m.gguf")
    header, theirs = gguf_files.header_of(file), gguf.GGUFReader(file)
    assert header.tensor_names == {tensor.name for tensor in theirs.tensors}
    assert header.least_file_bytes == max(t.data_offset + t.n_bytes for t in theirs.tensors)
    for key, value in header.metadata.items():
        expected = theirs.fields[key].contents()
        assert value == (len(expected) if key == "tokenizer.ggml.tokens" else expected)
    assert gguf_header.BLOCKS.items() <= gguf.GGML_QUANT_SIZES.items()


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda _: b"", "is not a GGUF file"),
        (lambda _: b"<html>Not found</html>", "is not a GGUF file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "Run `git lfs pull`"),
        (lambda data: data[:100], "ends within its header"),
        (lambda data: data[:-1000], "is incomplete: it has"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "has version 1"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "has a damaged header"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, whole, damage, expected):
    (tmp_path / "m.gguf").write_bytes(damage(whole))
    problem = validation.why_not_gguf(tmp_path / "m.gguf")
    assert problem.startswith(f"{tmp_path}/m.gguf ")
    assert expected in problem


@settings(derandomize=True, database=None, deadline=None)
@given(position=st.integers(0, 2500), noise=st.binary(min_size=1, max_size=8))
def test_any_damage_to_a_header_is_read_or_refused(whole, position, noise):
    with suppress(DamagedGgufError):
        damaged = whole[:position] + noise + whole[position + len(noise) :]
        assert read_header(iter([damaged])).least_file_bytes >= 0


def test_a_split_model_is_all_of_its_parts(tmp_path):
    first = gguf_models.make_chat(tmp_path / "m.gguf", parts=3)
    last = tmp_path / "m-00003-of-00003.gguf"
    assert validation.why_not_gguf(first) is None
    assert gguf_files.describe(last).file_bytes == sum(f.stat().st_size for f in tmp_path.iterdir())
    before = identify([first])
    last.write_bytes(last.read_bytes()[:-4] + b"more")
    assert identify([first]) != before
    last.unlink()
    assert f"lacks {last.name}" in validation.why_not_gguf(first)
