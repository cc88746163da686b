"""A real controller plans `gpu: auto` for launchers that only pretend to run engines."""

import asyncio
from itertools import permutations

import pytest

from fma_ray.config import Config, ConfigError
from fma_ray.controller.sizing import collector, sizer
from fma_ray.errors import FmaError
from fma_ray.protocol.profile import Measurement, ModelKind
from fma_ray.protocol.routing import ModelTraits
from fma_ray.protocol.shares import Share
from fma_ray.protocol.waits import WaitFailedError
from testkit.stack import eventually
from tests.controller.doubles import MemoryStore, config_of, until
from tests.controller.sizing.doubles import GIB, PROFILES, GpuLauncher

TRIO = ("chat", "embed", "rerank")
WHOLE = Share()


def config_with(names, **keys):
    """Return a config in which each of these models has `keys`."""
    models = {name: {"model": f"org/{name}", **keys} for name in names}
    return Config.model_validate({"models": models})


async def models_of(controller):
    return {model.name: model for model in (await controller.admin.status()).models}


async def status_of(controller, name, **expected):
    """Wait until the model's status has the `expected` fields, and return it."""

    async def matching():
        model = (await models_of(controller))[name]
        return model if expected.items() <= model.model_dump().items() else None

    return await eventually(matching)


async def wake_all(controller, names=TRIO):
    """Wake the models in turn, and return those that are awake at the end."""
    for name in names:
        await asyncio.wait_for(controller.admin.wake(name), 60)
    return {name for name, model in (await models_of(controller)).items() if model.state == "awake"}


@pytest.fixture
def launcher():
    return GpuLauncher()


@pytest.fixture
def start(start_controller, launcher):
    """Give a function that starts a controller for `launcher`."""
    return lambda *arguments, **options: start_controller(
        *arguments, launchers={"node": launcher}, **options
    )


async def test_a_chat_model_leaves_room_for_the_models_that_have_not_started_yet(start, launcher):
    controller = start(config_of(*TRIO))
    assert await wake_all(controller) == set(TRIO)
    assert len(launcher.starts) == 3
    assert not launcher.operations
    shown = {name: (m.kind, m.engine, m.share) for name, m in (await models_of(controller)).items()}
    assert shown["embed"] == ("embed", "vllm", "1.5 GiB")
    assert shown["chat"] == ("generate", "vllm", str(launcher.shares_of("chat")[0]))


async def test_the_status_and_the_gateways_have_a_lowered_context_before_any_start(start, launcher):
    controller = start(config_of("long"))
    expected = await status_of(controller, "long", share="a whole GPU", state="stopped")
    assert expected.lowered_from == 131072
    assert 8192 < expected.max_model_len < 131072
    traits = ModelTraits(kind=ModelKind.GENERATE, max_model_len=expected.max_model_len)
    table = await controller.routing.routes(None)
    assert table.traits == {"long": traits}
    assert await controller.routing.describe() == {"long": (traits, "stopped")}

    launcher.measurements["long"] = Measurement(max_model_len=20_000)
    await controller.admin.wake("long")
    await status_of(controller, "long", max_model_len=20_000, lowered_from=131072)
    table = await controller.routing.routes(table.version)
    assert table.traits["long"].max_model_len == 20_000
    await controller.admin.sleep("long")
    assert (await controller.routing.routes(table.version)).traits is None
    await controller.admin.stop("long")
    assert await controller.routing.describe() == {"long": (traits, "stopped")}


async def test_a_model_that_is_too_large_for_one_gpu_gets_two(start_controller):
    launcher = GpuLauncher(gpus=4)
    await start_controller(config_of("huge"), launchers={"node": launcher}).admin.wake("huge")
    assert launcher.starts == [("huge", Share(2))]


async def test_an_explicit_share_starts_as_it_is_and_waits_for_no_profile(start, launcher):
    launcher.may_profile.clear()
    assert await wake_all(start(config_with(["chat"], gpu="12GiB")), ["chat"]) == {"chat"}
    assert launcher.starts == [("chat", Share(size_bytes=12 * GIB))]


async def test_a_start_waits_for_the_profiles_of_its_neighbours(start, launcher):
    launcher.may_profile.clear()
    controller = start(config_of(*TRIO))
    waking = asyncio.create_task(controller.admin.wake("chat"))
    await status_of(controller, "chat", waiting=1)
    assert not launcher.starts
    launcher.may_profile.set()
    await waking
    assert await wake_all(controller) == set(TRIO)
    assert len(launcher.starts) == 3


async def test_a_profile_that_never_comes_holds_up_a_start_only_briefly(
    start, launcher, monkeypatch
):
    monkeypatch.setattr(sizer, "PATIENCE_S", 0.05)
    launcher.may_profile.clear()
    assert await wake_all(start(config_of(*TRIO)), ["chat"]) == {"chat"}


async def test_a_model_that_could_not_be_read_is_sized_by_its_fetch(start, launcher):
    del launcher.readable["org/embed"]
    controller = start(config_of(*TRIO))
    await status_of(controller, "embed", kind=None, share="a whole GPU")
    assert await wake_all(controller, ["embed", "rerank", "chat"]) == set(TRIO)
    assert launcher.shares_of("embed") == [Share(size_bytes=int(1.5 * GIB))]


async def test_a_model_that_could_not_be_read_is_asked_about_again(start, launcher, monkeypatch):
    monkeypatch.setattr(collector, "_FIRST_RETRY_S", 0.01)
    launcher.readable.clear()
    controller = start(config_of("embed"))
    await status_of(controller, "embed", kind=None, share="a whole GPU")
    launcher.readable.update(PROFILES)
    await status_of(controller, "embed", kind="embed")


@pytest.mark.parametrize("is_readable", [True, False], ids=["known", "known from its fetch"])
async def test_a_request_for_the_wrong_kind_touches_no_engine(start, launcher, is_readable):
    if not is_readable:
        del launcher.readable["org/embed"]
    controller = start(config_with(["chat", "embed"], gpu=1))
    await controller.admin.wake("chat")
    with pytest.raises(WaitFailedError) as raised:
        await controller.routing.acquire("gateway", "1", "embed", [ModelKind.GENERATE])
    assert raised.value.error.kind is ModelKind.EMBED
    await status_of(controller, "embed", state="stopped", waiting=0)
    assert (await models_of(controller))["chat"].state == "awake"
    assert (len(launcher.starts), launcher.operations) == (1, {})
    assert await controller.routing.acquire("gateway", "2", "embed", [ModelKind.EMBED])


async def test_a_share_that_proves_too_small_grows_while_the_request_waits(start, launcher):
    launcher.takes_gib["embed"] = 3
    controller = start(config_of(*TRIO))
    await controller.admin.wake("embed")
    sizes = [share.size_bytes / GIB for share in launcher.shares_of("embed")]
    assert sizes == [1.5, 2.25, 3.375]
    events = await controller.admin.events(0, "embed")
    assert [event.kind for event in events] == ["start", "stop", "start", "stop", "start"]
    assert "1.5 GiB" in events[1].reason
    assert await wake_all(controller) == set(TRIO)


async def test_a_model_that_no_share_can_hold_fails_after_a_few_starts(start_controller):
    launcher = GpuLauncher(gpus=2)
    launcher.takes_gib["other"] = 1000
    config = config_of("chat", "other", "embed", "rerank")
    controller = start_controller(config, launchers={"node": launcher})
    with pytest.raises(FmaError, match=r"ran out of GPU memory.*had 2 GPUs.*no larger share"):
        await controller.admin.wake("other")
    assert launcher.shares_of("other")[-2:] == [WHOLE, Share(2)]
    assert len(launcher.starts) <= 5


async def test_a_measurement_corrects_the_plan_for_the_models_that_start_later(start, launcher):
    launcher.measurements["embed"] = Measurement(fixed_bytes=2 * GIB)
    controller = start(config_of(*TRIO))
    before = await status_of(controller, "chat", kind="generate")
    await controller.admin.wake("embed")
    after = (await models_of(controller))["chat"]
    assert float(before.share.split()[0]) - float(after.share.split()[0]) == pytest.approx(
        1.6, abs=0.1
    )


async def test_a_restarted_controller_keeps_the_engines_and_the_corrections(start, launcher):
    launcher.takes_gib["embed"] = 2
    store = MemoryStore()
    config = config_of(*TRIO)
    first = start(config, store=store)
    await wake_all(first, ["embed", "chat", "rerank"])
    shares = {name: model.share for name, model in (await models_of(first)).items()}
    await until(lambda: store.record and store.record.corrections)
    await first.detach()

    launcher.may_profile.clear()
    launcher.starts.clear()
    second = start(config, store.record, store=store)
    await second.launchers.wait_for_all()
    assert await wake_all(second) == set(TRIO)
    launcher.may_profile.set()
    await status_of(second, "chat", kind="generate")
    assert {name: model.share for name, model in (await models_of(second)).items()} == shares
    assert (launcher.starts, launcher.operations) == ([], {})

    await second.admin.stop("embed")
    await second.admin.wake("embed")
    assert launcher.shares_of("embed") == [Share(size_bytes=int(2.25 * GIB))]


async def test_an_added_embedder_ends_up_awake_beside_a_chat_model_that_had_the_gpu(
    start, launcher
):
    controller = start(config_of("chat"))
    await controller.admin.wake("chat")
    await controller.admin.apply(config_of("chat", "embed"))
    assert (await models_of(controller))["embed"].kind == "embed"
    assert await wake_all(controller, ["embed", "chat"]) == {"chat", "embed"}
    first, second = launcher.shares_of("chat")
    assert (first, bool(second.size_bytes)) == (WHOLE, True)


@pytest.mark.parametrize("order", list(permutations(TRIO)))
async def test_models_that_took_turns_are_awake_together_after_one_call_each(
    start, launcher, order
):
    controller = start(config_with(TRIO, gpu=1))
    await wake_all(controller)
    await controller.admin.apply(config_of(*TRIO))
    await wake_all(controller, order)
    for name in TRIO:
        await status_of(controller, name, state="awake")
    assert len(launcher.starts) == 6


async def test_an_explicit_share_holds_until_the_apply_that_gives_it_up_is_committed(
    start, launcher
):
    controller = start(config_with(["chat", "embed"], gpu=1))
    await controller.admin.wake("embed")
    launcher.takes_gib["embed"] = 1000
    shares = set()
    plain_start = launcher.start

    async def observing_start(*arguments):
        shares.add((await models_of(controller))["chat"].share)
        return await plain_start(*arguments)

    launcher.start = observing_start
    new = {"chat": "org/chat", "embed": "org/rerank"}
    with pytest.raises(FmaError, match="ran out of GPU memory"):
        await controller.admin.apply(Config.model_validate({"models": new}))
    assert shares == {"a whole GPU"}


async def test_removing_a_model_restarts_none_of_the_others(start, launcher):
    controller = start(config_of(*TRIO))
    await wake_all(controller)
    await controller.admin.apply(config_of("chat", "embed"))
    await until(lambda: launcher.operations)
    assert await wake_all(controller, ["chat", "embed"]) == {"chat", "embed"}
    assert (len(launcher.starts), launcher.operations) == (3, {"stop": 1})


async def test_a_trial_starts_with_the_share_that_it_has_after_the_commit(start, launcher):
    controller = start(config_of("chat"))
    await controller.admin.wake("chat")
    new = {"chat": "org/other", "embed": "org/embed"}
    await controller.admin.apply(Config.model_validate({"models": new}))
    assert await wake_all(controller, ["embed", "chat"]) == {"chat", "embed"}
    assert len(launcher.shares_of("chat")) == 2


async def test_an_apply_is_checked_against_the_plan(start):
    controller = start(config_of("other"))
    await controller.admin.apply(config_with(TRIO, replicas={"min": 1}))
    for name in TRIO:
        await status_of(controller, name, state="awake")
    with pytest.raises(ConfigError, match="Nothing was changed"):
        await controller.admin.apply(config_with([*TRIO, "long"], replicas={"min": 1}))


async def test_the_status_says_that_a_running_model_could_now_have_much_more(start):
    models = {"other": "org/other", "twin": "org/other", "embed": "org/embed"}
    controller = start(Config.model_validate({"models": models}))
    await wake_all(controller, ["other", "embed"])
    assert not (await controller.admin.status()).notes
    await controller.admin.apply(config_of("other", "embed"))
    [note] = (await controller.admin.status()).notes
    assert "much larger share for other." in note
    await controller.admin.stop("other")
    await controller.admin.wake("other")
    assert not (await controller.admin.status()).notes


async def test_launchers_that_come_and_go_change_the_plan_and_restart_nothing(
    start, launcher, monkeypatch
):
    monkeypatch.setattr(sizer, "LOST_LAUNCHER_S", 0.05)
    controller = start(config_of("chat", "other"))
    await controller.admin.wake("chat")
    crowded = (await models_of(controller))["other"].share
    assert crowded != "a whole GPU"

    attached = asyncio.create_task(controller.attach("second", "second", GpuLauncher("second")))
    await status_of(controller, "other", share="a whole GPU")
    controller.launchers.attached["second"].lost.set()
    await attached
    await status_of(controller, "other", share=crowded)
    assert await wake_all(controller, ["other", "chat"]) == {"chat", "other"}
    assert (len(launcher.starts), launcher.operations) == (2, {})
