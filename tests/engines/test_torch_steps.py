"""The torch engine's choice of what each step computes."""

import pytest

from fma_ray.engines.torch.steps import (
    Chunk,
    Job,
    Limits,
    find_shared_prefix,
    fit_limits,
    plan_packed,
    plan_padded,
    plan_single,
)
from fma_ray.protocol.profile import CacheShape

LIMITS = Limits(context_length=100, sequences=4, cache_tokens=100, step_tokens=16)


def jobs(*lengths, **fields):
    return [Job(index=0, tokens=[0] * length, **fields) for length in lengths]


def spans(step):
    return [(chunk.job, chunk.start, chunk.end) for chunk in step.chunks]


def test_a_long_prompt_gets_only_the_room_that_running_choices_leave():
    [prompt, later] = jobs(40, 5)
    [decoding] = jobs(10, computed=9)
    step = plan_packed([prompt, later, decoding], LIMITS)
    assert spans(step) == [(decoding, 9, 10), (prompt, 0, 15)]
    assert [chunk.is_last for chunk in step.chunks] == [True, False]


@pytest.mark.parametrize("plan", [plan_packed, plan_single])
@pytest.mark.parametrize(("lengths", "count"), [([1] * 6, 4), ([50, 50], 2), ([50, 51, 1], 1)])
def test_the_oldest_choices_that_fit_run_and_none_overtakes_them(plan, lengths, count):
    queue = jobs(*lengths)
    assert plan(queue, LIMITS).running == queue[:count]


def test_the_adapter_that_has_waited_longest_has_the_step_to_itself():
    base, adapted = jobs(2, 2, last_turn=7), jobs(2, 2, adapter="a", last_turn=6)
    assert plan_packed(base + adapted, LIMITS).turn == adapted
    assert plan_padded(base + adapted, 16).turn == base


def test_a_network_that_cannot_be_packed_gets_a_whole_prompt_at_once():
    queue = jobs(5, last_turn=1) + jobs(40)
    assert spans(plan_single(queue, LIMITS)) == [(queue[1], 0, 40)]


def test_a_prompt_shares_the_longest_cached_prefix_of_its_adapter_but_not_its_last_token():
    job, same = (Job(index=0, tokens=[1, 2, 3, 4, 5]) for _ in range(2))
    branching = Job(index=0, tokens=[1, 2, 9, 4, 5])
    adapted = Job(index=0, tokens=[1, 2, 3, 4, 5], adapter="a")
    whole = Chunk(job, 0, 5)
    assert find_shared_prefix(whole, {adapted: 5, same: 1, branching: 5}) == (branching, 2)
    assert find_shared_prefix(whole, {branching: 5, same: 5}) == (same, 4)
    assert find_shared_prefix(Chunk(job, 3, 5), {branching: 5}) == (job, 3)


def test_inputs_share_a_step_only_with_those_of_a_similar_length():
    queue = jobs(4, 30, 5, 4, 4)
    assert plan_padded(queue, 64).turn == [queue[0], *queue[2:]]
    assert plan_padded(queue, 15).turn == [queue[0], *queue[2:4]]
    assert plan_padded(queue[1:], 15).turn == [queue[1]]


@pytest.mark.parametrize(
    ("shape", "cache_bytes", "is_fixed", "context_sequences_tokens"),
    [
        (CacheShape(bytes_per_token=10), 5000, False, (100, 32, 500)),
        (CacheShape(bytes_per_token=10), 500, False, (50, 32, 50)),
        (CacheShape(bytes_per_token=10), 500, True, (100, 32, 100)),
        (CacheShape(bytes_per_token=10, state_bytes=1000), 4500, False, (100, 3, 150)),
        (CacheShape(state_bytes=1000), 500, False, (100, 1, 16384)),
        (CacheShape(bytes_per_token=10), None, False, (100, 32, 16384)),
    ],
)
def test_the_limits_fit_the_cache(shape, cache_bytes, is_fixed, context_sequences_tokens):
    limits = fit_limits(
        shape, cache_bytes, context=100, is_length_fixed=is_fixed, sequences=32, step_tokens=1
    )
    assert (limits.context_length, limits.sequences, limits.cache_tokens) == (
        context_sequences_tokens
    )
