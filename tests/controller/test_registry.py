"""The models of the config and of the bridge, together. No launcher."""

from fma_ray.config import Config
from fma_ray.config.declared import DeclaredModel
from fma_ray.controller.controller import Controller
from fma_ray.protocol.bridge import DesiredState


def config(*names):
    return Config.model_validate({"models": {name: f"org/{name}" for name in names}})


async def test_applied_and_declared_models_outlast_each_others_changes():
    controller = Controller(config("a"))
    controller.launchers.expect(set())
    declared = DeclaredModel(model="org/k", aliases=["b", "x"], port=1, labels={}, annotations={})
    await controller.bridge.set_desired_state(DesiredState(generation=1, models={"k": declared}))
    assert await controller.routing.names() == {"a": "a", "k": "k", "b": "k", "x": "k"}
    await controller.admin.apply(config("b"))
    await controller.bridge.set_desired_state(DesiredState(generation=2, models=None, leading=True))
    assert await controller.routing.names() == {"b": "b", "k": "k", "x": "k"}
    await controller.bridge.set_desired_state(DesiredState(generation=3, models={}))
    assert [model.name for model in (await controller.admin.status()).models] == ["b"]
    await controller.close()
