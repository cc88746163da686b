"""The records in `stored/` were written by earlier controllers, and must always load."""

import json
from fractions import Fraction
from pathlib import Path

from fma_ray.controller.record import ControllerRecord, StoredReservation
from fma_ray.controller.sizing.corrections import Correction
from fma_ray.protocol.bridge import ReservationRequested

STORED = Path(__file__).with_name("stored")


def load(name):
    return ControllerRecord.model_validate_json((STORED / name).read_text())


def test_a_version_1_record_loads_whole_and_keeps_its_revisions():
    record = load("v1.json")
    assert record.config.models["a"].settings_digest == "298606a41ce425b1"
    assert record.config.budgets.reserve(24 * 2**30) == 0.1
    assert record.reservations()[0].fraction == Fraction(1, 4)
    assert ControllerRecord.model_validate_json(record.model_dump_json()) == record


def test_a_version_1_record_keeps_the_bridges_models_and_reservations():
    record = load("v1_bridge.json")
    declared = record.declared["k"]
    assert (declared.launcher_config, declared.launcher_config_limit) == ("small", 4)
    assert declared.settings_digest == "6c05874dfaf747cf"
    assert record.reservations()[1] == ReservationRequested(
        reservation="uid-2",
        model="direct-abc",
        devices=("GPU-1", "GPU-2"),
        engine="provider-1",
        external=True,
        label="the Pod r2",
    )


def test_a_record_keeps_the_corrected_sizes_of_its_models():
    correction = load("corrections.json").corrections["a"]["gpu"]
    assert correction == Correction(weight_bytes=2**30, overhead_bytes=2**28, failures=1)


def test_the_bridges_models_and_reservations_are_written_back_under_the_same_keys():
    stored = json.loads((STORED / "v1_bridge.json").read_text())
    loaded = load("v1_bridge.json")
    rebuilt = ControllerRecord(
        config=loaded.config,
        declared=loaded.declared,
        claims=[StoredReservation.of(reservation) for reservation in loaded.reservations()],
    )
    written = json.loads(rebuilt.model_dump_json())
    assert written["claims"] == stored["claims"]
    # A model has the keys that were added since, as well.
    assert written["declared"]["k"].items() >= stored["declared"]["k"].items()
    assert (
        ControllerRecord.model_validate(written).declared["k"].settings_digest == "6c05874dfaf747cf"
    )
