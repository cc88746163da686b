"""`fma check` and `fma doctor` find what would keep a GGUF model from starting."""

import pytest

from testkit import gguf_models
from testkit.processes import path_with_llama_server

HOW_TO_INSTALL = "conda install -c conda-forge llama.cpp"


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    gguf_models.make_embedder(tmp_path / "m.gguf")
    monkeypatch.setenv("PATH", path_with_llama_server())


def test_check_prints_its_kind_and_its_engine(fma):
    code, output = fma("check", "m.gguf")
    assert code == 0
    assert ["m.gguf", "embed", "llama.cpp"] in [line.split()[:3] for line in output.splitlines()]


def test_check_says_that_a_model_too_large_for_its_gpu_leaves_layers_on_the_cpu(fma, tmp_path):
    with gguf_models.make_chat(tmp_path / "m.gguf", context=8192).open("r+b") as file:
        file.truncate(30 * 2**30)  # The file is sparse, so it takes no disk space.
    code, output = fma("check", "m.gguf", "--gpus", "1", "--gpu-memory", "24GB")
    assert code == 0
    assert "4096 of 8192, with layers" in output


def test_both_say_how_to_get_llama_server(fma, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for command, expected_code in {
        "check m.gguf": 1,
        "check m.gguf --gpus 1": 0,  # Other machines may have it.
        "doctor m.gguf": 1,
    }.items():
        code, output = fma(*command.split())
        assert (code, HOW_TO_INSTALL in " ".join(output.split())) == (expected_code, True), command
    assert "warn llama-server, which serves GGUF models" in fma("doctor").output


@pytest.mark.slow
def test_check_has_llama_server_parse_the_flags(fma, tmp_path):
    models = "a: {model: m.gguf, args: -c 256}, b: {model: m.gguf, args: --max-model-len 9}"
    models += ", c: {model: m.gguf, args: --chat-template}"
    (tmp_path / "c.yaml").write_text(f"models: {{{models}}}")
    code, output = fma("check", "c.yaml")
    assert (code, "models.a" in output) == (1, False)
    assert "invalid argument: --max-model-len" in " ".join(output.split())
    assert "the last flag lacks its value" in " ".join(output.split())


def test_doctor_warns_of_a_build_that_cannot_use_the_gpus(fma, two_gpus):
    assert "finds no GPU through CUDA" in " ".join(fma("doctor", "m.gguf").output.split())


def test_doctor_names_a_llama_server_that_does_not_run(fma, tmp_path, monkeypatch):
    (tmp_path / "llama-server").write_text("#!/bin/sh\necho no libggml.so >&2\nexit 127")
    (tmp_path / "llama-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "fail llama-server does not run. no libggml.so" in fma("doctor", "m.gguf").output
