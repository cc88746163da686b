"""The comparison of output ignores what varies between runs, and nothing else."""

import pytest

from tests.docs.output import missing_lines

SHOWN = "Launcher myhost-0 holds ...\n...\nsmol (b02d-1)  awake  hot in 230 ms\nsmol-360m asleep"


def test_ids_numbers_units_and_further_lines_may_differ():
    output = "Launcher x-1 holds GPU 0\nmore\nsmol (77aa-12) awake hot in 1.5 s\nsmol-360m  asleep "
    assert missing_lines(SHOWN, output) == []


@pytest.mark.parametrize(
    "output",
    [
        "",
        SHOWN.replace("hot", "warm"),
        SHOWN.replace("smol-360m", "smol-135m"),
        SHOWN.replace("asleep", "asleep on disk"),
        "\n".join(reversed(SHOWN.splitlines())),
    ],
)
def test_other_words_or_another_order_are_noticed(output):
    assert missing_lines(SHOWN, output)
