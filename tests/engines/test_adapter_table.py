"""An engine's table of adapters behind a real gate, with a loader that reads a line of text."""

import asyncio
import shutil
from pathlib import Path

import pytest

from fma_ray import asgi
from fma_ray.engines import adapters
from fma_ray.engines.adapters import ADAPTER_PATHS, AdapterTable, requested_adapter
from fma_ray.engines.driver import ADAPTERS_PATH, LOADED_ADAPTERS_PATH
from fma_ray.engines.gate import GATE_CLOSE_PATH
from fma_ray.errors import FmaError
from fma_ray.model_files.adapter_shapes import AdapterError
from fma_ray.protocol.engine import AfterDrain
from fma_ray.protocol.engine_http import REFUSED_HEADER
from tests.engines.gate_caller import NEVER_S, GateCaller, adapter_entry

WEIGHTS = "adapter_model.safetensors"


class TextEngine(GateCaller):
    """An engine that streams its adapter's text. With `hold`, it waits for the client to leave."""

    def __init__(self, directory):
        super().__init__(self._serve)
        self.directory = directory
        self.table = AdapterTable(self, max_loaded=2)
        self.calls = []
        self.is_loading = asyncio.Event()
        self.may_load = asyncio.Event()
        self.may_load.set()

    def write(self, name, text):
        (self.directory / name).mkdir(exist_ok=True)
        (self.directory / name / WEIGHTS).write_text(text)
        return adapter_entry(self.directory / name)

    async def list(self, *names, **entries):
        written = {name: self.write(name, name.upper()) for name in names}
        await self.control(ADAPTERS_PATH, adapters=written | entries)

    async def loaded(self):
        return sorted((await self.control(LOADED_ADAPTERS_PATH))["names"])

    async def hold(self, name):
        call = self.infer(adapter=name, hold=True)
        await call.until_it_has(b"data")
        return call

    async def load(self, name, entry):
        self.is_loading.set()
        await self.may_load.wait()
        text = (Path(entry.path) / WEIGHTS).read_text()
        if text == "MISFIT":
            raise AdapterError("it does not fit")
        if text == "BUG":
            raise KeyError("a private path")
        self.calls.append(f"+{text}")
        return text

    async def unload(self, adapter):
        self.calls.append(f"-{adapter}")

    async def _serve(self, scope, receive, send):
        if scope["path"] in ADAPTER_PATHS:
            return await self.table.answer(scope, receive, send)
        holds = b"hold" in await asgi.read_body(receive)
        try:
            async with self.table.use(requested_adapter(scope)) as text:
                await asgi.send_head(send, 200, [])
                await asgi.send_chunk(send, asgi.event({"text": text}), last=not holds)
                return await receive()
        except FmaError as error:
            return await asgi.send_error(send, error)


@pytest.fixture
async def engine(tmp_path):
    engine = TextEngine(tmp_path)
    await engine.open()
    return engine


def text(call):
    return call.events()[0]["text"]


def error(call):
    return call.json()["error"]["code"], call.json()["error"]["message"]


async def test_many_requests_cause_one_load_and_listing_causes_none(engine):
    await engine.list("a", "zoë 100%")
    assert await engine.loaded() == engine.calls == []
    calls = await asyncio.gather(*(engine.infer(adapter="zoë 100%") for _ in range(5)))
    assert {text(call) for call in calls} == {"ZOË 100%"}
    assert (engine.calls, await engine.loaded()) == (["+ZOË 100%"], ["zoë 100%"])


async def test_the_wait_for_an_adapter_is_reported(engine):
    await engine.list("a")
    engine.may_load.clear()
    call = engine.infer(adapter="a", usage=True)
    await engine.is_loading.wait()
    await asyncio.sleep(0.02)
    engine.may_load.set()
    assert (await call).report.adapter_ms > 10


async def test_the_least_recently_used_adapter_makes_room(engine):
    await engine.list("a", "b", "c")
    for name in "abac":
        await engine.infer(adapter=name)
    assert (engine.calls, await engine.loaded()) == (["+A", "+B", "-B", "+C"], ["a", "c"])
    await engine.table.clear()
    assert (sorted(engine.calls[4:]), await engine.loaded()) == (["-A", "-C"], [])


async def test_a_request_waits_for_room_rather_than_take_an_adapter_that_is_in_use(engine):
    await engine.list("a", "b", "c")
    first, second = await engine.hold("a"), await engine.hold("b")
    third = engine.infer(adapter="c")
    await engine.until(lambda counts: counts.in_flight == 3)
    second.leave()
    assert text(await third) == "C"
    assert engine.calls == ["+A", "+B", "-B", "+C"]
    first.leave()
    await first


async def test_a_running_request_keeps_its_adapter_when_that_is_replaced(engine):
    await engine.list("a")
    running = await engine.hold("a")
    await engine.list("b", a=engine.write("a", "NEW"))
    assert await engine.loaded() == []
    assert text(await engine.infer(adapter="a")) == "NEW"
    assert engine.calls == ["+A", "+NEW"]
    running.leave()
    await running
    await engine.infer(adapter="b")
    assert engine.calls[2:] == ["-A", "+B"]


@pytest.mark.parametrize("at_first", [{}, {"a": {"id": ""}}], ids=["unlisted", "downloading"])
async def test_a_request_waits_for_its_adapter_to_arrive(engine, monkeypatch, at_first):
    monkeypatch.setattr(adapters, "_UNKNOWN_NAME_WAIT_S", NEVER_S)
    await engine.list(**at_first)
    call = engine.infer(adapter="a")
    await engine.until(lambda counts: counts.in_flight)
    await engine.list("a")
    assert text(await call) == "A"


async def test_a_wait_ends_if_the_download_fails_or_the_adapter_is_removed_or_unknown(
    engine, monkeypatch
):
    monkeypatch.setattr(adapters, "_UNKNOWN_NAME_WAIT_S", 0.01)
    await engine.list(a={"id": ""}, b={"id": ""})
    failed, removed = engine.infer(adapter="a"), engine.infer(adapter="b")
    assert error(await engine.infer(adapter="c"))[0] == "model_not_found"
    await engine.list(a={"id": "", "error": "The hub is down."})
    assert error(await failed) == ("adapter_failed", "The hub is down.")
    assert error(await removed)[0] == "model_not_found"


async def test_a_waiting_request_is_refused_when_the_gate_closes_even_with_a_ticket(engine):
    await engine.list(a={"id": ""})
    early = engine.infer(adapter="a")
    await engine.until(lambda counts: counts.in_flight)
    await engine.control(GATE_CLOSE_PATH, tickets=1)
    for call in (early, engine.infer(adapter="a", ticket=True)):
        assert REFUSED_HEADER in (await call).headers
    counts = await engine.counts()
    assert (counts.in_flight, counts.tickets) == (0, 1)


async def test_a_load_cannot_be_paused_and_a_drain_outlasts_it_even_after_a_cut_off(engine):
    await engine.list("a")
    engine.may_load.clear()
    call = engine.infer(adapter="a")
    await engine.is_loading.wait()
    assert (await engine.pause()).paused == 0
    drain = asyncio.create_task(engine.drain(then=AfterDrain.CUT_OFF))
    while not call.task.cancelling():
        await asyncio.sleep(0)
    assert (await engine.counts()).in_flight == 1
    engine.may_load.set()
    await drain
    assert (error(await call)[0], engine.calls) == ("drain_timeout", ["+A"])


@pytest.mark.parametrize("change", ["overwrite", "delete", "overwrite during the load"])
async def test_files_that_have_changed_are_never_served(engine, change):
    await engine.list("a")
    engine.may_load.clear()
    call = engine.infer(adapter="a") if "during" in change else None
    if call:
        await engine.is_loading.wait()
    if change == "delete":
        shutil.rmtree(engine.directory / "a")
    else:
        engine.write("a", "B")
    engine.may_load.set()
    assert "its files have changed" in error(await (call or engine.infer(adapter="a")))[1]
    assert engine.calls == (["+B", "-B"] if call else [])
    engine.write("a", "A")
    assert text(await engine.infer(adapter="a")) == "A"


async def test_a_failed_load_fails_only_its_own_requests_and_takes_no_room(engine):
    await engine.list("misfit", "bug", "a", "b")
    names = ["misfit", "bug", "misfit", "a", "b"]
    calls = await asyncio.gather(*(engine.infer(adapter=name) for name in names))
    message = "Adapter 'misfit' could not be loaded: it does not fit."
    assert error(calls[0]) == error(calls[2]) == ("adapter_failed", message)
    assert "private" not in error(calls[1])[1]
    assert await engine.loaded() == ["a", "b"]
