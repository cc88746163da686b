"""The operations on one engine run in the order in which the scheduler has given them."""

import asyncio

from fma_ray.controller.operation_order import OperationOrder
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.swap import SwapOptions
from fma_ray.scheduling import actions

HAND_OVER = actions.Swap("launcher", "one", "b", SwapOptions(wake=False))
MOVE = actions.MoveImage("launcher", "one", Tier.DISK)
STOP = actions.Stop("launcher", "one")


async def begun_while_the_first_runs(*operations):
    """Return the operations that begin before the first ends, and check that all do in the end."""
    order, begun, may_end = OperationOrder(), [], asyncio.Event()

    async def run(operation):
        async with order.turn_of(operation):
            begun.append(operation)
            await may_end.wait()

    tasks = [asyncio.create_task(run(operation)) for operation in operations]
    await asyncio.sleep(0)
    early = list(begun)
    may_end.set()
    await asyncio.gather(*tasks)
    assert begun[len(early) :] == [each for each in operations if each not in early]
    return early


async def test_nothing_overtakes_an_operation_that_reports_no_outcome():
    elsewhere = actions.Wake("launcher", "another")
    early = await begun_while_the_first_runs(HAND_OVER, MOVE, STOP, elsewhere)
    assert early == [HAND_OVER, elsewhere]


async def test_a_stop_does_not_wait_for_the_move_of_an_image():
    assert await begun_while_the_first_runs(MOVE, STOP) == [MOVE, STOP]
