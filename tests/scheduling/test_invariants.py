"""What must hold in any history: no budget is broken, and no request is lost or starved."""

import math
import random

import pytest

from fma_ray.config import Config
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.simulator import Simulator
from fma_ray.simulation.workload import synthetic
from tests.scheduling.random_history import DEVICES, RandomHistory
from tests.scheduling.sharing_history import SharingHistory
from tests.scheduling.sizing_history import SizingAndSharingHistory, SizingHistory

STEPS = 500


def run_history(seed, kind=RandomHistory):
    history = kind(seed)
    for _ in range(STEPS):
        history.step()
    history.settle()
    engines, queries = history.engines, history.scheduler.queries
    assert (history.operations, history.waiters) == ([], {})
    assert {view.id for view in queries.engines()} == engines.keys()
    assert all(engine.open or engine.asleep for engine in engines.values())
    assert not any(engine.open for engine in engines.values() if engine.launcher == "borrowed")
    assert not any(engine.in_flight for engine in engines.values()), "paused for ever"
    assert not any(history.is_draining(engine.launcher) for engine in engines.values())
    assert queries.reservations() == []
    for node in history.scheduler._state.topology.nodes.values():
        charged = [engines[record.id] for record in node.engines if record.has_slept]
        assert set(node.images) == {image for engine in charged for image in engine.images}
    history.check_residue(DEVICES)
    return history


@pytest.mark.parametrize("seed", range(16))
def test_the_invariants_hold_and_every_waiter_is_answered_exactly_once(seed):
    run_history(seed)


def test_the_invariants_hold_while_models_share_engines():
    assert sum(run_history(seed, SharingHistory).swaps for seed in range(16)) > 100


@pytest.mark.parametrize("kind", [SizingHistory, SizingAndSharingHistory])
def test_the_invariants_hold_while_the_plan_of_shares_changes(kind):
    assert sum(run_history(seed, kind).replaced for seed in range(12)) > 3


@pytest.mark.slow
def test_the_invariants_hold_over_many_more_histories():
    for seed in range(16, 32):
        run_history(seed)
        run_history(seed, SharingHistory)


@pytest.mark.parametrize("seed", range(8))
def test_under_any_load_a_wait_is_at_most_max_wait_and_a_switch_for_each_model(seed):
    choose = random.Random(seed).choice
    models = {
        name: {
            "model": name,
            "preload": True,
            "max_wait": choose([5, 30]),
            "gpu": choose(["0.3", "0.5", "1", "2"]),
            "priority": choose([0, 1]),
        }
        for name in "abcde"
    }
    config = Config.model_validate({"models": models, "budgets": {"spare_copies": False}})
    arrivals = synthetic(list(models), [100, 100, 10, 1, 1], per_second=4, span_s=300, seed=seed)
    requests = [request._replace(duration_s=3) for request in arrivals]
    result = Simulator(
        config, SimulatedHardware(gpus=2, start_s=1, switch_s=2, half_speed_at=math.inf)
    ).run(requests)
    assert len(result.served) == len(requests)
    # Each operation takes 1 s. One is under way. Then each model has a drain of 3 s, up to three
    # sleeps, and a wake.
    beyond_max_wait_s = 1 + len(models) * (3 + 3 + 1)
    for served in result.served:
        assert served.wait_s <= models[served.model]["max_wait"] + beyond_max_wait_s
