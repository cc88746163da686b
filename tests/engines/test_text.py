from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray.engines.torch.text import TextStream

TEXT = "abé😀"


def decode(tokens):
    """A token a byte, so that characters and stop strings are split every possible way."""
    return bytes(tokens).decode(errors="replace")


@settings(derandomize=True, max_examples=300)
@given(st.text(TEXT), st.lists(st.text(TEXT, min_size=1, max_size=3), max_size=3))
def test_the_pieces_are_the_text_up_to_the_first_stop_string(text, stops):
    stream, sent = TextStream(decode, list(b"prompt"), stops), ""
    for token in text.encode():
        sent += stream.add(token)
        if stream.stopped:
            break
    ends = [end for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)]
    seen = text[: ends[0]] if ends else text
    expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]
    assert sent + stream.flush() == expected
