"""The model list has fresh states, and still answers when the controller does not."""

import asyncio
import json

import pytest

from fma_ray.errors import UnreachableError
from fma_ray.gateway import model_list
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.profile import ModelKind
from fma_ray.protocol.routing import ModelTraits, Target
from fma_ray.tasks import Tasks

TRAITS = ModelTraits(kind=ModelKind.GENERATE, max_model_len=4096)
NAMES = {"base": Target(model="base"), "sql": Target(model="base", adapter="sql")}


class Controller:
    """Answers with its `state`, unless that is `down` or `hung`."""

    state = "asleep"
    calls = 0

    async def describe(self):
        self.calls += 1
        if self.state == "down":
            raise UnreachableError("The controller is down.")
        if self.state == "hung":
            await asyncio.Event().wait()
        return {"base": (TRAITS, self.state)}


@pytest.fixture
def controller():
    return Controller()


@pytest.fixture
async def models(controller):
    cache, tasks = RouteCache(controller, NAMES), Tasks()
    cache.traits = {"base": TRAITS}
    yield model_list.ModelList(controller, cache, tasks)
    await tasks.cancel()


async def listed(models):
    entries = json.loads(await models.listing())["data"]
    return [(m["id"], m["kind"], m["state"], m["max_model_len"]) for m in entries]


def both_in(state):
    return [(name, "generate", state, 4096) for name in NAMES]


async def test_the_list_follows_the_controller_through_an_outage(controller, models):
    for controller.state, shown in [("asleep", "asleep"), ("down", None), ("awake", "awake")]:
        assert await listed(models) == both_in(shown)
        assert (await models.describe("sql"))["state"] == shown


async def test_a_hung_controller_is_asked_once_for_all_requests(controller, models, monkeypatch):
    monkeypatch.setattr(model_list, "PATIENCE_S", 0.01)
    controller.state = "hung"
    assert await asyncio.gather(*(listed(models) for _ in range(20))) == [both_in(None)] * 20
    assert await listed(models) == both_in(None)
    assert controller.calls == 1
