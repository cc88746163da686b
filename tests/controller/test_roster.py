"""The models of the config and of the bridge, together. No launcher."""

from fma_ray.config import Config
from fma_ray.controller.controller import Controller
from fma_ray.controller.declarations import Declaration, DeclaredModel


def config(*names):
    return Config.model_validate({"models": {name: f"org/{name}" for name in names}})


async def test_applied_and_declared_models_outlast_each_others_changes():
    controller = Controller(config("a"))
    controller.hosts.expect(set())
    declared = DeclaredModel(model="org/k", aliases=["b", "x"], port=1, labels={}, annotations={})
    await controller.declare(Declaration(1, {"k": declared}))
    assert await controller.names() == {"a": "a", "k": "k", "b": "k", "x": "k"}
    await controller.apply(config("b"))
    await controller.declare(Declaration(2, None, leading=True))
    assert await controller.names() == {"b": "b", "k": "k", "x": "k"}
    await controller.declare(Declaration(3, {}))
    assert [model.name for model in (await controller.status()).models] == ["b"]
    await controller.close()
