import asyncio
from dataclasses import replace

import pytest

from fma_ray.errors import FmaError
from fma_ray.hotline import Exchange, Line


async def test_calls_overlap_and_carry_their_errors():
    released = asyncio.Event()

    async def fail(message):
        released.set()
        raise FmaError("no_device", message)

    exchange = Exchange({"wait": released.wait, "fail": fail}, "127.0.0.1")
    line = await Line.dial(await exchange.number())
    waiting = asyncio.create_task(line.call("wait"))
    with pytest.raises(FmaError, match="two\nlines") as caught:
        await line.call("fail", "two\nlines")
    assert (caught.value.code, await waiting) == ("no_device", True)
    line.close()


async def test_without_the_secret_nothing_is_called():
    calls = asyncio.Queue()
    exchange = Exchange({"put": calls.put}, "127.0.0.1")
    line = await Line.dial(replace(await exchange.number(), secret="guess"))
    with pytest.raises(ConnectionError):
        await line.call("put", 1)
    assert calls.empty()
    assert not line.is_open
