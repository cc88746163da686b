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


async def pid(s, model="a"):
    return (await s.ask(model)).json()["pid"]


async def setting(s, model="a"):
    return (await s.ask(model, echo=True)).json()["seen_at_import"]


async def is_downloading(s):
    return await s.states() == {"a": "downloading"}


async def progress(s, text):
    async def shown():
        return any(text in line for line in (await s.controller.admin.status()).rollout)

    await eventually(shown)


@pytest.mark.parametrize(
    ("slots", "fields", "sleeps"), [(2, {}, 0), (1, {}, 1), (2, PINNED, 0), (1, PINNED, 1)]
)
async def test_a_revision_that_cannot_start_costs_no_request(tmp_path, slots, fields, sleeps):
    held = devices.cpu_slots(slots, "test")
    async with stack(tmp_path, {"a": instant(**fields)}, held=held) as s:
        before = await pid(s)
        applying = asyncio.create_task(s.apply({"a": instant(**fields, **BROKEN)}))
        while not applying.done():
            assert await pid(s) == before
        error = (await applying).json()["error"]
        assert error["code"] == "invalid_config"
        assert "injected fault in start" in error["message"]
        assert (await s.until("a", state="awake", pinned=bool(fields))).pid == before
        assert len(await s.reasons("a", "sleep")) == sleeps
        assert await s.states() == {"a": "awake"}
        assert (await s.controller.admin.status()).rollout == []
        assert "injected fault in start" in await s.log("a")


@pytest.mark.parametrize(("slots", "fields"), [(2, {}), (1, {}), (1, PINNED)])
async def test_the_engine_that_proved_a_revision_goes_on_to_serve_it(tmp_path, slots, fields):
    held = devices.cpu_slots(slots, "test")
    async with stack(tmp_path, {"a": instant(**fields)}, held=held) as s:
        await s.ask("a")
        applying = asyncio.create_task(s.apply({"a": instant(**fields, **NEW)}))
        while not applying.done():
            assert (await s.ask("a")).status_code == 200
        assert (await applying).is_success
        assert await setting(s) == "new"
        assert len(await s.reasons("a", "start")) == 2

        async def only_the_new_one():
            engines = (await s.controller.admin.status()).launchers[0].engines
            return [(engine.model, engine.pinned) for engine in engines] == [("a", bool(fields))]

        await eventually(only_the_new_one)
        assert "new revision" not in (await s.http.get("/metrics")).text


async def test_one_revision_that_fails_takes_back_those_that_started(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant(), "gone": instant()}) as s:
        pids = [await pid(s, name) for name in "ab"]
        reply = await s.apply({"a": instant(**NEW), "b": instant(**BROKEN)})
        assert "b failed to start" in reply.text
        assert [await pid(s, name) for name in "ab"] == pids
        assert (await s.ask("gone")).is_success


@pytest.mark.parametrize("fields", [{}, PINNED])
async def test_a_model_that_takes_over_a_running_ones_name_has_to_start(tmp_path, fields):
    fields = {"aliases": ["chat"], **fields}
    async with stack(tmp_path, {"v1": instant(**fields)}) as s:
        before = await pid(s, "chat")
        assert "v2 failed to start" in (await s.apply({"v2": instant(**fields, **BROKEN)})).text
        assert await pid(s, "chat") == before
        assert (await s.apply({"v2": instant(**fields)})).is_success
        assert (await s.states())["v2"] == "awake"


async def test_so_has_one_that_clients_begin_to_use_during_the_apply(tmp_path):
    (tmp_path / "model.safetensors").write_text("v1")
    slow = {"model": str(tmp_path), "engine": "testkit.doubles.reader:ReaderEngine"}
    held = devices.cpu_slots(4, "test")
    async with stack(tmp_path, {"a": instant(), "b": slow}, held=held) as s:
        await s.ask("b")
        slow["args"] = ["--hold", str(tmp_path / "go")]
        applying = asyncio.create_task(s.apply({"a": instant(**BROKEN), "b": slow}))
        await progress(s, "its engine is starting")
        before = await pid(s)
        (tmp_path / "go").touch()
        assert "a failed to start" in (await applying).text
        assert await pid(s) == before


async def test_an_apply_that_waits_for_the_old_revision_can_be_superseded(tmp_path):
    async with stack(tmp_path, {"a": instant(**STALLED)}) as s:
        waiting = asyncio.create_task(s.ask("a"))
        await eventually(lambda: is_downloading(s))
        failed = asyncio.create_task(s.apply({"a": instant(**BROKEN)}))
        await progress(s, "Bringing the previous ones back")
        assert (await s.apply({"a": instant()})).is_success
        assert ((await failed).status_code, (await waiting).status_code) == (409, 200)


async def test_an_old_revision_that_may_not_sleep_is_started_again(tmp_path):
    budgets = {"budgets": {"sleepers_per_gpu": 0}}
    async with stack(tmp_path, {"a": instant()}, **budgets) as s:
        before = await pid(s)
        assert "go on serving" in (await s.apply({"a": instant(**BROKEN)}, **budgets)).text
        engine = (await s.engines())["a"]
        assert (engine.state, engine.pid == before) == ("awake", False)


async def test_a_model_that_a_superseded_apply_had_displaced_still_counts_as_running(tmp_path):
    budgets = {"budgets": {"sleepers_per_gpu": 0}}
    async with stack(tmp_path, {"a": instant()}, **budgets) as s:
        await s.ask("a")
        first = asyncio.create_task(s.apply({"a": instant(args="--hang-in start")}, **budgets))
        await progress(s, "its engine is starting")
        assert "injected fault" in (await s.apply({"a": instant(**BROKEN)}, **budgets)).text
        assert ((await first).status_code, (await s.ask("a")).status_code) == (409, 200)


async def test_with_no_launcher_an_apply_says_that_it_could_not_check():
    alone = Controller(Config.model_validate({"models": {"a": instant(**PINNED)}}))
    alone.launchers.expect(set())
    [change] = await alone.admin.apply(Config.model_validate({"models": {"a": instant(**NEW)}}))
    assert change.details[-1] == "not checked, because there is no launcher yet"
    await alone.close()


async def test_a_pinned_model_that_goes_makes_room_for_one_that_grows(tmp_path):
    halves = {"a": instant(gpu=0.5), "b": instant(gpu=0.5, **PINNED)}
    async with stack(tmp_path, halves) as s:
        await s.ready()
        await s.ask("a")
        assert (await s.apply({"a": instant(**NEW)})).is_success
        assert await setting(s) == "new"


async def test_a_stalled_download_holds_up_no_dry_run_and_no_later_apply(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as s:
        before = await pid(s)
        stalled = asyncio.create_task(s.apply({"a": instant(**STALLED)}))
        await progress(s, "a: waiting for its new revision, because its weights are being down")
        assert (await s.apply({"a": instant(**NEW)}, dry_run=True)).is_success
        for refused in (instant(prority=1), instant(model="/no/such/folder")):
            assert (await s.apply({"a": refused})).status_code == 400
        assert (await pid(s), stalled.done()) == (before, False)
        assert (await s.apply({"a": instant(**NEW)})).is_success
        assert (await stalled).json()["error"]["code"] == "superseded"
        assert await setting(s) == "new"
        assert (await s.controller.admin.status()).launchers[0].downloads == []


@pytest.mark.parametrize("hang_in", ["fetch", "start"])
async def test_stop_ends_a_rollout_whose_client_has_left(tmp_path, hang_in):
    async with stack(tmp_path, {"a": instant()}) as s:
        await s.ask("a")
        left = asyncio.create_task(s.apply({"a": instant(args=f"--hang-in {hang_in}")}))
        await progress(s, "being downloaded" if hang_in == "fetch" else "its engine is starting")
        left.cancel()
        assert await s.controller.admin.stop("a") == "stopped"

        async def nothing_goes_on():
            [launcher] = (await s.controller.admin.status()).launchers
            return not (launcher.downloads or launcher.engines)

        await eventually(nothing_goes_on)
        assert (await s.ask("a", echo=True)).json()["spec"]["args"] == []


async def test_a_dry_run_says_that_a_silent_launcher_kept_it_from_checking(tmp_path, monkeypatch):
    async def never(*_):
        await asyncio.Event().wait()

    async with stack(tmp_path, {"a": instant()}) as s:
        monkeypatch.setattr(s.launcher, "inspect", never)
        monkeypatch.setattr(preflight, "INSPECT_TIMEOUT_S", 0)
        reply = await s.apply({"b": instant(model="/no/such/folder")}, dry_run=True)
        assert "could not be checked, because no answer came from the launcher" in reply.text


async def test_its_folder_and_its_flags_are_checked_though_a_model_is_not_running(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as s:
        typo = {"model": str(tmp_path), "engine": "torch", "args": "--max-model-lenn 512"}
        assert "has no config.json" in (await s.apply({"a": typo})).text
        (tmp_path / "config.json").write_text("{}")
        weights = tmp_path / "model-1.safetensors"
        assert "has no .safetensors" in (await s.apply({"a": typo})).text
        weights.write_text("version https://git-lfs.github.com/spec/v1")
        assert "git lfs pull" in (await s.apply({"a": typo})).text
        weights.write_text("weights")
        index = {"weight_map": {"x": weights.name, "y": "model-2.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        assert "lacks model-2.safetensors" in (await s.apply({"a": typo})).text
        (tmp_path / "model-2.safetensors").write_text("weights")
        assert "has no flag --max-model-lenn" in (await s.apply({"a": typo})).text


async def test_a_config_that_cannot_be_saved_is_not_served(tmp_path):
    class FullDisk:
        async def save(self, record):
            raise FmaError("unavailable", "The state cannot be saved.")

    async with stack(tmp_path, {"a": instant()}, store=FullDisk()) as s:
        before = await pid(s)
        assert "cannot be saved" in (await s.apply({"a": instant(**NEW)})).text
        assert await pid(s) == before
