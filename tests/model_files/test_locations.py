"""A model is found in a local directory, or in the hub cache that its engine would use."""

import pytest

from fma_ray.config import ModelConfig
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.model_files.locations import find_model, make_absolute

COMMIT = "1" * 40


def add_to_cache(cache):
    """Put `org/m` in a hub cache, with the branches `main` and `v2`. Return its snapshot."""
    repository = cache / "models--org--m"
    snapshot = repository / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    for branch in ("main", "v2"):
        (repository / "refs" / branch).write_text(COMMIT)
    return snapshot


@pytest.mark.parametrize(
    ("variable", "cache"),
    [
        ("HF_HUB_CACHE", "."),
        ("HUGGINGFACE_HUB_CACHE", "."),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_the_cache_is_that_of_the_given_environment(tmp_path, variable, cache):
    snapshot = add_to_cache(tmp_path / cache)
    assert find_model("org/m", [], tmp_path, {variable: str(tmp_path)}) == snapshot


def test_a_models_own_variables_say_where_its_files_are(tmp_path):
    snapshot = add_to_cache(tmp_path / "own/hub")
    files = LocalFiles(tmp_path, {"HOME": str(tmp_path), "HF_HOME": "/cache/huggingface"})
    assert files.find_model(ModelConfig(model="org/m")) is None
    assert files.find_model(ModelConfig(model="org/m", env={"HF_HOME": "~/own"})) == snapshot


@pytest.mark.parametrize("revision", ["v2", COMMIT])
def test_a_cached_revision_is_found(tmp_path, revision):
    snapshot = add_to_cache(tmp_path)
    env = {"HF_HUB_CACHE": str(tmp_path)}
    assert find_model("org/m", ["--revision", revision], tmp_path, env) == snapshot


@pytest.mark.parametrize(
    ("model", "args"),
    [("org/m", ["--revision", "v3"]), ("org/other", []), ("./absent", []), ("s3://b/m", [])],
)
def test_what_is_not_on_this_machine_is_not_found(tmp_path, model, args):
    add_to_cache(tmp_path)
    assert find_model(model, args, tmp_path, {"HF_HUB_CACHE": str(tmp_path)}) is None


def test_a_directory_takes_precedence_over_a_hub_name(tmp_path):
    add_to_cache(tmp_path)
    (tmp_path / "org/m").mkdir(parents=True)
    assert find_model("org/m", [], tmp_path, {"HF_HUB_CACHE": str(tmp_path)}) == tmp_path / "org/m"
    assert make_absolute("org/m", tmp_path) == str(tmp_path / "org/m")


@pytest.mark.parametrize("model", ["org/m", "~/m", "/absent/m"])
def test_only_a_relative_path_is_made_absolute(tmp_path, model):
    assert make_absolute(model, tmp_path) == model
