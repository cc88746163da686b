"""Real vLLM, started as a fresh process because forking is turned off."""

import pytest

from testkit import checkpoints
from testkit.stack import stack
from testkit.timing import long_timeouts  # noqa: F401

pytestmark = pytest.mark.slow


async def test_with_forking_off_it_starts_cold_and_still_has_a_weight_image(tmp_path, vllm_python):
    models = {"a": {"model": str(checkpoints.make_base(tmp_path / "model"))}}
    engines = {"vllm": {"python": vllm_python, "fork": False}}
    async with stack(tmp_path, models, engines=engines) as s:
        assert await s.controller.admin.wake("a") == "cold"
        assert "starts cold, as a fresh process" in await s.log("a")
        assert await s.controller.admin.sleep("a") == "asleep"
        # The image shows that a child which vLLM spawned could import fma-ray's worker class.
        assert (await s.engines())["a"].tier == "host"
        assert await s.controller.admin.wake("a") == "hot"
