"""The sentence that says where a request's time went."""

import pytest

from fma_ray.protocol.waits import WaitCause
from fma_ray.records.explanation import explain
from fma_ray.records.record import RequestRecord


def record(total_ms, waits_ms=None, **fields):
    fields = {"status": 200, "outcome": "ok", "model": "qwen", "start": "awake"} | fields
    waits_ms = waits_ms or {}
    return RequestRecord(
        id="1",
        time=0,
        route="/v1/completions",
        total_ms=total_ms,
        wait_ms=sum(waits_ms.values()),
        waits_ms=waits_ms,
        **fields,
    )


@pytest.mark.parametrize(
    ("given", "sentence"),
    [
        (
            record(
                9000,
                {"room": 6000, "wake": 900, "controller": 2},
                waited_for="llama",
                start="hot",
                completion_tokens=64,
            ),
            "It took 9.0 s: 6.0 s waiting for 'llama' to make room, 2.1 s generating 64 tokens, "
            "and 900 ms waiting for 'qwen' to wake.",
        ),
        (
            record(5000, stream=True, first_token_ms=4000, prompt_tokens=9000, completion_tokens=1),
            "It took 5.0 s: 4.0 s until the engine's first token for a prompt of 9000 tokens, "
            "and 1.0 s streaming 1 token.",
        ),
        (
            record(5000, stream=True, first_token_ms=4500, paused_ms=4000),
            "It took 5.0 s: 4.0 s paused while another model used its device, "
            "and 1.0 s in the engine.",
        ),
        (
            record(30_000, {"download": 30_000}, status=499, outcome="cancelled", start=None),
            "Its client left after 30.0 s: 30.0 s waiting for the files of 'qwen' to be found or "
            "downloaded.",
        ),
        (
            record(8000, {"start": 8000}, status=503, outcome="failed", error="x", start=None),
            "It failed with status 503 (x) after 8.0 s: 8.0 s waiting for an engine of 'qwen' to "
            "start.",
        ),
        (
            record(9000, status=499, outcome="cancelled", prompt_tokens=5, completion_tokens=0),
            "Its client left after 9.0 s: 9.0 s in the engine's queue, or until its first token "
            "for a prompt of 5 tokens.",
        ),
        (
            record(0, status=404, outcome="rejected", model=None, start=None),
            "It was refused with status 404 after 0 ms.",
        ),
    ],
)
def test_the_longest_part_comes_first(given, sentence):
    assert explain(given) == sentence


def test_each_cause_has_words_of_its_own():
    sentences = {explain(record(1000, {cause.value: 1000})) for cause in WaitCause}
    assert len(sentences) == len(WaitCause)
    assert not [sentence for sentence in sentences if "(" in sentence]
