"""How requests and tokens count towards a key's limits, and when a refused client may retry."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray.errors import FmaError
from fma_ray.gateway.keys import token_estimate
from fma_ray.gateway.keys.rate_limits import RateLimits
from fma_ray.keys import KeyUsage, Principal
from fma_ray.protocol.engine_http import INFERENCE_PATHS
from fma_ray.records.record import RequestRecord


def retry_after(limits, principal, now_s, estimated_tokens=0):
    """Return the seconds after which a refused request may be retried, or 0 if it is admitted."""
    try:
        limits.admit(principal, estimated_tokens, now_s)
    except FmaError as error:
        return error.retry_after_s
    return 0


@settings(derandomize=True, database=None, deadline=None)
@given(rpm=st.integers(1, 6), gaps=st.lists(st.sampled_from([0, 0.25, 0.5, 3, 29.75]), max_size=40))
def test_no_minute_has_too_many_requests_and_a_retry_on_time_succeeds(rpm, gaps):
    limits, key = RateLimits(), Principal(name="k", rpm=rpm)
    now_s, admitted = 0.0, []
    for gap_s in gaps:
        now_s += gap_s
        if wait_s := retry_after(limits, key, now_s):
            assert wait_s <= 60
            assert len([at_s for at_s in admitted if at_s > now_s - 61]) >= rpm
            assert retry_after(limits, key, now_s + wait_s - 1) == 1
            now_s += wait_s
            assert retry_after(limits, key, now_s) == 0
        admitted.append(now_s)
        assert len([at_s for at_s in admitted if at_s > now_s - 60]) <= rpm


def test_unfinished_requests_hold_their_estimates_until_their_tokens_are_known():
    limits, key = RateLimits(), Principal(name="k", tpm=100)
    assert [retry_after(limits, key, 0, estimated_tokens=60) for _ in range(3)] == [0, 0, 1]
    limits.settle("k", estimated_tokens=60, tokens=50, now_s=10)
    assert retry_after(limits, key, 20) == 50
    limits.settle("k", estimated_tokens=60, tokens=49, now_s=30)
    assert retry_after(limits, key, 30) == 0


def test_a_request_above_the_limit_runs_and_its_key_then_waits_a_minute():
    limits, key = RateLimits(), Principal(name="k", tpm=100, rpm=1)
    assert retry_after(limits, key, 0, estimated_tokens=5000) == 0
    limits.settle("k", estimated_tokens=5000, tokens=5000, now_s=20)
    with pytest.raises(FmaError, match=r"limit of 100 tokens a minute\. Retry in 50 s"):
        limits.admit(key, 0, 30)
    assert retry_after(limits, Principal(name="other", tpm=100), 30) == 0
    assert retry_after(limits, key, 80) == 0


def test_another_gateways_counts_expire_a_minute_after_they_were_made_and_are_not_passed_on():
    limits, key = RateLimits(), Principal(name="k", rpm=2)
    limits.add_shared(KeyUsage(requests={"k": 1}, age_s=45), 100)
    assert [retry_after(limits, key, 100) for _ in range(2)] == [0, 15]
    assert [limits.take_unshared().requests for _ in range(2)] == [{"k": 1}, {}]


def test_a_revoked_keys_request_leaves_no_reservation_behind():
    limits, key = RateLimits(), Principal(name="k", tpm=10)
    limits.admit(key, 50, 0)
    limits.keep_only([])
    limits.settle("k", estimated_tokens=50, tokens=0, now_s=0)
    assert [retry_after(limits, key, 0, estimated_tokens=10) for _ in range(2)] == [0, 1]


@pytest.mark.parametrize(
    ("path", "fields", "completion_tokens"),
    [
        ("/v1/completions", {"max_tokens": 10, "n": 3}, 30),
        ("/v1/chat/completions", {"max_tokens": 10, "max_completion_tokens": 20}, 20),
        ("/v1/responses", {"max_output_tokens": 7}, 7),
        ("/v1/messages", {"max_tokens": 64000}, 4096),
        ("/v1/completions", {"max_tokens": -1, "n": -1}, 256),
        ("/v1/completions", {"max_tokens": "many"}, 256),
        ("/v1/embeddings", {}, 0),
    ],
)
def test_the_estimate_follows_the_body(path, fields, completion_tokens):
    body = json.dumps({"prompt": "word " * 800, **fields}).encode()
    estimate = token_estimate.estimate(path, body)
    assert estimate.completion_tokens == completion_tokens
    assert 1000 < estimate.prompt_tokens < 1020


@pytest.mark.parametrize("separators", [(",", ":"), None])
@pytest.mark.parametrize(
    ("field", "prefix"),
    [("url", "data:image/png;base64,"), ("data", ""), ("data", "data:;base64,")],
)
def test_files_are_not_estimated_as_text_and_tokenizing_is_free(field, prefix, separators):
    body = json.dumps({field: prefix + "A" * 10**6}, separators=separators).encode()
    totals = {path: token_estimate.estimate(path, body).total for path in INFERENCE_PATHS}
    assert 512 <= totals["/v1/messages"] == max(totals.values()) < 600
    assert totals["/tokenize"] == totals["/v1/messages/count_tokens"] == 0


@pytest.mark.parametrize(
    ("facts", "charged"),
    [
        ({"status": 200, "start": "awake", "prompt_tokens": 1, "completion_tokens": 0}, 1),
        ({"status": 200, "start": "awake", "prompt_tokens": 1}, 21),
        ({"status": 200, "start": "hot"}, 120),
        ({"status": 499, "start": "awake"}, 120),
        ({"status": 499}, 0),
        ({"status": 400, "start": "awake"}, 0),
        ({"status": 503}, 0),
        ({"status": 502, "start": "awake"}, 0),
        ({"status": 503, "start": "awake", "prompt_tokens": 1, "completion_tokens": 2}, 3),
    ],
)
def test_the_estimate_is_charged_only_for_work_that_was_not_counted(facts, charged):
    outcome = {200: "ok", 400: "rejected", 499: "cancelled"}.get(facts["status"], "failed")
    record = RequestRecord(id="", time=0, route="", outcome=outcome, total_ms=0, **facts)
    estimate = token_estimate.TokenEstimate(prompt_tokens=100, completion_tokens=20)
    assert estimate.tokens_to_charge(record) == charged
