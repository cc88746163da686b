"""The registry holds the models of the config and of the bridge, and saves them. No launcher."""

from fma_ray.config.declared import DeclaredModel
from fma_ray.protocol.bridge import DesiredState, ReservationRequested
from fma_ray.protocol.routing import Target
from tests.controller.doubles import MemoryStore, config_of, until

DECLARED = DeclaredModel(model="org/k", aliases=["b", "x"], port=1, labels={}, annotations={})


async def test_applied_and_declared_models_outlast_each_others_changes(start_controller):
    controller = start_controller(config_of("a"))
    await controller.bridge.set_desired_state(DesiredState(generation=1, models={"k": DECLARED}))
    assert await controller.routing.names() == {
        "a": Target(model="a"),
        "k": Target(model="k"),
        "b": Target(model="k"),
        "x": Target(model="k"),
    }
    await controller.admin.apply(config_of("b"))
    await controller.bridge.set_desired_state(DesiredState(generation=2, models=None, leading=True))
    assert await controller.routing.names() == {
        "b": Target(model="b"),
        "k": Target(model="k"),
        "x": Target(model="k"),
    }
    await controller.bridge.set_desired_state(DesiredState(generation=3, models={}))
    assert [model.name for model in (await controller.admin.status()).models] == ["b"]


async def test_a_restarted_controller_has_the_applied_and_declared_models(start_controller):
    store = MemoryStore()
    first = start_controller(config_of("a"), store=store)
    await first.admin.apply(config_of("c"))
    await first.bridge.set_desired_state(DesiredState(generation=1, models={"k": DECLARED}))
    await first.detach()
    second = start_controller(config_of("a"), store.record)
    assert second.registry.current.revisions == first.registry.current.revisions
    assert second.registry.current.models.keys() == {"c", "k"}


async def test_only_reservations_that_are_bound_to_a_launchers_engine_are_saved(start_controller):
    store = MemoryStore()
    controller = start_controller(config_of("a"), store=store)
    bound = ReservationRequested("bound", "a", devices=("GPU-0",), engine="e1")
    unbound = ReservationRequested("unbound", "a", devices=("GPU-1",))
    external = ReservationRequested("direct", "d", devices=("GPU-2",), engine="e2", external=True)
    desired = DesiredState(generation=1, leading=True, reservations=[bound, unbound, external])
    await controller.bridge.set_desired_state(desired)
    assert (await until(lambda: store.record)).reservations() == [bound]
