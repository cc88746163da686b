"""What must hold in any history: no budget is broken, and no request is lost or starved."""

import random

import pytest

from fma_ray.config import Config
from fma_ray.simulation.simulator import Hardware, Simulator
from fma_ray.simulation.workload import synthetic
from tests.scheduling.random_history import DEVICES, RandomHistory

STEPS = 500


def run_history(seed):
    history = RandomHistory(seed)
    for _ in range(STEPS):
        history.step()
    history.settle()
    engines, queries = history.engines, history.scheduler.queries
    assert (history.operations, history.waiters) == ([], {})
    assert {view.id for view in queries.engines()} == engines.keys()
    assert all(engine.open or engine.asleep for engine in engines.values())
    assert not any(engine.open for engine in engines.values() if engine.launcher == "borrowed")
    assert queries.reservations() == []
    for node in history.scheduler._state.topology.nodes.values():
        charged = [engines[record.id] for record in node.engines if record.has_slept]
        assert set(node.images) == {e.memory.image for e in charged if e.image_bytes}
    history.check_residue(DEVICES)


@pytest.mark.parametrize("seed", range(16))
def test_the_invariants_hold_and_every_waiter_is_answered_exactly_once(seed):
    run_history(seed)


@pytest.mark.slow
def test_the_invariants_hold_over_many_more_histories():
    for seed in range(16, 100):
        run_history(seed)


@pytest.mark.parametrize("seed", range(8))
def test_under_any_load_a_wait_is_at_most_max_wait_and_a_switch_for_each_model(seed):
    choose, names = random.Random(seed).choice, list("abcde")
    models = {
        name: {"model": name, "preload": True, "max_wait": choose([5, 30])}
        | {"gpu": choose(["0.3", "0.5", "1", "2"]), "priority": choose([0, 1])}
        for name in names
    }
    config = Config.model_validate({"models": models, "budgets": {"spare_copies": False}})
    requests = synthetic(names, [100, 100, 10, 1, 1], 4, 300, seed)
    record = Simulator(config, Hardware(gpus=2, start_s=1)).run(
        [r._replace(duration_s=3) for r in requests]
    )
    assert len(record.served) == len(requests)
    # The operation under way; then a drain, up to three sleeps and a wake for each.
    assert all(s.wait_s <= models[s.model]["max_wait"] + 1 + 5 * (3 + 4) for s in record.served)
