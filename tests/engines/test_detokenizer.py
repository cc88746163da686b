"""The torch engine's incremental decoding, checked against decoding the whole text at once."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray.engines.torch.detokenizer import Detokenizer

ALPHABET = "abé😀"  # Characters of one, two and four bytes.


def decode(tokens):
    """Take each token for one byte, so that characters and stop strings split in every way."""
    return bytes(tokens).decode(errors="replace")


def up_to_first_stop(text, stop_strings):
    """Return the text before the stop string that is the first to be complete."""
    for end in range(len(text) + 1):
        positions = [text.index(stop) for stop in stop_strings if stop in text[:end]]
        if positions:
            return text[: min(positions)]
    return text


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.text(ALPHABET), st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=3))
def test_it_releases_exactly_the_text_before_the_first_stop_string(text, stop_strings):
    detokenizer = Detokenizer(decode, list(b"prompt"), stop_strings)
    released = ""
    for token in text.encode():
        released += detokenizer.add(token)
        if detokenizer.stopped:
            break
    assert released + detokenizer.flush() == up_to_first_stop(text, stop_strings)
