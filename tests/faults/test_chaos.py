"""The short form of the chaos benchmark: each fault once, under traffic, on a Ray of two nodes."""

import asyncio

import pytest

from testkit.chaos.faults import Faults
from testkit.chaos.rig import eventually, rig
from testkit.chaos.traffic import (
    CUT_SHORT,
    ERROR,
    FORBIDDEN,
    SERVED,
    WRONG_MODEL,
    judge,
    traffic,
)

EVENT = 'data: {"model": "a"}\n\n'


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        (3 * EVENT + "data: [DONE]\n\n", SERVED),
        (EVENT + '\n\ndata: {"error": {"code": "engine_failed"}}\n\n', ERROR),
        (3 * EVENT, CUT_SHORT),
        (2 * EVENT + "data: [DONE]\n\n", CUT_SHORT),
        (EVENT + EVENT[:9], CUT_SHORT),
        (3 * EVENT.replace('"a"', '"b"') + "data: [DONE]\n\n", WRONG_MODEL),
    ],
)
def test_the_judge_knows_a_bad_stream(text, outcome):
    assert judge("a", text, stream=True)[0] == outcome


@pytest.mark.slow
async def test_no_fault_hangs_a_request_books_a_device_twice_or_leaves_a_process(tmp_path):
    async with rig(tmp_path) as cluster:
        async with traffic(cluster.url, seed=0) as clients:
            faults = Faults(cluster, clients, seed=0)
            for kind in faults.kinds:
                print(kind, f"{await faults.inject(kind):.1f} s", dict(clients.errors), flush=True)
        assert [clients.outcomes[outcome] for outcome in FORBIDDEN] == [0, 0, 0], clients.errors

        async def nothing_leaked():
            status = await cluster.whole()
            busy = [e.in_flight for launcher in status.launchers for e in launcher.engines]
            return not any([*busy, *(model.waiting for model in status.models)])

        await eventually(nothing_leaked, 30)
        assert cluster.overbookings == 0
        assert await asyncio.to_thread(cluster.stop_serving) == []
