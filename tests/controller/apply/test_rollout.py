"""An apply succeeds only if its new revisions start. Otherwise the old ones serve on."""

import asyncio
import json

import pytest

from fma_ray import devices
from fma_ray.config import Config
from fma_ray.controller.apply import preflight
from fma_ray.controller.controller import Controller
from fma_ray.errors import FmaError
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow

BROKEN = {"args": "--crash-in start"}
STALLED = {"args": "--hang-in fetch"}
NEW = {"env": {"INSTANT_SETTING": "new"}}
PINNED = {"replicas": {"min": 1}}


async def pid(server, model="a"):
    return (await server.ask(model)).json()["pid"]


async def setting(server, model="a"):
    """Return the value of INSTANT_SETTING in the engine that answers for `model`."""
    return (await server.ask(model, echo=True)).json()["seen_at_import"]


async def is_downloading(server):
    return await server.states() == {"a": "downloading"}


async def until_progress(server, text):
    async def shown():
        return any(text in line for line in (await server.controller.admin.status()).rollout)

    await eventually(shown)


@pytest.mark.parametrize(
    ("slots", "fields", "sleeps"), [(2, {}, 0), (1, {}, 1), (2, PINNED, 0), (1, PINNED, 1)]
)
async def test_a_revision_that_cannot_start_costs_no_request(tmp_path, slots, fields, sleeps):
    held = devices.cpu_slots(slots, "test")
    async with stack(tmp_path, {"a": instant(**fields)}, held=held) as server:
        before = await pid(server)
        applying = asyncio.create_task(server.apply({"a": instant(**fields, **BROKEN)}))
        while not applying.done():
            assert await pid(server) == before
        error = (await applying).json()["error"]
        assert error["code"] == "invalid_config"
        assert "injected fault in start" in error["message"]
        assert (await server.until("a", state="awake", pinned=bool(fields))).pid == before
        assert len(await server.reasons("a", "sleep")) == sleeps
        assert await server.states() == {"a": "awake"}
        assert (await server.controller.admin.status()).rollout == []
        assert "injected fault in start" in await server.log("a")


@pytest.mark.parametrize(("slots", "fields"), [(2, {}), (1, {}), (1, PINNED)])
async def test_the_engine_that_proved_a_revision_goes_on_to_serve_it(tmp_path, slots, fields):
    held = devices.cpu_slots(slots, "test")
    async with stack(tmp_path, {"a": instant(**fields)}, held=held) as server:
        await server.ask("a")
        applying = asyncio.create_task(server.apply({"a": instant(**fields, **NEW)}))
        while not applying.done():
            assert (await server.ask("a")).status_code == 200
        assert (await applying).is_success
        assert await setting(server) == "new"
        assert len(await server.reasons("a", "start")) == 2

        async def only_the_new_one():
            engines = (await server.controller.admin.status()).launchers[0].engines
            return [(engine.model, engine.pinned) for engine in engines] == [("a", bool(fields))]

        await eventually(only_the_new_one)
        assert "new revision" not in (await server.http.get("/metrics")).text


async def test_one_revision_that_fails_takes_back_those_that_started(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant(), "gone": instant()}) as server:
        pids = [await pid(server, name) for name in "ab"]
        response = await server.apply({"a": instant(**NEW), "b": instant(**BROKEN)})
        assert "Model 'b' failed to start" in response.text
        assert [await pid(server, name) for name in "ab"] == pids
        assert (await server.ask("gone")).is_success


@pytest.mark.parametrize("fields", [{}, PINNED])
async def test_a_model_that_takes_over_a_running_ones_name_has_to_start(tmp_path, fields):
    fields = {"aliases": ["chat"], **fields}
    async with stack(tmp_path, {"v1": instant(**fields)}) as server:
        before = await pid(server, "chat")
        assert (
            "Model 'v2' failed to start"
            in (await server.apply({"v2": instant(**fields, **BROKEN)})).text
        )
        assert await pid(server, "chat") == before
        assert (await server.apply({"v2": instant(**fields)})).is_success
        assert (await server.states())["v2"] == "awake"


async def test_a_model_that_clients_begin_to_use_during_the_apply_has_to_start(tmp_path):
    (tmp_path / "model.safetensors").write_text("v1")
    slow = {"model": str(tmp_path), "engine": "testkit.doubles.reader:ReaderEngine"}
    held = devices.cpu_slots(4, "test")
    async with stack(tmp_path, {"a": instant(), "b": slow}, held=held) as server:
        await server.ask("b")
        slow["args"] = ["--hold", str(tmp_path / "go")]
        applying = asyncio.create_task(server.apply({"a": instant(**BROKEN), "b": slow}))
        await until_progress(server, "its engine is starting")
        before = await pid(server)
        (tmp_path / "go").touch()
        assert "Model 'a' failed to start" in (await applying).text
        assert await pid(server) == before


async def test_an_apply_that_waits_for_the_old_revision_can_be_superseded(tmp_path):
    async with stack(tmp_path, {"a": instant(**STALLED)}) as server:
        waiting = asyncio.create_task(server.ask("a"))
        await eventually(lambda: is_downloading(server))
        failed = asyncio.create_task(server.apply({"a": instant(**BROKEN)}))
        await until_progress(server, "Bringing the previous ones back")
        assert (await server.apply({"a": instant()})).is_success
        assert ((await failed).status_code, (await waiting).status_code) == (409, 200)


async def test_an_old_revision_that_may_not_sleep_is_started_again(tmp_path):
    budgets = {"budgets": {"sleepers_per_gpu": 0}}
    async with stack(tmp_path, {"a": instant()}, **budgets) as server:
        before = await pid(server)
        assert "go on serving" in (await server.apply({"a": instant(**BROKEN)}, **budgets)).text
        engine = (await server.engines())["a"]
        assert (engine.state, engine.pid == before) == ("awake", False)


async def test_a_model_that_a_superseded_apply_had_preempted_still_counts_as_running(tmp_path):
    budgets = {"budgets": {"sleepers_per_gpu": 0}}
    async with stack(tmp_path, {"a": instant()}, **budgets) as server:
        await server.ask("a")
        first = asyncio.create_task(server.apply({"a": instant(args="--hang-in start")}, **budgets))
        await until_progress(server, "its engine is starting")
        assert "injected fault" in (await server.apply({"a": instant(**BROKEN)}, **budgets)).text
        assert ((await first).status_code, (await server.ask("a")).status_code) == (409, 200)


async def test_with_no_launcher_an_apply_says_that_it_could_not_check():
    alone = Controller(Config.model_validate({"models": {"a": instant(**PINNED)}}))
    alone.launchers.expect(set())
    [change] = await alone.admin.apply(Config.model_validate({"models": {"a": instant(**NEW)}}))
    assert change.details[-1] == "not checked, because there is no launcher yet"
    await alone.close()


async def test_a_pinned_model_that_goes_makes_room_for_one_that_grows(tmp_path):
    halves = {"a": instant(gpu=0.5), "b": instant(gpu=0.5, **PINNED)}
    async with stack(tmp_path, halves) as server:
        await server.ready()
        await server.ask("a")
        assert (await server.apply({"a": instant(**NEW)})).is_success
        assert await setting(server) == "new"


async def test_a_stalled_download_holds_up_no_dry_run_and_no_later_apply(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        before = await pid(server)
        stalled = asyncio.create_task(server.apply({"a": instant(**STALLED)}))
        await until_progress(
            server, "a: waiting for its new revision, because its weights are being down"
        )
        assert (await server.apply({"a": instant(**NEW)}, dry_run=True)).is_success
        for refused in (instant(prority=1), instant(model="/no/such/directory")):
            assert (await server.apply({"a": refused})).status_code == 400
        assert (await pid(server), stalled.done()) == (before, False)
        assert (await server.apply({"a": instant(**NEW)})).is_success
        assert (await stalled).json()["error"]["code"] == "superseded"
        assert await setting(server) == "new"
        assert (await server.controller.admin.status()).launchers[0].downloads == []


@pytest.mark.parametrize("hang_in", ["fetch", "start"])
async def test_stop_ends_a_rollout_whose_client_has_left(tmp_path, hang_in):
    async with stack(tmp_path, {"a": instant()}) as server:
        await server.ask("a")
        left = asyncio.create_task(server.apply({"a": instant(args=f"--hang-in {hang_in}")}))
        await until_progress(
            server, "being downloaded" if hang_in == "fetch" else "its engine is starting"
        )
        left.cancel()
        assert await server.controller.admin.stop("a") == "stopped"

        async def nothing_goes_on():
            [launcher] = (await server.controller.admin.status()).launchers
            return not (launcher.downloads or launcher.engines)

        await eventually(nothing_goes_on)
        assert (await server.ask("a", echo=True)).json()["spec"]["args"] == []


async def test_a_dry_run_says_that_a_silent_launcher_kept_it_from_checking(tmp_path, monkeypatch):
    async def never(*_):
        await asyncio.Event().wait()

    async with stack(tmp_path, {"a": instant()}) as server:
        monkeypatch.setattr(server.launcher, "inspect", never)
        monkeypatch.setattr(preflight, "INSPECT_TIMEOUT_S", 0)
        response = await server.apply({"b": instant(model="/no/such/directory")}, dry_run=True)
        assert "could not be checked, because no answer came from the launcher" in response.text


async def test_a_models_directory_and_flags_are_checked_though_it_is_not_running(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        typo = {"model": str(tmp_path), "engine": "torch", "args": "--max-model-lenn 512"}
        assert "has no config.json" in (await server.apply({"a": typo})).text
        (tmp_path / "config.json").write_text("{}")
        weights = tmp_path / "model-1.safetensors"
        assert "has no .safetensors" in (await server.apply({"a": typo})).text
        weights.write_text("version https://git-lfs.github.com/spec/v1")
        assert "git lfs pull" in (await server.apply({"a": typo})).text
        weights.write_text("weights")
        index = {"weight_map": {"x": weights.name, "y": "model-2.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        assert "lacks model-2.safetensors" in (await server.apply({"a": typo})).text
        (tmp_path / "model-2.safetensors").write_text("weights")
        assert "has no flag --max-model-lenn" in (await server.apply({"a": typo})).text


async def test_a_config_that_cannot_be_saved_is_not_served(tmp_path):
    class FullDisk:
        async def save(self, record):
            raise FmaError("unavailable", "The state cannot be saved.")

    async with stack(tmp_path, {"a": instant()}, store=FullDisk()) as server:
        before = await pid(server)
        assert "cannot be saved" in (await server.apply({"a": instant(**NEW)})).text
        assert await pid(server) == before
