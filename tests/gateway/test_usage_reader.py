"""A stream's tokens and paused time reach its record, however the stream ends."""

import os
import signal

from testkit.stack import ADMIN, eventually, instant, stack
from testkit.streams import open_stream
from tests.scheduling.costs import assume_quick_switches


async def test_a_stream_keeps_its_counts_if_it_is_paused_or_its_engine_dies(tmp_path, monkeypatch):
    assume_quick_switches(monkeypatch)
    go = tmp_path / "go"
    fields = {"prompt": "one two", "chunks": 3, "hold": str(go)}
    models = {"a": instant(args="--pausable", gpu=1), "urgent": instant(gpu=1, priority=1)}
    async with stack(tmp_path, models) as s:
        async with open_stream(s.http, "a", **fields) as stream:
            await stream.wait_for_events(3)
            os.kill(stream.events[0]["pid"], signal.SIGKILL)
            assert await stream.end() == "engine_failed"

        async with open_stream(s.http, "a", **fields) as stream:
            await s.ask("urgent")
            go.touch()
            assert await stream.end() == "whole"

        async def both_recorded():
            found = await s.http.get("/fma/v1/requests?model=a", headers=ADMIN)
            return len(records := found.json()["requests"]) == 2 and records

        killed, paused = await eventually(both_recorded)
        for record in (killed, paused):
            assert (record["prompt_tokens"], record["completion_tokens"]) == (2, 3)
        assert 0 == killed["paused_ms"] < paused["paused_ms"] < paused["total_ms"]
