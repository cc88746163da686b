"""News for an item is never lost, at whichever turn of the event loop it comes."""

import asyncio

import pytest

from k8s_bridge.rules.steps import Decision, Delete
from k8s_bridge.workers import Workers


@pytest.mark.parametrize("second", range(8))
@pytest.mark.parametrize("first", range(8))
async def test_news_that_comes_as_a_step_ends_is_seen(first, second):
    todo, state, seen = [Delete("pod", "uid", "1", False)], [0], []

    def decide(_):
        seen.append(state[0])
        return Decision(list(todo))

    async def perform(*_):
        for _ in range(3):
            await asyncio.sleep(0)
        todo.clear()

    workers = Workers(decide, perform)
    for turns in (first, second, 50):
        state[0] += 1
        workers.poke("item")
        for _ in range(turns):
            await asyncio.sleep(0)
    assert seen[-1] == 3
    await workers.cancel()
