"""The pause suite's arithmetic."""

from benchmarks.pause import switch_gaps_s


def test_a_switch_lasts_from_one_streams_last_token_to_the_others_next():
    assert switch_gaps_s([[0, 1, 2, 10, 11], [4, 5, 7]]) == ([2, 3], 11)
