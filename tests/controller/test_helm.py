"""Under the chart, the controller takes its models from Helm. Launchers are doubles here."""

import asyncio

import pytest

from fma_ray.capacity.launcher_plan import ClusterNode
from fma_ray.config.loader import from_text
from fma_ray.controller.helm import UserConfig
from fma_ray.controller.launchers import cluster_manager
from fma_ray.errors import FmaError
from fma_ray.protocol.adapters import AdapterInspection, AdapterPin
from fma_ray.protocol.revision import WeightsId
from fma_ray.protocol.routing import Target
from testkit.doubles.hub import model_hub
from tests.controller.doubles import FakeCluster, FakeLauncher, config_of, until

FIRST = UserConfig(config="models: {a: org/a}")
SECOND = UserConfig(config="models: {b: org/b}")


@pytest.fixture(autouse=True)
async def empty_hub(tmp_path, monkeypatch):
    """An upgrade asks the hub whether its models are adapters."""
    async with model_hub(tmp_path) as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        yield


@pytest.fixture
def launcher():
    return FakeLauncher()


@pytest.fixture
async def controller(start_controller, launcher):
    config = from_text(FIRST.config)
    installed = start_controller(config, launchers={"one": launcher}, managed_by_helm=True)
    await installed.helm.helm_install(FIRST)
    return installed


async def refuse(controller, launcher, user_config):
    launcher.file_problem = "it has no config.json."
    with pytest.raises(FmaError, match="b: it has no config"):
        await controller.helm.helm_upgrade(user_config)
    launcher.file_problem = ""


async def test_helm_adds_adapters_and_presets_without_a_new_revision(controller, launcher):
    pin = AdapterPin(source="/lora", weights=WeightsId(contents="v1"), rank=8)

    async def inspect_adapters(checks, on_hub):
        return {"a": AdapterInspection(engine="torch", pins={"x": pin})}

    launcher.inspect_adapters = inspect_adapters
    revision = controller.registry.current.revisions["a"].id
    config = "models: {a: {model: org/a, adapters: {x: /lora}, presets: {p: {n: 1}}}}"
    await controller.helm.helm_upgrade(UserConfig(config=config))
    assert (await controller.routing.names()).keys() == {"a", "x", "p"}
    assert controller.registry.adapters == {"a": {"x": pin}}
    assert controller.registry.current.revisions["a"].id == revision


async def test_only_helm_may_change_the_models(controller):
    with pytest.raises(FmaError, match="Helm owns"):
        await controller.admin.apply(config_of("b"))
    await controller.helm.helm_upgrade(SECOND)
    assert await controller.routing.names() == {"b": Target(model="b")}


async def test_a_restarted_replica_does_not_apply_the_config_again(controller, launcher):
    await controller.admin.wake("a")
    await controller.helm.helm_upgrade(FIRST)
    assert launcher.inspections == 0


async def test_a_refused_config_is_tried_again_only_as_a_new_attempt(controller, launcher):
    await refuse(controller, launcher, SECOND)
    with pytest.raises(FmaError, match="b: it has no config"):
        await controller.helm.helm_upgrade(SECOND)
    assert launcher.inspections == 1
    await controller.helm.helm_upgrade(SECOND.model_copy(update={"attempt": 1}))
    assert await controller.routing.names() == {"b": Target(model="b")}


async def test_a_refusal_is_in_the_status_until_helm_rolls_back(controller, launcher):
    await refuse(controller, launcher, SECOND)
    assert (await controller.admin.status()).notes == [
        "Helm's last change was refused: b: it has no config.json. Nothing was changed."
    ]
    await controller.helm.helm_upgrade(FIRST)
    assert (await controller.admin.status()).notes == []


async def test_a_rollback_cancels_the_upgrade_which_is_no_refusal(controller, launcher):
    await controller.admin.wake("a")
    launcher.may_start.clear()
    changed = UserConfig(config="models: {a: org/other}")
    upgrade = asyncio.create_task(controller.helm.helm_upgrade(changed))
    await until(lambda: controller.registry.current.trials)
    await controller.helm.helm_upgrade(FIRST)
    with pytest.raises(FmaError, match="stopped during the apply"):
        await upgrade
    assert controller.helm.note is None
    assert controller.registry.current.models["a"].model == "org/a"


async def test_an_install_waits_for_its_workers(start_controller, monkeypatch):
    monkeypatch.setattr(cluster_manager, "RECONCILE_INTERVAL_S", 0.01)
    first, second = (ClusterNode(id=name, name=name, cpus=2, gpus=1) for name in ("one", "two"))
    cluster = FakeCluster(first)
    controller = start_controller(from_text(FIRST.config), cluster=cluster, managed_by_helm=True)
    await controller.admin.wake("a")
    wanted = UserConfig(config=FIRST.config, await_workers=2)
    install = asyncio.create_task(controller.helm.helm_install(wanted))
    await controller.admin.status()  # The install gets to run meanwhile.
    assert not install.done()
    cluster.nodes.append(second)
    await asyncio.wait_for(install, 60)
    assert len(controller.launchers.attached) == 2
