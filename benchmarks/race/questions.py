"""The race's questions. They differ, so that no server can answer one from its prompt cache."""

import random
from collections.abc import Iterator
from itertools import cycle, product

_SEED = 0
_FORMS = (
    "Explain in detail how the {} {} came to be.",
    "Write a long story about the {} {}.",
    "Describe the {} {} in several paragraphs.",
    "What would a day at the {} {} be like?",
)
_ADJECTIVES = "old new tall small quiet busy famous hidden northern southern wooden empty"
_PLACES = "bridge castle market harbor library garden station village school farm museum tower"


def questions() -> Iterator[str]:
    """Yield the same sequence at every call. It repeats after 576."""
    parts = product(_FORMS, _ADJECTIVES.split(), _PLACES.split())
    every = [form.format(adjective, place) for form, adjective, place in parts]
    random.Random(_SEED).shuffle(every)
    return cycle(every)
