"""The simulator plans shares as a server does, and starts and stops what cannot sleep."""

from fma_ray.config import from_data
from fma_ray.protocol.profile import ModelKind, ModelProfile
from fma_ray.scheduling.actions import EventKind
from fma_ray.simulation import study
from fma_ray.simulation.workload import SimulatedRequest
from tests.simulation.runs import GIB, SPEEDS, config_of, hardware_of, run, waits_s


def in_turn(names, rounds):
    return [SimulatedRequest(100 * index, name, 1) for index, name in enumerate(names * rounds)]


def profile(weight_gib, kind=ModelKind.GENERATE):
    return ModelProfile(kind=kind, weight_bytes=weight_gib * GIB, device_counts=(1, 2, 4))


def test_a_chat_model_an_embedder_and_a_reranker_never_switch():
    profiles = {
        "a": profile(15),
        "b": profile(1, ModelKind.EMBED),
        "c": profile(1, ModelKind.RERANK),
    }
    result = run(in_turn("abc", 3), config_of("abc"), profiles=profiles)
    assert waits_s(result) == [1] * 3 + [0] * 6
    assert not result.event_counts[EventKind.SLEEP]


def test_the_search_plans_again_for_each_number_of_gpus():
    hardware = hardware_of(profiles={"a": profile(200), "b": profile(30), "c": profile(30)})
    requests = in_turn("abc", 101)  # The first wake of each model is then below the p99.
    gpus, _ = study.fewest_gpus(config_of("abc"), hardware, requests, 0.5, lambda *_: None)
    assert gpus == 4 + 1


def test_a_command_takes_a_start_for_every_turn_and_its_requests_are_never_paused():
    server = {"model": "m", "command": "serve --port ${PORT}"}
    config = from_data({"models": {"a": server, "b": {"model": "b", "preload": True}}})
    requests = [SimulatedRequest(0, "a", 100), SimulatedRequest(50, "b", 1)]
    result = run([*requests, SimulatedRequest(200, "a", 1)], config)
    # b waits for the rest of the request, the stop and its wake.
    assert waits_s(result) == [30, 80 + 1 + 1, 1 + 30]
    assert not result.event_counts[EventKind.PAUSE]


def test_a_gguf_model_starts_in_the_time_to_read_and_copy_its_weights():
    config = from_data({"models": {"a": "./a.gguf", "b": "./b.gguf"}})
    result = run(in_turn("ab", 2), config, **SPEEDS)
    assert waits_s(result) == [8 + 1] * 4
    assert result.peak_engines == 1
