"""The controller knows which model held which devices, and for how many GPU-seconds."""

import os
import signal
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from fma_ray.controller.model_set import model_name
from fma_ray.controller.observability import gpu_time
from fma_ray.controller.observability.gpu_time import GpuTime
from testkit.stack import eventually, instant, stack
from tests.scheduling.sharing_history import SharingHistory


class TimedHistory(SharingHistory):
    """A random history that checks the spans after each event, and counts GPU-seconds by itself."""

    def __init__(self, seed, monkeypatch):
        clock = SimpleNamespace(time=lambda: self.now_s, monotonic=lambda: self.now_s)
        monkeypatch.setattr(gpu_time, "time", clock)
        self.gpu_time, self.views, self.counted_until_s = None, [], 0
        self.expected, self.taken = Counter(), Counter()
        super().__init__(seed)

    def handle(self, event):
        queries = self.scheduler.queries
        self.gpu_time = self.gpu_time or GpuTime(queries)
        for view in self.views:
            if view.state in ("awake", "draining", "reopening"):
                gpus = float(view.fraction) * len(view.devices)
                self.expected[model_name(view.model)] += gpus * (self.now_s - self.counted_until_s)
        decided = self.scheduler.handle(event, self.now_s)
        self.gpu_time.update(event, decided, self.scheduler.changed_engines)
        self.taken.update(self.gpu_time.take_awake_seconds())
        self.views, self.counted_until_s = queries.engines(), self.now_s

        spans = self.gpu_time.timeline(after=self.now_s).spans
        assert {(span.engine, span.model) for span in spans if span.state != "stopping"} == {
            (view.id, model_name(view.model))
            for view in self.views
            if view.state not in ("asleep", "stopping")
        }
        for action in decided:
            self.apply(action)


def test_in_any_history_the_spans_follow_the_engines_and_each_second_is_taken_once(monkeypatch):
    spans = []
    for seed in range(4):
        history = TimedHistory(seed, monkeypatch)
        for _ in range(500):
            history.step()
        assert dict(+history.taken) == pytest.approx(dict(+history.expected), rel=1e-4)
        spans += history.gpu_time.timeline(after=0).spans

    for span in spans:
        times = [each for each in (span.began, span.awake, span.left, span.ended) if each]
        assert times == sorted(times)
        assert (span.ended is None) == (span.ended_by is None) == (span.state is not None)
    assert {span.began_by for span in spans} == {"start", "wake", "swap"}
    ends = {span.ended_by for span in spans}
    assert ends >= {"sleep", "swap", "stop", "fail", "lost"}


def test_only_the_newest_spans_are_kept(monkeypatch):
    monkeypatch.setattr(gpu_time, "MAX_ENDED_SPANS", 3)
    history = TimedHistory(0, monkeypatch)
    for _ in range(300):
        history.step()
    assert sum(bool(span.ended) for span in history.gpu_time.timeline(after=0).spans) == 3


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

        totals = (await server.http.get("/fma/v1/usage?by=model")).json()["usage"]
        awake_s = [(x["left"] or x["ended"]) - x["awake"] for x in found]
        assert {x["model"]: x["gpu_seconds"] for x in totals} == pytest.approx(
            {"a": awake_s[0] + awake_s[2], "b": awake_s[1] / 2}, abs=0.05
        )

        await server.ask("b")
        restarted = time.time()
        await server.restart_controller()
        await server.ready()
        [adopted] = await spans()
        assert (adopted["model"], adopted["began_by"], adopted["state"]) == ("b", "found", "awake")
        assert adopted["began"] >= restarted
        assert (await server.http.get("/fma/v1/timeline?after=nan")).status_code == 400
