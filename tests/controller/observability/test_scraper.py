"""A scrape shows a key only what it may know, and leaves the engines alone."""

import asyncio

import psutil

from fma_ray.engines.driver import EngineDriver
from fma_ray.launcher import engine_load
from testkit.doubles.command_server import command
from testkit.metrics import new_key, scrape, total
from testkit.stack import ADMIN, eventually, instant, stack

API_KEY = {"authorization": "Bearer shared"}
FIGURES = {"args": ["--metrics", "vllm:num_requests_running 1"]}
RUNNING = "fma_engine_running_requests"


def values_of(samples, label):
    return {sample.labels[label] for sample in samples if label in sample.labels}


async def test_a_key_learns_no_other_keys_name_and_no_model_beyond_its_own(tmp_path, sharing):
    base = sharing.write_model(tmp_path / "base", "base")
    base["adapters"] = {"secret-lora": sharing.write_adapter(tmp_path / "lora", "lora")}
    base["presets"] = {"brief": {}, "secret-preset": {"model": "secret-lora"}}
    models = {"base": base, "secret-model": instant()}
    async with stack(tmp_path, models, keys={"FMA_API_KEY": "shared"}) as server:
        alice = await new_key(server, "alice", models=["base"])
        bob = await new_key(server, "secret-bob")
        asked = [(alice, "brief"), (API_KEY, "base")]
        asked += [(bob, name) for name in ("base", "secret-preset", "secret-model")]
        for key, name in asked:
            body = {"model": name, "chunks": 10}
            assert (await server.http.post("/v1/completions", json=body, headers=key)).is_success

        everything = await scrape(server, ADMIN)
        assert values_of(everything, "key") == {"alice", "secret-bob", "FMA_API_KEY"}

        limited = await scrape(server, alice)
        assert "secret" not in str(limited)
        assert {sample.labels.get("model") for sample in limited} == {"base"}
        assert values_of(limited, "preset") == {"brief"}
        assert total(limited, "fma_key_tokens_total", key="alice") == 10
        assert total(limited, "fma_key_tokens_total", key="(other)") == 30

        # This is how the chart's PodMonitor scrapes.
        shared = await scrape(server, API_KEY)
        assert values_of(shared, "key") == {"FMA_API_KEY", "(other)"}
        assert {sample.name for sample in shared} == {sample.name for sample in everything}
        assert total(shared, "fma_key_tokens_total") == 50

        await server.http.post("/fma/v1/keys/revoke", json={"name": "secret-bob"}, headers=ADMIN)
        afterwards = await scrape(server, ADMIN)
        assert values_of(afterwards, "key") == {"alice", "FMA_API_KEY"}
        assert total(afterwards, "fma_tokens_total") == 50


async def test_a_scrape_shows_that_records_are_not_being_written_until_they_are(tmp_path):
    async def log_state():
        await server.http.get("/fma/v1/requests")  # The gateway delivers its records for this.
        samples = await scrape(server)
        written = total(samples, "fma_request_records_total", outcome="written")
        return total(samples, "fma_request_log_failing"), written

    async def until(*expected):
        async def is_reached():
            return await log_state() == expected

        await eventually(is_reached)

    database = tmp_path / "state" / "requests.db"
    database.parent.mkdir(mode=0o700)
    database.write_text("This is no database.")
    async with stack(tmp_path, {"a": instant()}) as server:
        await server.ask("a")
        await until(1, 0)
        database.unlink()
        await until(0, 1)


async def test_scrapes_do_not_count_as_use_of_a_model(tmp_path):
    async def has_figures():
        return any(sample.name == RUNNING for sample in await scrape(server))

    async def has_none():
        return not await has_figures()

    model = {"command": command(), **FIGURES}
    async with stack(tmp_path, {"a": model}) as server:
        await server.ask("a")
        assert await has_figures()
        assert (await server.apply({"a": model | {"idle_sleep": 1}})).is_success
        await eventually(has_none)
        assert (
            len(await server.reasons("a", "stop")) == len(await server.reasons("a", "start")) == 1
        )


async def test_a_scrape_reaches_neither_your_own_engine_nor_a_sleeper(tmp_path, monkeypatch):
    async def calls_for_a_scrape(state):
        if state == "asleep":
            await server.controller.admin.sleep("a")
        await scrape(server)
        assert await server.states() == {"a": state}
        served.append((await server.ask("a")).json()["served"])
        return served[-1] - served[-2] - 1

    async with stack(tmp_path, {"a": instant()}) as server:
        served = [(await server.ask("a")).json()["served"]]
        assert await calls_for_a_scrape("awake") == 0
        monkeypatch.setattr(EngineDriver, "has_metrics", lambda *_: True)
        assert await calls_for_a_scrape("awake") == 1
        assert await calls_for_a_scrape("asleep") == 0


async def test_a_scrape_leaves_out_an_engine_that_is_frozen_or_has_no_figures(
    tmp_path, monkeypatch
):
    async def has_only_the_well_one():
        samples = await scrape(server)
        return [sample.labels["model"] for sample in samples if sample.name == RUNNING] == ["well"]

    models = {"frozen": FIGURES, "well": FIGURES, "plain": {}}
    models = {name: {"command": command(), "gpu": 0.3, **more} for name, more in models.items()}
    async with stack(tmp_path, models) as server:
        await asyncio.gather(*map(server.ask, models))
        frozen = psutil.Process((await server.engines())["frozen"].pid)
        frozen.suspend()
        try:
            with monkeypatch.context() as patch:
                patch.setattr(engine_load, "LOAD_TIMEOUT_S", 0.3)
                await eventually(has_only_the_well_one)
        finally:
            frozen.resume()
        assert total(await scrape(server), RUNNING) == 2
