"""The short form of the chaos benchmark: each fault once, under traffic, on a Ray of two nodes."""

import asyncio

import pytest

from testkit.chaos.cluster import chaos_cluster, eventually
from testkit.chaos.faults import Faults
from testkit.chaos.traffic import (
    CUT_SHORT,
    ERROR,
    FORBIDDEN,
    SERVED,
    WRONG_MODEL,
    classify_response,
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
def test_a_bad_stream_is_recognised(text, outcome):
    assert classify_response("a", text, stream=True)[0] == outcome


@pytest.mark.slow
async def test_no_fault_hangs_a_request_overcommits_a_device_or_leaves_a_process(tmp_path):
    async with chaos_cluster(tmp_path) as cluster:
        async with traffic(cluster.url, seed=0) as clients:
            faults = Faults(cluster, clients, seed=0)
            for kind in faults.kinds:
                print(kind, f"{await faults.inject(kind):.1f} s", dict(clients.errors), flush=True)
        assert [clients.outcomes[outcome] for outcome in FORBIDDEN] == [0, 0, 0], clients.errors

        async def nothing_leaked():
            status = await cluster.wait_healthy()
            busy = [e.in_flight for launcher in status.launchers for e in launcher.engines]
            return not any([*busy, *(model.waiting for model in status.models)])

        await eventually(nothing_leaked, 30)
        assert cluster.overcommits == 0
        assert await asyncio.to_thread(cluster.stop_serving) == []
