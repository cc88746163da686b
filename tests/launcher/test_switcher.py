"""A sleep or a stop pauses, cuts off or leaves running the requests that its drain finds."""

import asyncio

import httpx
import pytest

from fma_ray.engines import driver_registry
from fma_ray.engines.driver import EngineDriver, EngineInfo, StoreResult
from fma_ray.errors import FmaError
from fma_ray.launcher import output_monitor
from fma_ray.protocol.engine import AfterDrain, Drain, DrainIncomplete, EngineSlept
from fma_ray.protocol.engine_http import REFUSED_HEADER, STORE_FAILED
from fma_ray.protocol.memory import Tier
from testkit.processes import INSTANT
from testkit.stack import eventually, instant
from testkit.streams import open_stream

pytestmark = pytest.mark.slow

PAUSE = Drain(then=AfterDrain.PAUSE)
GIVE_UP = Drain(then=AfterDrain.GIVE_UP)
PAUSABLE = {"a": instant(args="--pausable")}


@pytest.fixture
def go(tmp_path):
    """A path on which a request can `hold`."""
    return tmp_path / "go"


async def test_a_sleep_pauses_requests_and_a_wake_resumes_them(lone_launcher, go):
    launcher = lone_launcher(PAUSABLE)
    http = await launcher.start("a")
    async with open_stream(http, "a", hold=str(go)) as stays:
        async with open_stream(http, "a", hold="/never"):
            running = await launcher.until_stats("a", in_flight=2, pausable=2)
            # A controller that is restarted during the sleep learns only how that has ended.
            slept, inventory = await asyncio.gather(
                launcher.api.sleep("a", PAUSE, Tier.HOST), launcher.api.inventory()
            )
            assert [(found.state, found.paused) for _, found in inventory.engines] == [
                ("asleep", 2)
            ]
            assert isinstance(slept, EngineSlept)
            assert slept.stats.in_flight == 2
        one_left = await launcher.until_stats("a", in_flight=1)
        assert running.version < slept.stats.version < one_left.version
        [(_, found)] = (await launcher.api.inventory()).engines
        assert (found.state, found.paused) == ("asleep", 1)

        go.touch()
        assert await launcher.api.wake("a") is None
        assert await stays.end() == "whole"
    assert (await launcher.until_stats("a", in_flight=0)).resume_s > 0


async def test_a_drain_that_may_not_end_a_request_gives_up_and_leaves_it_running(lone_launcher, go):
    launcher = lone_launcher(PAUSABLE)
    http = await launcher.start("a")
    async with open_stream(http, "a", hold=str(go)) as stream:
        outcomes = [
            await launcher.api.sleep("a", GIVE_UP, Tier.HOST),
            await launcher.api.stop("a", GIVE_UP),
            await launcher.api.stop("a", PAUSE),
        ]
        await launcher.api.reopen("a")
        async with open_stream(http, "a", hold="/never", unpausable=True):
            outcomes.append(await launcher.api.sleep("a", PAUSE, Tier.HOST))
        assert all(isinstance(outcome, DrainIncomplete) for outcome in outcomes)
        assert [outcome.stats.in_flight for outcome in outcomes] == [1, 1, 1, 2]
        assert launcher.states() == {"a": "draining"}
        go.touch()
        assert await stream.end() == "whole"

    # The stops that were given up have not made the engine's exit an expected one.
    await launcher.api.reopen("a")
    with pytest.raises(httpx.TransportError):
        await http.post("/v1/completions", json={"die": True})
    assert [each.engine for each in await asyncio.wait_for(launcher.api.exits(0), 30)] == ["a"]


@pytest.mark.parametrize("operation", ["sleep", "stop"])
async def test_a_drain_holds_no_device_but_an_inventory_waits_for_it(lone_launcher, go, operation):
    launcher = lone_launcher({"a": instant(gpu=0.5), "b": instant(gpu=0.5)})
    http = await launcher.start("a")
    await launcher.start("b")
    patient = Drain(timeout_s=600)
    arguments = (patient, Tier.HOST) if operation == "sleep" else (patient,)
    async with open_stream(http, "a", hold=str(go)) as stream:
        draining = asyncio.create_task(getattr(launcher.api, operation)("a", *arguments))

        async def is_closed():
            return REFUSED_HEADER in (await http.post("/v1/completions", json={})).headers

        await eventually(is_closed)
        inventory = asyncio.create_task(launcher.api.inventory())
        await asyncio.wait_for(launcher.api.sleep("b", GIVE_UP, Tier.HOST), 30)
        go.touch()
        assert await stream.end() == "whole"
    await draining
    assert {found.state for _, found in (await inventory).engines} == {"asleep"}


async def test_a_stop_gives_the_paused_requests_of_a_sleeper_an_error(lone_launcher):
    launcher = lone_launcher(PAUSABLE)
    async with open_stream(await launcher.start("a"), "a", hold="/never") as stream:
        await launcher.api.sleep("a", PAUSE, Tier.HOST)
        assert await launcher.api.stop("a", GIVE_UP) is None
        assert await stream.end() == "drain_timeout"
    assert launcher.states() == {}


class FullDiskDriver(EngineDriver):
    async def describe(self, client, spec, weight_bytes):
        return EngineInfo(image_bytes=1)

    async def store(self, client, tier, directory):
        return StoreResult(error="the disk is full")


async def test_requests_go_on_if_the_image_cannot_be_stored(lone_launcher, go, monkeypatch):
    monkeypatch.setitem(driver_registry.BUILT_IN, INSTANT, FullDiskDriver(INSTANT, INSTANT))
    launcher = lone_launcher(PAUSABLE)
    http = await launcher.start("a")
    async with open_stream(http, "a", hold=str(go)) as stream:
        with pytest.raises(FmaError) as raised:
            await launcher.api.sleep("a", PAUSE, Tier.DISK)
        assert raised.value.code == STORE_FAILED
        [(_, found)] = (await launcher.api.inventory()).engines
        assert (found.state, found.paused) == ("draining", 0)
        go.touch()
        assert await stream.end() == "whole"
    assert REFUSED_HEADER in (await http.post("/v1/completions", json={})).headers


@pytest.mark.parametrize("occasion", ["idle", "next wake"])
async def test_the_output_check_waits_until_no_resumed_request_runs(
    lone_launcher, go, monkeypatch, occasion
):
    monkeypatch.setattr(output_monitor, "INTERVAL_S", 0.01 if occasion == "idle" else 600)
    launcher = lone_launcher({"a": instant(args="--pausable --garble-after 1")})
    async with open_stream(await launcher.start("a"), "a", hold=str(go)) as stream:
        await launcher.api.sleep("a", PAUSE, Tier.HOST)
        await launcher.api.wake("a")
        await launcher.until_stats("a", pausable=1)
        go.touch()
        assert await stream.end() == "whole"
    if occasion == "idle":
        [ended] = await asyncio.wait_for(launcher.api.exits(0), 30)
        assert ended.error.message.startswith(
            "The engine of model 'a' failed a check: the sleep has changed its output."
        )
    else:
        await launcher.api.sleep("a", Drain(timeout_s=30), Tier.HOST)
        with pytest.raises(FmaError, match="the sleep has changed its output"):
            await launcher.api.wake("a")
