"""A real engine serves the weights that it loaded, whatever then happens to their file."""

import shutil
from pathlib import Path

import pytest

from testkit.processes import VLLM_PYTHON
from testkit.stack import stack

pytestmark = pytest.mark.slow

STOCK_WORKER = "--worker-cls vllm.v1.worker.cpu_worker.CPUWorker"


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
async def test_overwriting_the_file_changes_no_answer(tmp_path, model_folder, model):
    async def answer():
        reply = await s.ask("a", prompt="The quick brown fox", temperature=0, max_tokens=8)
        return reply.json()["choices"][0]["text"]

    # Its file is in float32, so an engine could compute straight from a mapping of it.
    folder = Path(shutil.copytree(model_folder("distilbert/distilgpt2"), tmp_path / "f"))
    models, engines = {"a": {"model": str(folder), **model}}, {"vllm": {"python": str(VLLM_PYTHON)}}
    async with stack(tmp_path, models, env={"XDG_CACHE_HOME": str(tmp_path)}, engines=engines) as s:
        before = await answer()
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(2**20)
            file.write(bytes(150 * 2**20))
        assert await answer() == before
        assert await s.controller.admin.sleep("a") == "asleep"
        (folder / "model.safetensors").write_bytes(b"")
        assert await answer() == before
        assert await s.reasons("a", "fail") == []
    shutil.rmtree(folder)
