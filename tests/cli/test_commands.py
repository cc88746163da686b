"""The commands that need no server, and those that find none."""

import importlib.metadata
import io
import json
import re
import subprocess
import sys

import pytest
from rich.console import Console

from fma_ray import devices, ports
from fma_ray.cli.main import main
from fma_ray.cli.progress import Progress
from fma_ray.engines.vllm import installation
from fma_ray.status import Status
from testkit.doubles.nvml import pynvml
from testkit.processes import FMA, environment, spare_port


@pytest.fixture
def fma(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FMA_API_KEY", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fma", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_check_lists_the_models_and_notes_a_missing_folder(fma, tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "installed_version", lambda: None)
    (tmp_path / "c.yaml").write_text("models: {a: org/a, '[red]b': ./absent}")
    code, said = fma("check", "c.yaml")
    assert code == 0
    assert "OK, 2 models:\n  a: org/a (engine torch)\n  [red]b: ./absent" in said
    assert f"there is no folder {tmp_path}/absent" in said


@pytest.mark.parametrize(
    ("version", "more", "options", "engine"),
    [
        ("0.32.0", "", "--gpus 1", "vllm"),
        ("0.32.0", "launchers: {cpu_devices: 1}", "", "torch"),
        ("0.32.0+cpu", "launchers: {cpu_devices: 1}", "", "vllm"),
        (None, "engines: {vllm: {python: python3}}", "", "vllm"),
    ],
)
def test_check_prints_the_engine_that_will_serve(
    fma, tmp_path, monkeypatch, version, more, options, engine
):
    monkeypatch.setattr(installation, "installed_version", lambda: version)
    (tmp_path / "c.yaml").write_text(f"models: {{a: hf.co/org/a/tree/v2}}\n{more}")
    assert f"a: org/a (engine {engine}, revision v2)" in fma("check", "c.yaml", *options.split())[1]


@pytest.mark.parametrize(
    ("file", "model", "expected"),
    [
        ("m/small.gguf", "./m/small.gguf", "is a GGUF model"),
        ("m/small.gguf", "./m", "is a GGUF model"),
        ("m/epoch-3.safetensors", "m/epoch-3.safetensors", "is a file. Name the folder"),
        ("m/adapter_config.json", "./m", "holds a LoRA adapter"),
        ("m/checkpoint-5/config.json", "./m", "no config.json. Did you mean {}/m/checkpoint-5?"),
    ],
)
def test_check_says_why_a_path_holds_no_model(fma, tmp_path, file, model, expected):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    code, said = fma("check", model)
    assert (code, expected.format(tmp_path) in said) == (1, True), said


MISFITS = {
    "a size beyond the card": (
        "a: {model: m, gpu: 22GB}",
        "--gpu-memory 24GB",
        "it needs 22.0 GiB, and the most that a launcher has is 20.0 GiB of a 24.0",
    ),
    "more GPUs than a node has": ("a: {model: m, gpu: 4}", "--gpus 16 --gpus-per-node 2", "is 2."),
    "a share below a CUDA context": ("a: {model: m, gpu: 0.01}", "--gpus 1", "needs 1.2 GiB"),
    "weights beyond a size": ("a: {model: ./large, gpu: 9GiB}", "", "10.0 GiB of weights"),
    "more than a launcher holds": (
        "a: {model: m, gpu: 0.6}}\nlaunchers: {gpus: 0.5",
        "",
        "0.5 of one",
    ),
    "too many replicas": ("a: {model: m, replicas: {min: 3}}", "--gpus 2", "room for 2"),
    "locked out": ("a: {model: m, replicas: {min: 1}}, b: m", "--gpus 1", "replicas.min holds"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_check_refuses_a_model_that_can_never_fit_with_the_sizes(fma, tmp_path, case):
    models, options, expected = MISFITS[case]
    (tmp_path / "large").mkdir()
    (tmp_path / "large/config.json").write_text("{}")
    with (tmp_path / "large/model.safetensors").open("wb") as weights:
        weights.truncate(10 * 2**30)
    (tmp_path / "c.yaml").write_text(f"models: {{{models}}}")
    code, said = fma("check", "c.yaml", *options.split())
    assert (code, expected in said) == (1, True), said


def test_check_measures_against_this_machines_gpus_unless_told_of_others(
    fma, tmp_path, monkeypatch
):
    monkeypatch.setattr(devices, "pynvml", pynvml)
    monkeypatch.setattr(devices, "_initialised", False)
    (tmp_path / "c.yaml").write_text("models: {a: {model: m, gpu: 30GiB}}")
    assert "of a 24.0 GiB GPU" in fma("check", "c.yaml")[1]
    assert fma("check", "c.yaml", "--gpu-memory", "40GiB")[0] == 0


def test_check_and_doctor_name_a_lost_gpu_and_go_on_with_the_other(fma, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "pynvml", pynvml)
    monkeypatch.setattr(devices, "_initialised", False)
    monkeypatch.setenv("LOST_GPU", "0")
    (tmp_path / "c.yaml").write_text("models: {a: {model: m, gpu: 2}}")
    said = fma("check", "c.yaml")[1]
    assert ("GPU 0 is not used" in said, "can never fit" in said) == (True, True), said
    said = fma("doctor")[1]
    assert ("fail GPU 0 is not used" in said, "ok   GPU 1: " in said) == (True, True), said
    assert [gpu.index for gpu in devices.find_gpus(["GPU-bbbb-1"])] == [1]


def test_simulate_reports_and_draws_a_trace(fma, tmp_path):
    (tmp_path / "c.yaml").write_text("models: {a: {model: m, preload: true, aliases: x}}")
    (tmp_path / "t.csv").write_text("time,model,duration\n0,x,10\n5,a,1\n20,[red]b,10\n")
    code, said = fma("simulate", "c.yaml", "--trace", "t.csv", "--gpus", "1")
    assert (code, "default settings: [red]b" in said) == (0, True)
    assert re.search(r"GPU 0 +\.?A+\.+B+\n", said)
    said = fma("simulate", "c.yaml", "--trace", "t.csv", "--start-time", "1m", "--json")[1]
    summary, _ = json.JSONDecoder().raw_decode(said)
    assert (summary["wait_p50_s"], summary["wait_p99_s"], summary["switches"]) == (1, 61, 2)
    assert summary["models"]["a"]["hit_rates"] == {"awake": 0.5, "hot": 0.5, "warm": 0}


def test_simulate_finds_the_fewest_gpus_or_says_why_there_is_no_such_number(fma, tmp_path):
    models = ", ".join(f"{name}: {{model: m, preload: true}}" for name in "abc")
    (tmp_path / "c.yaml").write_text(f"models: {{{models}}}")
    search = ["--target-wait", "1s", "--span", "2m"]
    assert "The fewest GPUs for a p99 wait of 1 s: 3." in fma("simulate", "c.yaml", *search)[1]
    code, said = fma("simulate", "org/cold", *search)
    assert (code, "No number of GPUs will do" in said, "not preloaded" in said) == (1, True, True)


@pytest.mark.parametrize("command", ["check", "serve", "doctor", "apply", "simulate"])
def test_a_bad_config_is_one_line_and_exit_code_1(fma, tmp_path, command):
    (tmp_path / "c.yaml").write_text("models:\n  a:\n    model: m\n    preload: 2")
    expected = "c.yaml:4: models.a.preload: should be true or false (found '2')\n"
    assert fma(command, "c.yaml") == (1, expected)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--host", "0.0.0.0"], "Set FMA_API_KEY, or pass --insecure"),
        (["--address", "ray://127.0.0.1:1"], "takes `auto`, or the HOST:PORT"),
        (["--address", "127.0.0.1:1"], "No Ray answers at 127.0.0.1:1"),
    ],
)
def test_serve_refuses_before_it_starts_anything(tmp_path, options, said):
    command = [FMA, "serve", "org/a", "--port", "0", *options]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert (done.returncode, said in done.stderr) == (1, True)


def test_version(fma):
    assert fma("--version") == (0, f"fma-ray {importlib.metadata.version('fma-ray')}\n")


def test_without_a_server_a_client_command_says_where_it_looked(fma):
    url = ports.http_url("127.0.0.1", spare_port())
    code, said = fma("status", "--url", url)
    assert (code, said.count("\n")) == (1, 1)
    assert f"No answer from {url}" in said


def test_doctor_fails_on_an_interpreter_that_lacks_vllm(fma, tmp_path):
    (tmp_path / "python").write_text("#!/bin/sh\n")
    (tmp_path / "python").chmod(0o755)
    (tmp_path / "c.yaml").write_text("models: {a: m}\nengines: {vllm: {python: ./python}}")
    code, said = fma("doctor", "c.yaml")
    assert code == 1
    assert "fail ./python has no vLLM" in said
    assert "ok   Python 3." in said


def test_progress_shows_a_download_and_keeps_control_codes_off_the_terminal():
    download = {"model": "a", "done_bytes": 2**30, "total_bytes": 2**32}
    launcher = {"id": "l", "node": "n", "devices": [], "engines": [], "downloads": [download]}
    model = {"name": "a", "aliases": [], "state": "downloading", "waiting": 1, "error": "\x1b]0;x"}
    status = Status(ready=True, models=[model], launchers=[launcher], notes=[])
    console = Console(file=io.StringIO(), markup=False)
    with Progress(console) as progress:
        progress.show(status)
    assert "a: downloading [#####...............] 1.0 GiB of 4.0 GiB" in console.file.getvalue()
    assert "\x1b" not in console.file.getvalue()
