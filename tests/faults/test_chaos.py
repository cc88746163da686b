"""The short form of the chaos benchmark: each fault once, under traffic, on a Ray of two nodes."""

import asyncio
import json

import pytest

from fma_ray.records.record import RequestRecord, UsageTotal
from testkit.chaos.accounts import GatewayDeath, Receipt, audit
from testkit.chaos.cluster import chaos_cluster, eventually
from testkit.chaos.faults import Faults
from testkit.chaos.traffic import (
    CUT_SHORT,
    ERROR,
    FORBIDDEN,
    SERVED,
    WRONG_MODEL,
    WRONG_TOKENS,
    classify_response,
    traffic,
)

DONE = "data: [DONE]\n\n"
FAILED = '\n\ndata: {"error": {"code": "engine_failed"}}\n\n'


def events(*indexes, model="a"):
    return "".join(f'data: {{"model": "{model}", "index": {index}}}\n\n' for index in indexes)


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        (events(0, 1, 2) + DONE, SERVED),
        (events(0) + ": paused\n\n" + events(1, 2) + DONE, SERVED),
        (events(0) + FAILED, ERROR),
        (events(0, 1, 2), CUT_SHORT),
        (events(0) + ": paused\n\n", CUT_SHORT),
        (events(0, 1)[:-9], CUT_SHORT),
        (events(0, 1) + DONE, WRONG_TOKENS),
        (events(0, 1, 1) + DONE, WRONG_TOKENS),
        (events(0, 2) + FAILED, WRONG_TOKENS),
        (events(0, 1, 2, model="b") + DONE, WRONG_MODEL),
    ],
)
def test_a_bad_stream_is_recognised(text, outcome):
    assert classify_response("a", text, tokens=3, stream=True)[0] == outcome


@pytest.mark.parametrize(("tokens", "outcome"), [([0, 1, 2], SERVED), ([0, 2], WRONG_TOKENS)])
def test_a_plain_response_needs_all_of_its_tokens(tokens, outcome):
    text = json.dumps({"model": "a", "tokens": tokens})
    assert classify_response("a", text, tokens=3, stream=False)[0] == outcome


@pytest.mark.parametrize(
    ("name", "weights", "adapter", "outcome"),
    [
        ("tuned-0", "tuned-0", None, SERVED),
        ("tuned-0", "tuned-1", None, WRONG_MODEL),
        ("tuned-0", "tuned-0", "adapter-0", WRONG_MODEL),
        ("adapter-0", "tuned-0", "adapter-0", SERVED),
        ("adapter-0", "tuned-0", None, WRONG_MODEL),
        ("adapter-0", "tuned-1", "adapter-0", WRONG_MODEL),
    ],
)
def test_the_right_name_does_not_excuse_the_wrong_weights(name, weights, adapter, outcome):
    text = json.dumps({"model": "tuned-0", "weights": weights, "adapter": adapter, "tokens": [0]})
    assert classify_response(name, text, tokens=1, stream=False)[0] == outcome


@pytest.mark.parametrize(
    ("ended", "recorded", "in_totals", "problem"),
    [
        (50, [3], 4, None),
        (50, [2], 3, "completion_tokens=2"),
        (50, [3, 3], 8, "has 2 records"),
        (50, [3], 8, "in totals"),
        (50, [], 0, "has no record"),
        (99.5, [], 0, None),
        (101.2, [], 0, None),
        (102, [], 0, "has no record"),
    ],
)
def test_only_a_record_from_just_before_a_gateways_death_may_be_missing(
    ended, recorded, in_totals, problem
):
    tokens = {"prompt_tokens": 1, "completion_tokens": 3}
    receipt = Receipt(sent=ended - 0.5, ended=ended, is_served=True, **tokens)
    fields = {"id": "r", "time": 0, "route": "", "status": 200, "outcome": "ok", "total_ms": 0}
    records = [RequestRecord(**fields, prompt_tokens=1, completion_tokens=n) for n in recorded]
    total = UsageTotal(
        requests=len(records), failed=0, prompt_tokens=0, completion_tokens=in_totals, uncounted=0
    )
    found = audit({"r": receipt}, [GatewayDeath(cut_off=100, ended=101)], records, [total])
    assert [problem in each for each in found.problems] == ([True] if problem else [])


@pytest.mark.slow
async def test_no_fault_hangs_a_request_miscounts_it_overcommits_or_leaves_a_process(tmp_path):
    async with chaos_cluster(tmp_path) as cluster:
        async with traffic(cluster.url, seed=0, slowdown=4) as clients:
            faults = Faults(cluster, clients, seed=0)
            for kind in faults.shortest_run:
                print(kind, f"{await faults.inject(kind):.1f} s", dict(clients.errors), flush=True)
        print(dict(clients.outcomes), f"resumed: {clients.resumed}", flush=True)
        assert not any(clients.outcomes[outcome] for outcome in FORBIDDEN), clients.errors
        assert clients.resumed
        assert clients.shared_engines

        async def nothing_leaked():
            status = await cluster.wait_healthy()
            busy = [e.in_flight for launcher in status.launchers for e in launcher.engines]
            return not any([*busy, *(model.waiting + model.paused for model in status.models)])

        await eventually(nothing_leaked)
        log = await asyncio.to_thread(cluster.request_log)
        found = audit(clients.receipts, faults.gateway_deaths, *log)
        print(found, flush=True)
        assert found.problems == []
        assert found.recorded_tokens == found.counted_tokens - found.lost_tokens > found.lost_tokens
        assert cluster.overcommits == 0
        assert await asyncio.to_thread(cluster.stop_serving) == []
