"""A real engine keeps serving the weights that it loaded, whatever then happens to their file."""

import pytest
import pytest_asyncio

from testkit.checkpoints import make_base
from testkit.processes import VLLM_PYTHON
from testkit.stack import stack

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

STOCK_WORKER = "--worker-cls vllm.v1.worker.cpu_worker.CPUWorker"
MODELS = {
    "torch": {"engine": "torch"},
    "torch-at-level-2": {"engine": "torch", "sleep_level": 2},
    "vllm-at-level-2": {"engine": "vllm", "sleep_level": 2},
    "vllm-with-no-image": {"engine": "vllm", "sleep_level": 2, "args": STOCK_WORKER},
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def s(tmp_path_factory):
    directory = tmp_path_factory.mktemp("overwritten")
    # The files are in float32, so an engine could compute directly from a mapping of its file.
    models = {
        name: {"model": str(make_base(directory / name, seed=seed)), "share_engine": False, **keys}
        for seed, (name, keys) in enumerate(MODELS.items())
    }
    async with stack(
        directory,
        models,
        env={"XDG_CACHE_HOME": str(directory), "OMP_NUM_THREADS": "1"},
        engines={"vllm": {"python": str(VLLM_PYTHON)}},
    ) as running:
        yield running


@pytest.mark.parametrize("model", MODELS)
async def test_overwriting_the_file_changes_no_output(s, model):
    async def greedy_text():
        response = await s.ask(model, prompt="The quick brown fox", temperature=0, max_tokens=8)
        return response.json()["choices"][0]["text"]

    before = await greedy_text()
    assert before
    weights_file = s.directory / model / "model.safetensors"
    half = weights_file.stat().st_size // 2
    with weights_file.open("r+b") as file:
        file.seek(half)
        file.write(bytes(half))
    assert await greedy_text() == before

    assert await s.controller.admin.sleep(model) == "asleep"
    weights_file.write_bytes(b"")
    assert await greedy_text() == before
    assert await s.reasons(model, "fail") == []
    await s.controller.admin.stop(model)
