"""A start takes the share that it is given, measures its model, and says if it needs more."""

from dataclasses import replace

import pytest

from fma_ray import devices
from fma_ray.engines import driver_registry
from fma_ray.errors import FmaError
from fma_ray.protocol.engine import Drain
from fma_ray.protocol.launcher import EngineStarted
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.profile import ModelKind, ShareTooSmall
from fma_ray.protocol.shares import Share
from testkit.doubles import misjudged

pytestmark = pytest.mark.slow

GIB = 2**30
WHOLE = Share()  # Of the double's 24 GiB, that is 21.6.


def gib(size):
    return Share(size_bytes=int(size * GIB))


def about_gib(size):
    return pytest.approx(size * GIB, abs=0.02 * GIB)


@pytest.fixture
def model(monkeypatch, tmp_path):
    """Return a function that gives the config of a model whose engine has these flags."""
    monkeypatch.setitem(driver_registry.BUILT_IN, misjudged.PATH, misjudged.DRIVER)
    (weights := tmp_path / "weights").mkdir()
    return lambda args, **more: {
        "model": str(weights),
        "engine": misjudged.PATH,
        "args": args,
        **more,
    }


@pytest.fixture
def on_gpus(lone_launcher, nvml, model):
    """Return a function that makes a launcher for the model `m`."""

    def make(args, gpus="0", **more):
        return lone_launcher({"m": model(args, **more)}, *devices.find_gpus(list(gpus)))

    return make


async def spec_of(launcher, started):
    response = await launcher.client(started.route).post("/v1/completions", json={"echo": True})
    return response.json()["spec"]


async def log_of(launcher):
    return "".join(chunk.text for chunk in await launcher.api.logs("m", {}))


async def test_a_start_keeps_to_its_share_and_reports_what_it_has_measured(on_gpus):
    launcher = on_gpus("--estimate 4 --takes 5")
    started = await launcher.start_in("m", gib(8))
    assert (await spec_of(launcher, started))["memory_fraction"] == pytest.approx(7 / 24)
    measured = started.measurement
    assert measured.kind is ModelKind.GENERATE
    assert measured.fixed_bytes == about_gib(5)
    assert measured.max_model_len == pytest.approx(2 * misjudged.TOKENS_PER_GIB, abs=1)
    inventory = await launcher.api.inventory()
    assert inventory.measurements == {"m": measured}
    assert [engine.share for _, engine in inventory.engines] == [gib(8)]


@pytest.mark.parametrize(
    ("args", "cause", "fixed_gib"),
    [
        ("--takes 9", "leaves no room for a KV cache", 9),
        ("--takes 6 --max-model-len 16384", "too small for its --max-model-len", 6),
        ("--takes 6.9", "room for a context of only 819 tokens", 6.9),
        ("--takes 9 --no-cache", "it took 10.0 GiB of GPU memory, which exceeds its share", 9),
    ],
)
async def test_a_share_that_is_too_small_is_reported_and_a_larger_one_serves(
    on_gpus, args, cause, fixed_gib
):
    launcher = on_gpus(f"--estimate 4 {args}")
    outcome = await launcher.start_in("m", gib(8))
    assert isinstance(outcome, ShareTooSmall)
    assert cause in outcome.error.message
    assert outcome.fixed_bytes == about_gib(fixed_gib)
    assert launcher.states() == {}
    [gpu] = devices.find_gpus(["0"])
    assert devices.read_memory(gpu).bytes_by_pid == {}
    # By the estimate, this share would hold a far longer context than it does.
    assert isinstance(await launcher.start_in("m", gib(fixed_gib + 3.1)), EngineStarted)


async def test_a_driver_gets_the_room_that_the_corrected_profile_leaves(on_gpus, monkeypatch):
    monkeypatch.setattr(misjudged.DRIVER, "cache_args", lambda room, *_: [str(room.max_model_len)])
    launcher = on_gpus("--estimate 4 --takes 6")
    corrected = replace((await launcher.profiles())["m"], overhead_bytes=2 * GIB)
    started = await launcher.start_in("m", gib(8), corrected)
    assert (await spec_of(launcher, started))["args"][0] == str(misjudged.TOKENS_PER_GIB)


async def test_a_model_that_fails_on_a_whole_gpu_starts_on_two(on_gpus):
    launcher = on_gpus("--estimate 18 --takes 30", gpus="01")
    outcome = await launcher.start_in("m", WHOLE)
    assert (type(outcome), outcome.fixed_bytes) == (ShareTooSmall, 0)
    assert "it ran out of memory" in outcome.error.message
    started = await launcher.start_in("m", Share(devices=2))
    assert (await spec_of(launcher, started))["device_count"] == 2
    assert started.measurement.fixed_bytes == about_gib(15)


@pytest.mark.parametrize(
    ("args", "settings", "share", "neighbour_gib", "cause"),
    [
        ("--takes 9", {"gpu": "8GiB"}, gib(8), 0, "no room for a KV cache"),
        ("--takes 22", {}, WHOLE, 0, "no room for a KV cache"),
        ("--takes 6", {}, gib(8), 18, "no room for a KV cache"),
        ("--takes 4 --crash-in start", {}, gib(8), 0, "exited with code 3"),
    ],
    ids=["the config's share", "no further GPU", "another program's memory", "another cause"],
)
async def test_a_failure_that_no_larger_share_would_mend_is_an_error(
    on_gpus, nvml, args, settings, share, neighbour_gib, cause
):
    nvml.set_held_by_neighbour(gib=neighbour_gib)
    with pytest.raises(FmaError, match=cause):
        await on_gpus(f"--estimate 4 {args}", **settings).start_in("m", share)


@pytest.mark.parametrize(
    ("args", "share"), [("--takes 20.5", WHOLE), ("--takes 4 --own-length 512", gib(8))]
)
async def test_a_short_context_is_served_if_no_share_would_make_it_longer(on_gpus, args, share):
    started = await on_gpus(f"--estimate 4 {args}").start_in("m", share)
    assert 0 < started.measurement.max_model_len < 1000


async def test_on_a_cpu_a_cache_that_is_too_small_is_doubled_and_then_counted(lone_launcher, model):
    args = "--estimate 0.5 --takes 0.5 --max-model-len 1024 --cache-times 12"
    launcher = lone_launcher({"m": model(args)})
    for is_first in (True, False):  # The second start takes the size that the first has found.
        started = await launcher.start_in("m", WHOLE)
        # The planned cache was for eight sequences, which is 1 GiB.
        assert (await spec_of(launcher, started))["args"][1] == str(2 * GIB)
        assert started.measurement.fixed_bytes == about_gib(1.5)
        assert ("twice as large" in await log_of(launcher)) == is_first
        await launcher.api.stop("m", Drain())


async def test_on_a_cpu_a_cache_of_the_users_own_size_is_not_changed(lone_launcher, model):
    args = "--estimate 0.5 --takes 0.5 --max-model-len 1024 --kv-cache-memory-bytes 1000000"
    launcher = lone_launcher({"m": model(args)})
    with pytest.raises(FmaError, match="too small for its --max-model-len"):
        await launcher.start_in("m", WHOLE)
    assert "Trying again" not in await log_of(launcher)


async def test_an_engine_that_cannot_sleep_gets_no_warm_up_and_no_sleep(
    lone_launcher, model, monkeypatch
):
    monkeypatch.setattr(misjudged.DRIVER, "can_sleep", False)
    launcher = lone_launcher({"m": model("--estimate 1 --takes 1 --no-cache --crash-in sleep")})
    http = await launcher.start("m")
    assert (await http.post("/v1/embeddings", json={})).json()["served"] == 1
    with pytest.raises(FmaError, match="cannot sleep, and was stopped"):
        await launcher.api.sleep("m", Drain(), Tier.HOST)
    assert launcher.states() == {}
    assert "injected fault" not in await log_of(launcher)
