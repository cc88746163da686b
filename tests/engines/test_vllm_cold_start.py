"""Real vLLM, started as a fresh process because forking is turned off."""

import pytest

from testkit.stack import stack

pytestmark = pytest.mark.slow


async def test_with_forking_off_it_starts_cold_and_still_has_a_weight_image(
    tmp_path, model_directory, vllm_python
):
    models = {
        "gpt2": {"model": model_directory("distilbert/distilgpt2"), "args": "--dtype float32"}
    }
    engines = {"vllm": {"python": vllm_python, "fork": False}}
    async with stack(tmp_path, models, engines=engines) as s:
        assert await s.controller.admin.wake("gpt2") == "cold"
        assert "starts cold, as a fresh process" in await s.log("gpt2")
        assert await s.controller.admin.sleep("gpt2") == "asleep"
        # The image shows that a child which vLLM spawned could import fma-ray's worker class.
        assert (await s.engines())["gpt2"].tier == "host"
        assert await s.controller.admin.wake("gpt2") == "hot"
