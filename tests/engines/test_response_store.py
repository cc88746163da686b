"""The gate's store of responses keeps to its bound, and is fair to its owners."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray.engines.gate.response_store import ResponseStore, StoredResponse
from fma_ray.errors import FmaError
from fma_ray.protocol import sse
from fma_ray.protocol.stored_responses import StoreOptions, engine_of, new_id

MIB = 2**20


def add(store, owner, *, ended=True):
    """Store a response of a little over 1 MiB."""
    options = StoreOptions(
        engine="e", owner=owner, model="m", store=True, background=False, previous_response_id=None
    )
    response = StoredResponse(options, bytes(MIB))
    store.add(response)
    if ended:
        store.count(response)
    return response


def is_kept(store, response):
    try:
        return store.get(response.id, response.options.owner) is response
    except FmaError:
        return False


async def test_a_full_store_drops_the_least_recently_used_response():
    store = ResponseStore(max_bytes=4 * MIB)
    first, second, third = (add(store, "ada") for _ in range(3))
    assert is_kept(store, first)
    fourth = add(store, "ada")
    kept = [is_kept(store, each) for each in (first, second, third, fourth)]
    assert kept == [True, False, True, True]


async def test_a_busy_key_pushes_out_only_its_own_responses_and_none_that_runs():
    store = ResponseStore(max_bytes=4 * MIB)
    quiet, running = add(store, "quiet"), add(store, "busy", ended=False)
    busy = [add(store, "busy") for _ in range(20)]
    assert is_kept(store, quiet)
    assert is_kept(store, running)
    assert [each for each in busy if is_kept(store, each)] == busy[-2:]


async def test_a_deleted_response_frees_its_room_even_if_it_was_running():
    store = ResponseStore(max_bytes=2 * MIB)
    ended, running = add(store, "ada"), add(store, "ada", ended=False)
    store.remove(ended.id)
    store.remove(running.id)
    store.count(running)
    assert is_kept(store, add(store, "ada"))


@pytest.mark.parametrize("text", ["", "resp_", "resp_" + "0" * 32, "resp_" + "f" * 40, "../sleep"])
def test_only_an_id_of_a_gate_names_an_engine(text):
    assert engine_of(text) is None
    assert engine_of(new_id("3f2a-17")) == "3f2a-17"


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(st.integers(0, 60)), st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_has_the_same_events_however_it_is_cut(cuts, newline):
    stream = b"event: a\ndata: {}\n\n: comment\n\ndata: 1\ndata:2\n\n".replace(b"\n", newline)
    bounds = [0, *sorted(cuts), len(stream)]
    splitter = sse.EventSplitter()
    events = [event for a, b in pairwise(bounds) for event in splitter.feed(stream[a:b])]
    assert [sse.data_of(event) for event in events] == [b"{}", b"", b"1\n2"]
