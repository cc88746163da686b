"""Which requests have a prefix in common."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray.gateway.balancing.prefixes import prefix_hashes

CHAT = "/v1/chat/completions"
SYSTEM = "You are the assistant of a bank. Be brief. " * 30
QUESTION = "What happened to the transfer that I made to my landlord last Tuesday?"


def hashes(path=CHAT, weights="smol", **fields):
    return prefix_hashes(path, json.dumps({"model": "smol", **fields}).encode(), weights)


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def begins_with(longer, shorter):
    return bool(shorter) and longer[: len(shorter)] == shorter


@settings(derandomize=True, database=None, deadline=None)
@given(sizes=st.lists(st.integers(0, 3000), max_size=20), letter=st.sampled_from('aé"😀'))
def test_each_prefix_of_a_turn_is_one_of_the_next_turn(sizes, letter):
    texts = [QUESTION, *(letter * size for size in sizes[: len(sizes) // 2 * 2])]
    next_turn = hashes(messages=turns(*texts, "An answer.", "And then?"))
    assert begins_with(next_turn, hashes(messages=turns(*texts)))


def test_conversations_with_one_system_prompt_differ_from_their_first_question():
    system = {"role": "system", "content": SYSTEM}
    one, other = (hashes(messages=[system, *turns(text)]) for text in ("Hello", "Goodbye"))
    assert one[:-1] == other[:-1] != []
    assert one[-1] != other[-1]


def test_anthropics_moving_marks_and_claude_codes_header_change_nothing():
    def system(number):
        header = f"x-anthropic-billing-header: cc_version=2; cch={number};"
        return [{"type": "text", "text": header}, {"type": "text", "text": SYSTEM}]

    marked = [{"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}]
    first = hashes("/v1/messages", system=system(1), messages=turns(marked))
    second = hashes("/v1/messages", system=system(2), messages=turns(QUESTION, "It left.", marked))
    assert begins_with(second, first)


@pytest.mark.parametrize("part", [QUESTION, {"text": QUESTION, "image_url": None, "source": None}])
def test_a_text_part_may_be_a_string_or_have_null_fields(part):
    assert hashes(messages=turns([part])) == hashes(messages=turns(QUESTION)) != []


def test_a_responses_input_may_be_a_string_and_then_a_list():
    first = hashes("/v1/responses", instructions=SYSTEM, input=QUESTION)
    call = {"type": "function_call", "name": "look_up", "arguments": "{}", "call_id": "1"}
    items = [*turns([{"type": "input_text", "text": QUESTION}]), call, *turns("Thanks")]
    assert begins_with(hashes("/v1/responses", instructions=SYSTEM, input=items), first)


@pytest.mark.parametrize("prompt", [SYSTEM, [SYSTEM], list(range(1000))])
def test_completions_that_begin_alike_share_prefixes(prompt):
    longer = hashes("/v1/completions", prompt=prompt + prompt[:1] * 9)
    assert begins_with(longer, hashes("/v1/completions", prompt=prompt)[:-1])


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
        lambda data: {"text": None, "image_url": None, "input_audio": {"data": data}},
    ],
)
def test_one_question_about_two_images_is_two_conversations(part):
    one, other = (hashes(messages=turns([part("A" * 9000 + end)])) for end in "BC")
    assert one[-1] != other[-1]


def test_requests_that_share_no_cache_share_no_prefix():
    messages = turns(SYSTEM)
    plain = set(hashes(messages=messages))
    assert plain.isdisjoint(hashes(weights="adapter", messages=messages))
    assert plain.isdisjoint(hashes(cache_salt="tenant", messages=messages))
    assert plain == set(hashes(model="a-preset", temperature=0, messages=messages))


def test_a_prompt_cache_key_comes_before_the_prompt():
    one, other = (hashes(prompt_cache_key="k", messages=turns(text)) for text in (SYSTEM, "Hi"))
    assert one == [*other, *hashes(messages=turns(SYSTEM))]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", json.dumps({"input": SYSTEM}).encode()),
        (CHAT, b'{"messages": [{"role": "user", "content": "Hi"}]}'),
        (CHAT, b"{}"),
        (CHAT, b'{"messages": [null, {"content": [null]}]}'),
        (CHAT, b'{"messages": 7}'),
        (CHAT, b'{"messages": [{"content": "\\ud83d"}]}'),
        (CHAT, b'{"messages": [{"content": "\xff"}]}'),
        (CHAT, b'{"tools": ' + b"[" * 100_000),
        ("/v1/completions", b"{}"),
        ("/v1/completions", b'{"prompt": 1}'),
        ("/v1/completions", b"--form\r\n"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_no_cache_would_help_has_no_prefix(path, body):
    assert prefix_hashes(path, body, "smol") == []


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": turns(*[QUESTION] * 50_000)}),
        (CHAT, {"messages": turns([{"type": "text", "text": QUESTION}] * 50_000)}),
        (CHAT, {"messages": turns([{"image_url": {"url": "A" * 2**22}}])}),
        ("/v1/completions", {"prompt": [7] * 2**20}),
    ],
    ids=["messages", "parts", "image", "tokens"],
)
def test_a_huge_body_takes_little_memory_and_has_few_prefixes(path, fields):
    body = json.dumps(fields).encode()
    tracemalloc.start()
    try:
        found = prefix_hashes(path, body, "smol")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < len(found) < 30
    assert peak_bytes < len(body) / 20


@pytest.mark.parametrize("repeated", [b'"system": [],', b'"messages": [{}, {}],'])
def test_a_body_that_repeats_a_key_without_end_is_not_decoded(repeated):
    prompt = json.dumps({"messages": turns(QUESTION)}).encode()[1:]
    assert prefix_hashes(CHAT, b"{" + repeated * 1000 + prompt, "smol")
    assert prefix_hashes(CHAT, b"{" + repeated * 200_000 + prompt, "smol") == []
