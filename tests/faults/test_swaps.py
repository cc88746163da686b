"""Fine-tunes in one torch engine answer as transformers does, even if it is killed mid-swap."""

import asyncio
import random

import psutil
import pytest

from testkit import checkpoints
from testkit.stack import eventually, stack

pytestmark = pytest.mark.slow

PROMPT = "Once upon a time"


@pytest.fixture
def directories(tmp_path):
    base = checkpoints.make_base(tmp_path / "base")
    return {"base": base} | {
        f"tuned-{seed}": checkpoints.make_fine_tune(base, tmp_path / f"tuned-{seed}", seed=seed)
        for seed in range(1, 5)
    }


async def test_no_answer_comes_from_the_wrong_weights(tmp_path, directories):
    expected = {name: checkpoints.reference(path, PROMPT) for name, path in directories.items()}
    assert len({answer.text for answer in expected.values()}) == len(expected)
    each = {"engine": "torch", "gpu": 1}
    models = {name: {"model": str(path), **each} for name, path in directories.items()}

    async def ask(model):
        response = await server.ask(model, prompt=PROMPT, max_tokens=8, temperature=0)
        assert response.is_success, response.text
        [choice] = response.json()["choices"]
        assert (response.json()["model"], choice["text"]) == (model, expected[model].text)

    async def client(seed):
        for model in random.Random(seed).choices(list(models), k=12):
            await ask(model)

    async def is_swapping():
        return [each.state for each in server.launcher.engine_summaries()] == ["waking"]

    async with stack(tmp_path, models) as server:
        for model in list(models)[:3]:
            await ask(model)
        await server.controller.admin.sleep(model)
        await ask("base")
        [engine] = (await server.engines()).values()
        assert len(engine.kept) == 2

        # A stopped process cannot finish its swap, so the kill is sure to come in the middle.
        await server.controller.admin.sleep("base")
        process = psutil.Process(engine.pid)
        process.suspend()
        interrupted = asyncio.create_task(ask("tuned-1"))
        await eventually(is_swapping)
        process.kill()
        await asyncio.gather(interrupted, *map(client, range(4)))
