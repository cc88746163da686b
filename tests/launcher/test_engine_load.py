"""An engine's own figures are found in whatever its /metrics answers."""

import pytest

from fma_ray.engines.driver_registry import LLAMA_CPP
from fma_ray.launcher.engine_load import parse
from fma_ray.protocol.engine_load import EngineLoad

TWO_RANKS = """\
# HELP vllm:num_requests_running Requests that run.
vllm:num_requests_running{engine="0",model_name="a} 9"} 2.0
vllm:num_requests_running{engine="1",model_name="a} 9"} 3.0 1700000000
vllm:num_requests_waiting{engine="0"} 1.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 5e-01
"""


@pytest.mark.parametrize(
    ("text", "load"),
    [
        (TWO_RANKS, EngineLoad(running=5, waiting=1, cache_usage=0.5)),
        ("llamacpp:requests_processing 0\r\n", EngineLoad(running=0)),
        ("sglang:num_queue_reqs NaN\nsglang:token_usage much\n", EngineLoad()),
        ("<html>It works!</html>", EngineLoad()),
    ],
)
def test_a_figure_that_is_missing_or_is_no_number_is_not_known(text, load):
    assert parse(text) == load


def test_a_server_that_sleeps_by_itself_is_not_scraped():
    assert LLAMA_CPP.has_metrics([])
    assert not LLAMA_CPP.has_metrics(["--sleep-idle-seconds", "60"])
