"""A launcher works without a controller or Ray: these tests make the controller's calls to it."""

import asyncio

import psutil
import pytest

from fma_ray import devices
from fma_ray.config import Config
from fma_ray.errors import FmaError
from fma_ray.launcher.launcher import Launcher
from fma_ray.protocol.engine import Drain, EngineState, StartKind
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.revision import Revision
from testkit.processes import environment
from testkit.stack import instant

pytestmark = pytest.mark.slow

[SLOT] = devices.cpu_slots(1, "test")
CONFIG = Config.model_validate(
    {"models": {"a": instant(), "broken": instant(args="--crash-in start")}}
)


@pytest.fixture
async def launcher(tmp_path):
    launcher = Launcher(
        CONFIG,
        [SLOT],
        address="127.0.0.1",
        env=environment(),
        log_directory=tmp_path,
        notes=["GPU 1 is lost."],
    )
    yield launcher
    await launcher.close()


async def start(launcher, model, engine_id):
    revision = Revision(name=model, config=CONFIG.models[model])
    await launcher.fetch(revision, None)
    started = await launcher.start(engine_id, revision, [SLOT.id], revision.config.share)
    return started.start


async def test_its_reports_follow_an_engine_from_its_start_to_its_stop(launcher):
    def summaries():
        return [(each.model, each.state, each.devices) for each in launcher.engine_summaries()]

    assert await start(launcher, "a", "a-1") is StartKind.WARM
    assert summaries() == [("a", EngineState.AWAKE, (SLOT,))]
    assert (await launcher.details()).notes == ["GPU 1 is lost."]
    [log] = await launcher.logs("a", {})
    assert "(first start only)" in log.text
    assert "zygote" not in log.text

    await launcher.sleep("a-1", Drain(), Tier.HOST)
    assert summaries() == [("a", EngineState.ASLEEP, (SLOT,))]
    await launcher.stop("a-1", Drain())
    assert summaries() == []


async def test_only_an_exit_that_nobody_asked_for_is_reported(launcher):
    exits = asyncio.create_task(launcher.exits(after=0))
    await start(launcher, "a", "stopped")
    await launcher.stop("stopped", Drain())
    await start(launcher, "a", "killed")
    psutil.Process((await launcher.details()).engines["killed"].pid).kill()
    [reported] = await exits
    assert (reported.number, reported.engine, reported.by_request) == (1, "killed", False)
    assert reported.error.message.startswith("The engine of model 'a' was ended by signal 9")
    assert (await launcher.inventory()).exits_so_far == 1


async def test_the_log_of_a_failed_start_is_only_in_the_detail_for_administrators(launcher):
    with pytest.raises(FmaError) as raised:
        await start(launcher, "broken", "broken-1")
    error = raised.value
    assert error.message.startswith("Model 'broken' failed to start: its engine exited with code 3")
    assert "injected fault" not in error.message
    assert "injected fault" in error.detail
    assert launcher.engine_summaries() == []
