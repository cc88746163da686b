"""A torch engine in the test's own process, so that a test can inspect its tensors and scores."""

import asyncio
from dataclasses import asdict
from functools import cache, partial

import pytest

from fma_ray.engines.base import EngineSpec, _dispatch
from fma_ray.engines.driver import ADAPTERS_PATH, STORE_PATH, SWAP_PATH, SwapCommand
from fma_ray.protocol.engine_http import SLEEP_PATH, WAKE_PATH
from testkit import checkpoints
from tests.engines.gate_caller import GateCaller, adapter_entry

PROMPT = "The quick brown fox"

reference = cache(partial(checkpoints.reference, prompt=PROMPT))


class Torch(GateCaller):
    """A torch engine behind its gate. `directory` is for its images on the disk."""

    def __init__(self, model, directory, *, name="m", args=()):
        from fma_ray.engines.torch.engine import TorchEngine

        spec = EngineSpec(names=[name], model=str(model), args=["--dtype", "float32", *args])
        engine = TorchEngine(spec)
        super().__init__(partial(_dispatch, engine), engine._fma_pauser)
        self.network = engine._model.network.module
        self.is_pausing = engine._batcher._is_pausing
        self._directory = str(directory)

    async def store(self, tier):
        return (await self.control(STORE_PATH, tier=tier, directory=self._directory))["id"]

    async def swap(self, name, model, **fields):
        command = SwapCommand(names=[name], model=str(model), directory=self._directory, **fields)
        return (await self.control(SWAP_PATH, **asdict(command)))["id"]

    async def set_adapters(self, directories):
        entries = {name: adapter_entry(directory) for name, directory in directories.items()}
        await self.control(ADAPTERS_PATH, adapters=entries)

    async def pause_at_every_chance(self, calls):
        """Sleep and wake whenever the gate allows it, until the calls end. Return how often."""
        pauses = 0
        while (await self.until(lambda counts: counts.pausable == counts.in_flight)).in_flight:
            pauses += bool((await self.pause()).paused)
            await self.control(SLEEP_PATH)
            await self.control(WAKE_PATH)
            await self.open()
        await asyncio.gather(*calls)
        return pauses


def check(engine, name, model, adapter=None):
    """Send a greedy request at once, and return a task that checks its answer.

    It is compared with that of transformers and peft, in text and log-probabilities.
    """
    expected = reference(model, adapter=adapter)
    fields = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0}
    call = engine.infer(model=name, adapter=name if adapter else "", **fields)

    async def compare():
        body = (await call).json()
        assert call.status == 200, body
        [choice] = body["choices"]
        assert (body["model"], choice["text"]) == (name, expected.text)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.logprobs, abs=1e-3)

    return asyncio.create_task(compare())
