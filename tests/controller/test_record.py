"""What a released controller stored in Ray's key-value store still opens."""

from fractions import Fraction
from pathlib import Path

from fma_ray.controller.record import ControllerRecord


def test_a_version_1_record_opens_whole_and_keeps_its_engines():
    saved = ControllerRecord.model_validate_json(
        Path(__file__).with_name("stored").joinpath("v1.json").read_text()
    )
    assert saved.config.models["a"].revision == "298606a41ce425b1"
    assert saved.config.budgets.reserve(24 * 2**30) == 0.1
    assert saved.claims[0].to_request().fraction == Fraction(1, 4)
    assert ControllerRecord.model_validate_json(saved.model_dump_json()) == saved
