"""A launcher swaps an engine between the models of its group, and never mixes them up.

The one engine of each test has the id `a`, after the model that it starts with.
"""

import asyncio
import shutil
from types import SimpleNamespace

import psutil
import pytest

from fma_ray import devices
from fma_ray.engines import driver_registry
from fma_ray.errors import FmaError
from fma_ray.launcher import health
from fma_ray.protocol.engine import AfterDrain, Drain, DrainIncomplete, WakeDeferred
from fma_ray.protocol.engine_http import REFUSED_HEADER
from fma_ray.protocol.launcher import SwapRefused
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.swap import SwapOptions
from testkit.deadlines import HELD_S, hold_deadline
from testkit.doubles import sharing
from testkit.streams import open_stream

pytestmark = pytest.mark.slow


class SharedEngine:
    """A lone launcher's one engine, with a client for its newest route."""

    def __init__(self, launcher, http):
        self.launcher = launcher
        self.api = launcher.api
        self.http = http

    async def swap(self, model, **options):
        """Drain the engine if it is awake, and swap as the controller would."""
        await self.api.sleep("a", Drain(), Tier.HOST, swap_follows=True)
        outcome = await self.api.swap("a", self.launcher.revision(model), SwapOptions(**options))
        if hasattr(outcome, "route"):
            self.http = self.launcher.client(outcome.route)
        return outcome

    async def ask(self, **fields):
        return (await self.http.post("/v1/completions", json=fields)).json()

    async def kept(self):
        [(_, found)] = (await self.api.inventory()).engines
        return {kept.revision[0]: kept.image.tier for kept in found.kept}

    async def drop(self, model):
        await self.api.drop_image("a", self.launcher.revision(model).key)

    async def log(self, model):
        return "".join(chunk.text for chunk in await self.api.logs(model, {}))


@pytest.fixture
def shared_engine(lone_launcher, tmp_path, monkeypatch):
    """Return a function that takes each model's weights, and starts a sleeper of model `a`."""
    monkeypatch.setitem(driver_registry.BUILT_IN, sharing.PATH, sharing.DRIVER)

    async def start(weights, fields_of_b=None, device=None, **fields):
        models = {
            name: sharing.write_model(tmp_path / name, text) | fields
            for name, text in weights.items()
        }
        if fields_of_b:
            models["b"] |= fields_of_b
        launcher = lone_launcher(models, device)
        await asyncio.gather(*map(launcher.fetch, models))
        engine = SharedEngine(launcher, await launcher.start("a"))
        await launcher.api.sleep("a", Drain(), Tier.HOST)
        return engine

    return start


async def test_an_engine_swaps_from_files_once_and_then_from_its_images(shared_engine, tmp_path):
    engine = await shared_engine({"a": "A", "b": "B", "c": "C"})
    clients = [engine.http]
    for turn, model in enumerate("bcabca"):
        if turn == 2:
            for name in "abc":
                shutil.rmtree(tmp_path / name)
        await engine.swap(model)
        answer = await engine.ask()
        assert (answer["model"], answer["weights"]) == (model, model.upper())
        assert answer["wakes"] == 1  # Only the first swap found it asleep.
        assert engine.launcher.states() == {model: "awake"}
        # Even an earlier route of the same model is refused.
        for stale in clients:
            assert REFUSED_HEADER in (await stale.post("/v1/completions", json={})).headers
        clients.append(engine.http)

    inventory = await engine.api.inventory()
    [(route, found)] = inventory.engines
    assert (found.model, found.memory.image.id) == ("a", "host:A")
    assert found.group
    assert await engine.kept() == {"b": Tier.HOST, "c": Tier.HOST}
    assert {name for name, _ in inventory.weights} == {"a", "b", "c"}
    assert (await engine.launcher.client(route).post("/v1/completions", json={})).is_success


async def test_an_image_is_freed_only_when_no_model_of_the_engine_has_it(shared_engine):
    engine = await shared_engine({"a": "A", "twin": "A", "b": "B", "c": "C"})
    await engine.swap("twin")
    await engine.drop("twin")  # It is the present model, so nothing happens.
    await engine.swap("b", keep_previous=False, tier=Tier.DISK)
    assert (await engine.ask())["images"] == ["disk:B", "host:A"]
    assert await engine.kept() == {"a": Tier.HOST}

    await engine.swap("twin")
    await engine.drop("a")
    assert (await engine.ask())["images"] == ["disk:B", "host:A"]
    await engine.swap("c", keep_previous=False)
    await engine.drop("b")
    assert (await engine.ask())["images"] == ["host:C"]
    assert await engine.kept() == {}


async def test_a_move_takes_along_the_kept_model_that_has_the_same_image(shared_engine):
    engine = await shared_engine({"a": "A", "twin": "A"})
    await engine.swap("twin")
    await engine.api.sleep("a", Drain(), Tier.HOST)
    await engine.api.move_image("a", Tier.DISK)
    assert await engine.kept() == {"a": Tier.DISK}
    assert (await engine.swap("a")).memory.image.tier is Tier.DISK
    assert (await engine.ask())["images"] == ["disk:A"]


async def test_a_sleeper_can_be_handed_to_a_kept_model_without_waking(shared_engine):
    engine = await shared_engine({"a": "A", "b": "B"})
    await engine.swap("b")
    route_of_b = engine.http
    await engine.api.sleep("a", Drain(), Tier.HOST)
    await engine.swap("a", wake=False, keep_previous=False)
    assert engine.launcher.states() == {"a": "asleep"}
    await engine.api.wake("a")
    answer = await engine.ask()
    assert (answer["weights"], answer["images"]) == ("A", ["host:A"])
    assert REFUSED_HEADER in (await route_of_b.post("/v1/completions", json={})).headers


async def test_a_drain_for_a_swap_pauses_nothing_and_can_be_called_off(shared_engine, tmp_path):
    engine = await shared_engine({"a": "A"}, args="--pausable")
    await engine.api.wake("a")
    async with open_stream(engine.http, "a", hold=str(tmp_path / "go")) as stream:
        drain = Drain(then=AfterDrain.PAUSE)
        assert isinstance(await engine.api.sleep("a", drain, Tier.HOST, True), DrainIncomplete)
        (tmp_path / "go").touch()
        assert await stream.end() == "whole"
    await engine.api.sleep("a", Drain(), Tier.HOST, swap_follows=True)
    assert engine.launcher.states() == {"a": "draining"}
    await engine.api.reopen("a")
    assert (await engine.ask())["wakes"] == 1


async def test_only_a_sleepers_swap_needs_free_gpu_memory(shared_engine, nvml, monkeypatch):
    path = "testkit.doubles.sharing:SharingLedgerEngine"
    monkeypatch.setitem(driver_registry.BUILT_IN, path, sharing.SharingDriver(path, path))
    [gpu] = devices.find_gpus(["0"])
    engine = await shared_engine({"a": "A", "b": "B"}, device=gpu, engine=path)
    nvml.set_held_by_neighbour(gib=10)
    assert isinstance(await engine.swap("b", keep_previous=False), WakeDeferred)
    assert engine.launcher.states() == {"a": "asleep"}
    nvml.set_held_by_neighbour(gib=0)
    await engine.swap("b")
    nvml.set_held_by_neighbour(gib=2)
    await engine.swap("a")
    assert (await engine.ask())["weights"] == "A"


async def test_bad_files_refuse_a_swap_and_leave_the_engine_as_it_was(shared_engine, tmp_path):
    engine = await shared_engine({"a": "A", "changed": "B", "removed": "C", "other": "D"})
    sharing.write_model(tmp_path / "changed", "something else")
    shutil.rmtree(tmp_path / "removed")
    sharing.write_model(tmp_path / "other", "D", group="another group")
    await engine.launcher.fetch("other")
    causes = {"changed": "have changed", "removed": "cannot be read|gone", "other": "not in that"}
    for model, cause in causes.items():
        refused = await engine.swap(model, keep_previous=False)
        assert isinstance(refused, SwapRefused)
        with pytest.raises(FmaError, match=f"Model '{model}' .*({cause})"):
            raise refused.error
    assert engine.launcher.states() == {"a": "asleep"}
    await engine.api.wake("a")
    assert (await engine.ask())["weights"] == "A"


async def test_a_full_disk_refuses_only_a_first_load_to_the_disk(shared_engine, monkeypatch):
    engine = await shared_engine({"a": "A", "b": "B"})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    refused = await engine.swap("b", tier=Tier.DISK)
    assert refused.is_disk_full
    assert "has 1 MiB free" in refused.error.detail
    assert engine.launcher.states() == {"a": "asleep"}
    await engine.swap("b")
    assert (await engine.ask())["weights"] == "B"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("changed", "Model 'b' cannot start: its files have changed"),
        ("killed", "Model 'b' failed to load into a shared engine: its engine was ended by signal"),
    ],
)
async def test_a_fault_during_a_first_load_ends_the_engine(shared_engine, tmp_path, fault, message):
    hold = tmp_path / "hold"
    hold.touch()
    engine = await shared_engine({"a": "A", "b": "B"}, args=f"--hold-swap {hold}")
    swap = asyncio.create_task(engine.swap("b"))
    await engine.launcher.until_logged("b", "It has read the weights 'B'.")
    assert engine.launcher.states() == {"b": "waking"}
    process = psutil.Process((await engine.api.details()).engines["a"].pid)
    if fault == "killed":
        process.kill()
    else:
        sharing.write_model(tmp_path / "b", "something else")
        hold.unlink()
    with pytest.raises(FmaError, match=message):
        await swap
    assert not process.is_running()
    assert engine.launcher.states() == {}


async def test_a_new_controller_learns_only_how_a_swap_has_ended(shared_engine):
    engine = await shared_engine({"a": "A", "b": "B"})
    swap = engine.api.swap("a", engine.launcher.revision("b"), SwapOptions())
    swapped, inventory = await asyncio.gather(swap, engine.api.inventory())
    [(route, found)] = inventory.engines
    assert (route, found.model, found.state) == (swapped.route, "b", "awake")


async def test_a_first_load_may_block_its_engine_until_its_start_timeout(
    shared_engine, monkeypatch
):
    is_loading, outcomes, check = asyncio.Event(), asyncio.Queue(), health.HealthMonitor._check

    async def check_once_it_loads(monitor):
        await is_loading.wait()
        outcomes.put_nowait(outcome := await check(monitor))
        return outcome

    monkeypatch.setattr(health.HealthMonitor, "_check", check_once_it_loads)
    monkeypatch.setattr(health, "_CHECK_INTERVAL_S", 0.01)
    pass_deadline = hold_deadline(monkeypatch)
    timeouts = {"start_timeout": HELD_S, "hang_timeout": 0.1}
    engine = await shared_engine({"a": "A", "b": "B"}, timeouts, args="--hang-in swap")
    swap = asyncio.create_task(engine.swap("b"))
    await engine.launcher.until_logged("b", "into the engine of model 'a'")
    is_loading.set()
    for _ in range(3):  # The engine outlives two failed checks, or there would be no third.
        while not await asyncio.wait_for(outcomes.get(), 60):
            pass
    pass_deadline()
    with pytest.raises(FmaError, match="failed to load into a shared engine: it took over 777"):
        await swap


async def test_an_image_that_changes_a_models_output_ends_the_engine(shared_engine):
    engine = await shared_engine({"a": "A", "b": "fickle"})
    await engine.swap("b")
    await engine.swap("a")
    with pytest.raises(FmaError, match=r"Model 'b' failed .* the swap has changed its output"):
        await engine.swap("b")
    assert engine.launcher.states() == {}


async def test_each_models_log_has_its_own_output_and_no_secret(shared_engine):
    token = "a-token-that-is-secret"
    engine = await shared_engine({"a": "A", "b": "B"}, env={"HF_TOKEN": token})
    for model in "bab":
        secret = (await engine.swap(model)).route.secret
        await engine.ask(print=f"Said by {model}: {token} {secret}", times=1)
    await engine.api.stop("a", Drain())
    for model, other, count in (("a", "b", 1), ("b", "a", 2)):
        log = await engine.log(model)
        assert log.count(f"Said by {model}") == count
        assert f"Said by {other}" not in log
        assert token not in log
        assert secret[:20] not in log
