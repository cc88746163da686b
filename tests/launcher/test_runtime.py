"""Each model gets the right kind of engine, interpreter, directory and variables."""

import pytest

from fma_ray.config.model_schema import ModelConfig
from fma_ray.config.schema import Engines
from fma_ray.launcher.runtime import choose_driver
from testkit.stack import instant, stack


@pytest.mark.parametrize(
    ("vllm_version", "gpu", "vllm_python", "expected"),
    [
        (None, True, None, "torch"),
        ("0.35.0", True, None, "vllm"),
        ("0.35.0", False, None, "torch"),
        ("0.32.0+cpu", False, None, "vllm"),
        ("0.32.0+cpu", True, None, "torch"),
        (None, False, "/other/python", "vllm"),
    ],
)
def test_auto_chooses_vllm_where_it_can_run(vllm_version, gpu, vllm_python, expected):
    engines = Engines.model_validate({"vllm": {"python": vllm_python}})
    assert choose_driver(ModelConfig(model="m"), engines, vllm_version, gpu=gpu).name == expected


@pytest.mark.slow
async def test_a_missing_interpreter_is_named_to_administrators_only(tmp_path):
    async with stack(tmp_path, {"a": "m"}, engines={"vllm": {"python": "no/python"}}) as s:
        message = (await s.ask("a")).json()["error"]["message"]
        assert "Python does not run" in message
        assert "no/python" not in message
        [model] = (await s.controller.admin.status()).models
        assert f"Cannot run {tmp_path}/no/python" in model.error


@pytest.mark.slow
async def test_an_engines_module_may_be_in_the_configs_directory(tmp_path):
    (tmp_path / "mine.py").write_text("from testkit.doubles.instant import InstantEngine as Mine")
    async with stack(tmp_path, {"a": instant(engine="mine.Mine")}) as s:
        assert (await s.ask("a")).status_code == 200
