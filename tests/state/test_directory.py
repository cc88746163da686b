"""A state directory is private to its user, and only one server uses it at a time."""

import stat

import pytest

from fma_ray import FmaError
from fma_ray.state import directory


def test_a_second_server_of_one_config_gets_the_next_default_directory(tmp_path):
    with (
        directory.locked(tmp_path / "state", is_default=True) as first,
        directory.locked(tmp_path / "state", is_default=True) as second,
    ):
        assert (first.name, second.name) == ("state", "state-2")
        assert stat.S_IMODE(first.stat().st_mode) == 0o700


def test_a_chosen_directory_that_is_in_use_is_refused(tmp_path):
    with (
        directory.locked(tmp_path / "state", is_default=True),
        pytest.raises(FmaError, match="Another `fma serve` uses"),
        directory.locked(tmp_path / "state", is_default=False),
    ):
        pass


def test_a_directory_that_cannot_be_made_names_the_option(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(FmaError, match=r"Not a directory\. Name another with --state-dir"),
        directory.locked(tmp_path / "file/state", is_default=True),
    ):
        pass
