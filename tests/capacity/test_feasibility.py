"""Which models of a config could never run, and the launchers that this is judged on."""

import pytest

from fma_ray.capacity import feasibility
from fma_ray.config.schema import Config, Launchers
from fma_ray.protocol.shares import DeviceCapacity

GIB = 2**30


def gpus(count):
    return {f"g{index}": DeviceCapacity(24 * GIB) for index in range(count)}


def problems(weights, **models):
    config = Config.model_validate({"models": models})
    launchers = feasibility.launchers_of("n", gpus(2), config.launchers)
    return feasibility.on_launchers(config, weights, launchers)


@pytest.mark.parametrize(
    ("count", "settings", "expected"),
    [
        (2, {}, [{"g0": 1, "g1": 1}]),
        (5, {"gpus": 2, "per_node": 3}, [{"g0": 1, "g1": 1}, {"g2": 1, "g3": 1}]),
        (2, {"gpus": 0.4, "per_node": 3}, [{"g0": 0.4}, {"g0": 0.4}, {"g1": 0.4}]),
        (0, {}, []),
    ],
)
def test_launchers_fill_a_nodes_gpus_in_order(count, settings, expected):
    launchers = feasibility.launchers_of("n", gpus(count), Launchers(**settings))
    portions = [{key: held.portion for key, held in each.capacities.items()} for each in launchers]
    assert portions == expected


def test_a_model_fits_unless_its_weights_are_known_to_be_too_large():
    assert problems({}, a={"model": "m"}) == []
    [problem] = problems({"a": 30 * GIB}, a={"model": "m"})
    assert problem.startswith("a can never fit")


def test_pinned_replicas_take_their_room_from_the_other_models():
    assert problems({}, a={"model": "m", "replicas": {"min": 3, "max": 3}}, b={"model": "m"}) == [
        "a can never have 3 replicas of a whole GPU: there is room for 2.",
        "b needs a whole GPU, but replicas.min holds the devices that it could use.",
    ]
