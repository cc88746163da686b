"""`fma simulate` reports on a trace, and searches for the number of GPUs that meets a target."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from testkit.checkpoints import make_base, make_fine_tune
from testkit.processes import FMA, environment

GIB = 2**30
# Each assumption's option, a value for it, and its name and value in the JSON.
ASSUMPTIONS = [
    ("--gpus-per-node", "4", "gpus_per_node", 4),
    ("--gpu-memory", "40GiB", "gpu_bytes", 40 * GIB),
    ("--host-memory", "100GiB", "host_bytes", 100 * GIB),
    ("--disk-space", "200GiB", "disk_bytes", 200 * GIB),
    ("--model-size", "7GiB", "model_bytes", 7 * GIB),
    ("--process-memory", "2GiB", "process_bytes", 2 * GIB),
    ("--residue", "1GiB", "residue_bytes", GIB),
    ("--groups", "0", "groups", {}),
    ("--switch-time", "3s", "switch_s", 3),
    ("--switch-overhead", "1s", "switch_overhead_s", 1),
    ("--link-speed", "20GiB", "link_bytes_per_s", 20 * GIB),
    ("--pin-speed", "5GiB", "pin_bytes_per_s", 5 * GIB),
    ("--disk-speed", "6GiB", "disk_bytes_per_s", 6 * GIB),
    ("--start-time", "2m", "start_s", 120),
    ("--profile-fraction", "0.25", "profile_fraction", 0.25),
    ("--concurrency", "9", "concurrency", 9),
    ("--half-speed-at", "10", "half_speed_at", 10),
    ("--tokens-per-second", "11", "tokens_per_s", 11),
    ("--no-pause", None, "can_pause", False),
    ("--prompt-tokens", "12", "prompt_tokens", 12),
    ("--prefill-speed", "13", "prefill_tokens_per_s", 13),
]


@pytest.fixture
def trace_arguments(tmp_path):
    """Write a config and a trace, which uses an alias and a model that the config lacks."""
    (tmp_path / "c.yaml").write_text("models: {a: {model: m, preload: true, aliases: x}}")
    (tmp_path / "t.csv").write_text("time,model,duration\n0,x,10\n5,a,1\n20,[red]b,10\n")
    return ["simulate", "c.yaml", "--trace", "t.csv"]


def test_it_draws_a_timeline_of_a_trace(fma, trace_arguments):
    code, output = fma(*trace_arguments, "--gpus", "1")
    assert code == 0
    assert "default settings: [red]b" in output
    assert "Simulated 3 requests on 1 GPU: 1 wake, 1 start, 0 evictions" in output
    assert re.search(r"GPU 0 +\.?A+\.+B+\n", output)


def test_it_summarises_a_trace_as_json(fma, trace_arguments):
    output = fma(*trace_arguments, "--start-time", "1m", "--switch-time", "2s", "--json").output
    summary, _ = json.JSONDecoder().raw_decode(output)  # A note follows it.
    assert (summary["wait_p50_s"], summary["wait_p99_s"], summary["switches"]) == (1, 61, 2)
    assert summary["models"]["a"]["hit_rates"] == {"awake": 0.5, "hot": 0.5, "warm": 0}
    assert summary["delay_p99_s"] == 61


def test_it_finds_the_fewest_gpus_for_a_target(fma, tmp_path):
    models = ", ".join(f"{name}: {{model: m, preload: true}}" for name in "abc")
    (tmp_path / "c.yaml").write_text(f"models: {{{models}}}")
    output = fma("simulate", "c.yaml", "--target-wait", "1s", "--span", "2m").output
    assert "The fewest GPUs for a p99 delay of 1 s: 3." in output


def test_it_says_why_no_number_of_gpus_meets_a_target(fma):
    code, output = fma("simulate", "org/cold", "--target-wait", "1s", "--span", "2m")
    assert code == 1
    assert "No number of GPUs will do" in output
    assert "not preloaded" in output


def test_every_assumption_is_printed_with_an_option_that_changes_it(fma):
    arguments = ["simulate", "org/a", "--span", "1m"]
    printed = re.findall(r"^--\S+", fma(*arguments).output, re.MULTILINE)
    assert printed == [option for option, *_ in ASSUMPTIONS]
    given = [word for option, text, *_ in ASSUMPTIONS for word in (option, text) if word]
    assumptions = json.loads(fma(*arguments, *given, "--json").output)["assumptions"]
    assert assumptions == {"measured_weights": {}} | {row[2]: row[3] for row in ASSUMPTIONS}


@pytest.mark.parametrize(
    "option", ["--rate=nan", "--half-speed-at=nan", "--link-speed=0GiB", "--concurrency=0"]
)
def test_a_value_that_cannot_be_simulated_is_refused(fma, option):
    assert fma("simulate", "org/a", option).code == 2


def test_it_measures_the_weights_that_are_on_this_machine(fma, tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/model.safetensors").write_bytes(bytes(1000))
    (tmp_path / "c.yaml").write_text("models: {a: {model: ./m}, b: {model: org/absent}}")

    def measured(*options):
        output = fma("simulate", "c.yaml", "--span", "1m", "--json", *options).output
        return json.loads(output)["assumptions"]["measured_weights"]

    assert measured() == {"a": 1000}
    assert measured("--model-size", "1GiB") == {}


@pytest.mark.slow
def test_it_finds_the_groups_of_the_checkpoints_that_are_on_this_machine(fma, tmp_path, capsys):
    make_fine_tune(make_base(tmp_path / "a"), tmp_path / "b", seed=1)
    make_base(tmp_path / "c", num_hidden_layers=1)
    capsys.readouterr()  # This discards transformers' progress bars.
    models = ", ".join(f"{name}: {{model: ./{name}, engine: vllm, gpu: 1}}" for name in "abc")
    (tmp_path / "c.yaml").write_text(f"models: {{{models}, absent: org/absent}}")
    arguments = ["simulate", "c.yaml", "--span", "10m", "--rate", "0.1"]
    summary = json.loads(fma(*arguments, "--json").output)
    groups = summary["assumptions"]["groups"]
    assert list(groups) == ["a", "b", "c"]
    assert groups["a"] == groups["b"] != groups["c"]
    assert summary["swaps"] > 0
    assert json.loads(fma(*arguments, "--groups", "0", "--json").output)["swaps"] == 0


@pytest.mark.slow
def test_it_plans_automatic_shares_from_the_models_files(fma, tmp_path, capsys):
    make_base(tmp_path / "a")
    make_base(tmp_path / "b", num_hidden_layers=1)
    capsys.readouterr()  # This discards transformers' progress bars.
    models = ", ".join(f"{name}: {{model: ./{name}, engine: vllm}}" for name in "ab")
    (tmp_path / "c.yaml").write_text(f"models: {{{models}}}")
    arguments = ["simulate", "c.yaml", "--span", "10m"]
    summary = json.loads(fma(*arguments, "--json").output)
    sizes = [share["size_bytes"] for share in summary["assumptions"]["shares"].values()]
    assert sum(sizes) == pytest.approx(72 * GIB, rel=0.001)
    assert summary["switches"] == summary["starts"] == 2
    output = fma(*arguments, "--gpus", "2").output
    assert "Automatic shares: a (a whole GPU), b (a whole GPU)." in output
    assert json.loads(fma(*arguments, "--model-size", "1GiB", "--json").output)["switches"] > 2


def test_a_trace_may_name_adapters_and_presets(fma, tmp_path):
    model = "{model: m, adapters: {tuned: org/lora}, presets: {cold: {temperature: 0}}}"
    (tmp_path / "c.yaml").write_text(f"models: {{a: {model}}}")
    (tmp_path / "t.csv").write_text("time,model,duration\n0,tuned,1\n1,cold,1\n2,a,1\n")
    summary = json.loads(fma("simulate", "c.yaml", "--trace", "t.csv", "--json").output)
    assert (summary["models"]["a"]["served"], summary["switches"]) == (3, 1)


def test_it_reports_the_swaps_of_models_that_are_assumed_to_share(fma, tmp_path):
    (tmp_path / "c.yaml").write_text("models: {a: m}")
    (tmp_path / "t.csv").write_text("time,model,duration\n0,a,1\n100,unlisted,1\n200,a,1\n")
    output = fma("simulate", "c.yaml", "--trace", "t.csv", "--groups", "1").output
    assert re.search(r"--groups +1 +sharing engines, with 2 models", output)
    assert "0 wakes, 1 start, 0 evictions" in output
    assert "Sharing took 2 swaps (1 first load) and 0 drops, with at most 1 engine." in output
    assert re.search(r"\nSwaps +█ +█", output)


def test_one_gpu_does_not_serve_500_requests_a_second_of_10_s_each(fma, tmp_path):
    (tmp_path / "c.yaml").write_text("models: {a: {model: m, replicas: {min: 1}}}")
    rows = "".join(f"{index / 500},10\n" for index in range(5000))
    (tmp_path / "t.csv").write_text(f"time,duration\n{rows}")
    code, output = fma("simulate", "c.yaml", "--trace", "t.csv", "--target-wait", "10m")
    assert code == 1
    assert "replicas.max is the limit" in output


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_progress_bar_is_drawn_only_on_a_terminal_and_leaves_the_json_alone(on_terminal):
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    command = [FMA, "simulate", "org/a", "--span", "10m", "--json"]
    env = environment() | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=writer, env=env) as process:
        os.close(writer)
        drawn = b""
        with os.fdopen(reader, "rb", buffering=0) as errors, suppress(OSError):
            while chunk := errors.read(4096):  # A terminal's end is an error.
                drawn += chunk
        assert json.load(process.stdout)["refused"] == 0
    assert (b"Simulating 1 GPU" in drawn) == on_terminal
