"""A launcher profiles models from its disk or from the hub, and downloads no weights for that."""

import shutil
import threading
from contextlib import closing
from functools import partialmethod

import pytest

from fma_ray.config import Config
from fma_ray.engines.driver_registry import VLLM
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.launcher.profiler import SummaryReader
from fma_ray.model_files import summary
from fma_ray.model_files.summary import ModelSummary
from fma_ray.protocol.profile import ModelKind, ModelProfile
from testkit import checkpoints
from testkit.doubles.hub import model_hub
from testkit.stack import instant

pytestmark = pytest.mark.slow

UNKNOWN = ModelProfile()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return checkpoints.make_base(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def _wait_long_for_the_hub(monkeypatch):
    monkeypatch.setattr(SummaryReader, "read", partialmethod(SummaryReader.read, wait_s=120))


def on_vllm(model):
    return {"model": str(model), "engine": "vllm"}


async def test_a_model_on_the_hub_has_the_profile_of_its_local_copy(lone_launcher, tiny, tmp_path):
    async with model_hub(tmp_path / "cache") as hub:
        hub.push_directory("org/tiny", tiny)
        hub.may_download.clear()
        models = {"here": on_vllm(tiny), "there": on_vllm("org/tiny")}
        models |= {"typo": on_vllm("org/tinny"), "elsewhere": on_vllm(tmp_path / "missing")}
        profiles = await lone_launcher(models, **hub.env).profiles()
    assert (profiles["here"].kind, profiles["here"].max_model_len) == (ModelKind.GENERATE, 512)
    assert profiles["here"].weight_bytes > 0
    assert profiles["there"] == profiles["here"]
    assert profiles["typo"] == profiles["elsewhere"] == UNKNOWN
    assert {profile.engine for profile in profiles.values()} == {"vllm"}
    assert not (tmp_path / "cache").exists()


async def test_a_cached_snapshot_answers_only_if_it_has_the_weights(lone_launcher, tiny, tmp_path):
    async with model_hub(tmp_path / "cache") as hub:
        commit = hub.push_directory("org/tiny", tiny)
        repository = tmp_path / "cache/models--org--tiny"
        snapshot = repository / "snapshots" / commit
        shutil.copytree(tiny, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        from_hub = await lone_launcher({"m": on_vllm("org/tiny")}, **hub.env).profiles()
        assert from_hub["m"].weight_bytes > 0
        shutil.copytree(tiny, snapshot, dirs_exist_ok=True)
        hub.push("org/tiny", "other weights")
        assert await lone_launcher({"m": on_vllm("org/tiny")}, **hub.env).profiles() == from_hub


@pytest.fixture
def slow_hub(monkeypatch):
    """Make look-ups wait for an event. Return that, and the list of the names looked up."""
    may_answer, asked = threading.Event(), []

    def look_up(name, args, env):
        asked.append(name)
        may_answer.wait()
        return ModelSummary(configs={"name": name})

    monkeypatch.setattr(summary, "look_up", look_up)
    yield may_answer, asked
    may_answer.set()


async def test_a_look_up_that_is_too_late_for_one_call_answers_the_next(slow_hub, tiny, tmp_path):
    may_answer, asked = slow_hub
    models = {"here": on_vllm(tiny), "a": on_vllm("org/slow"), "b": on_vllm("org/slow")}
    models |= {"own": instant(model="org/own"), "any": {"command": "serve ${PORT} ${MODEL}"}}
    models["any"]["model"] = "org/any"
    configs = Config.model_validate({"models": models}).models
    with closing(SummaryReader(LocalFiles(tmp_path, {"HOME": str(tmp_path)}))) as reader:
        first = await reader.read(configs, wait_s=0.01)
        assert first["here"].settings()["model_type"] == "llama"
        assert first["a"] == ModelSummary()
        may_answer.set()
        second = await reader.read(configs)
    assert second["a"].configs == second["b"].configs == {"name": "org/slow"}
    assert asked == ["org/slow"]  # Nor was the hub asked about an engine or a command of a user's.


async def test_a_model_that_its_driver_fails_to_size_is_unknown(lone_launcher, tiny, monkeypatch):
    monkeypatch.setattr(VLLM, "profile", lambda *_: 1 / 0)
    assert await lone_launcher({"m": on_vllm(tiny)}).profiles() == {"m": UNKNOWN}
