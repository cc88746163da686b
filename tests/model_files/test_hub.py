"""Downloads from the model hub take only what an engine needs, and report how they go."""

import pytest

from fma_ray.errors import FmaError
from fma_ray.model_files import hub

pytestmark = pytest.mark.slow


def test_a_download_reports_its_progress_and_takes_only_one_format_of_the_weights(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    reports = []
    hub.fetch(
        "sentence-transformers/all-MiniLM-L6-v2",
        [],
        lambda done, total: reports.append((done, total)),
    )
    [weights] = [file for file in tmp_path.glob("*/snapshots/**/*") if file.stat().st_size > 10**7]
    assert weights.name == "model.safetensors"
    assert max(done for done, _ in reports) >= weights.stat().st_size
    assert any(0 < done < total for done, total in reports)


def test_a_model_that_cannot_be_fetched_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(FmaError, match="nobody/nothing is not a local directory, and could not be"):
        hub.fetch("nobody/nothing", [], print)
