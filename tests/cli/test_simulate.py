"""`fma simulate` reports on a trace, and searches for the number of GPUs that meets a target."""

import json
import re

import pytest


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
    output = fma(*trace_arguments, "--start-time", "1m", "--json").output
    summary, _ = json.JSONDecoder().raw_decode(output)  # A note follows it.
    assert (summary["wait_p50_s"], summary["wait_p99_s"], summary["switches"]) == (1, 61, 2)
    assert summary["models"]["a"]["hit_rates"] == {"awake": 0.5, "hot": 0.5, "warm": 0}


def test_it_finds_the_fewest_gpus_for_a_target(fma, tmp_path):
    models = ", ".join(f"{name}: {{model: m, preload: true}}" for name in "abc")
    (tmp_path / "c.yaml").write_text(f"models: {{{models}}}")
    output = fma("simulate", "c.yaml", "--target-wait", "1s", "--span", "2m").output
    assert "The fewest GPUs for a p99 wait of 1 s: 3." in output


def test_it_says_why_no_number_of_gpus_meets_a_target(fma):
    code, output = fma("simulate", "org/cold", "--target-wait", "1s", "--span", "2m")
    assert code == 1
    assert "No number of GPUs will do" in output
    assert "not preloaded" in output
