"""The controller knows which model held which devices, and for how many GPU-seconds."""

import os
import signal
import time

from testkit.stack import eventually, instant, stack


async def test_the_timeline_has_a_span_for_each_turn_also_after_a_controller_restart(tmp_path):
    async def spans(after=0):
        answer = await server.http.get("/fma/v1/timeline", params={"after": after})
        return answer.json()["spans"]

    async def has_failed():
        return (await spans())[-1]["ended_by"] == "fail"

    async with stack(tmp_path, {"a": instant(), "b": instant(gpu=0.5)}) as server:
        for model in "aba":
            await server.ask(model)
        os.kill((await server.engines())["a"].pid, signal.SIGKILL)
        await eventually(has_failed)
        found = await spans()
        assert [(x["model"], x["share"], x["began_by"], x["ended_by"]) for x in found] == [
            ("a", 1, "start", "sleep"),
            ("b", 0.5, "start", "sleep"),
            ("a", 1, "wake", "fail"),
        ]
        assert await spans(after=found[1]["ended"]) == found[2:]

        await server.ask("b")
        restarted = time.time()
        await server.restart_controller()
        await server.ready()
        [adopted] = await spans()
        assert (adopted["model"], adopted["began_by"], adopted["state"]) == ("b", "found", "awake")
        assert adopted["began"] >= restarted
        assert (await server.http.get("/fma/v1/timeline?after=nan")).status_code == 400
