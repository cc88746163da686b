"""The work queue never loses an enqueue, in whichever iteration of the event loop it comes."""

import asyncio

import pytest

from k8s_bridge.kube.workqueue import WorkQueue
from k8s_bridge.rules.steps import Decision, DeletePod


async def run_event_loop(iterations):
    for _ in range(iterations):
        await asyncio.sleep(0)


@pytest.mark.parametrize("second_gap", range(8))
@pytest.mark.parametrize("first_gap", range(8))
async def test_a_change_that_comes_as_a_step_ends_is_seen(first_gap, second_gap):
    todo = [DeletePod(name="pod", uid="uid", version="1")]
    version = 0
    versions_seen = []

    def decide(_key):
        versions_seen.append(version)
        return Decision(list(todo))

    async def perform(_key, _step):
        await run_event_loop(3)
        todo.clear()

    queue = WorkQueue(decide, perform)
    for gap in (first_gap, second_gap, 50):
        version += 1
        queue.enqueue("key")
        await run_event_loop(gap)
    assert versions_seen[-1] == 3
    await queue.cancel()
