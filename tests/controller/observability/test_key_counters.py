"""Counts by key stay within a bounded number of series, lose no token, and never go down."""

import random
from collections import Counter

from fma_ray.controller.observability.key_counters import MAX_PAIRS, OTHER_KEYS, KeyCounters

MODELS = [f"model-{number}" for number in range(50)]
KEYS = [f"key-{number}" for number in range(1000)]


def heartbeat(source, keys):
    pairs = [(source.choice(MODELS), source.choice(keys)) for _ in range(200)]
    return Counter({(*pair, kind): 7 for pair in pairs for kind in ("prompt", "completion")})


def test_a_thousand_keys_on_fifty_models_have_few_series_and_all_of_their_tokens():
    counters, source, sent = KeyCounters(), random.Random(0), 0
    for _ in range(50):
        counts = heartbeat(source, KEYS)
        counters.add(counts)
        sent += counts.total()
    assert len(counters.by_key()) == 2 * (MAX_PAIRS + len(MODELS))
    assert sum(counters.by_key().values()) == counters.by_model.total() == sent
    assert sum(counters.by_key(only="key-1").values()) == sent


def test_no_series_goes_down_while_keys_are_revoked_and_others_take_their_places():
    counters, source, keys = KeyCounters(), random.Random(0), KEYS.copy()
    highest = {None: {}, keys[0]: {}}
    for _ in range(30):
        counters.add(heartbeat(source, keys) + heartbeat(source, keys[:1]))
        del keys[-30:]
        counters.keep_only(MODELS, keys)
        for only, before in highest.items():
            now = counters.by_key(only)
            assert all(count >= before.get(labels, 0) for labels, count in now.items())
            assert {key for _, key, _ in now} <= {*([only] if only else keys), OTHER_KEYS}
            before |= now
    assert len({labels[:2] for labels in highest[None]}) > MAX_PAIRS + len(MODELS)


def test_a_key_with_the_name_of_all_others_counts_among_them():
    counters = KeyCounters()
    counters.add(Counter({("a", OTHER_KEYS, "prompt"): 1, ("a", "x", "prompt"): 2}))
    assert counters.by_key(only=OTHER_KEYS) == {("a", OTHER_KEYS, "prompt"): 3}
