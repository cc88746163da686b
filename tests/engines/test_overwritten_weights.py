"""A real engine keeps serving the weights that it loaded, whatever then happens to their file."""

import shutil

import pytest

from testkit.processes import VLLM_PYTHON
from testkit.stack import stack

pytestmark = pytest.mark.slow

MIB = 2**20
STOCK_WORKER = "--worker-cls vllm.v1.worker.cpu_worker.CPUWorker"


async def greedy_text(s):
    response = await s.ask("a", prompt="The quick brown fox", temperature=0, max_tokens=8)
    return response.json()["choices"][0]["text"]


@pytest.mark.parametrize(
    "model",
    [
        {"engine": "torch"},
        {"engine": "torch", "sleep_level": 2},
        {"engine": "vllm", "sleep_level": 2},
        {"engine": "vllm", "sleep_level": 2, "args": STOCK_WORKER},
    ],
    ids=["torch", "torch at level 2", "vllm at level 2", "vllm with no image"],
)
async def test_overwriting_the_file_changes_no_output(tmp_path, model_directory, model):
    # This model's file is in float32, so an engine could compute directly from a mapping of it.
    directory = shutil.copytree(model_directory("distilbert/distilgpt2"), tmp_path / "model")
    weights_file = directory / "model.safetensors"
    async with stack(
        tmp_path,
        {"a": {"model": str(directory), **model}},
        env={"XDG_CACHE_HOME": str(tmp_path)},
        engines={"vllm": {"python": str(VLLM_PYTHON)}},
    ) as s:
        before = await greedy_text(s)
        with weights_file.open("r+b") as file:
            file.seek(MIB)
            file.write(bytes(150 * MIB))
        assert await greedy_text(s) == before

        assert await s.controller.admin.sleep("a") == "asleep"
        weights_file.write_bytes(b"")
        assert await greedy_text(s) == before
        assert await s.reasons("a", "fail") == []
    shutil.rmtree(directory)
