"""The applied models survive a restart, a change to the file, and a kill during a write."""

import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from fma_ray import FmaError
from fma_ray.config import from_mapping, load
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.protocol.adapters import AdapterPin
from fma_ray.protocol.revision import WeightsId
from fma_ray.state import applied, database
from testkit.processes import wait_for

ADDED = {
    "a": "org/a",
    "b": {
        "model": "org/b",
        "gpu": "20GiB",
        "aliases": ["yes", "1.10"],
        "args": ["--chat-template", "# $${x} 'y'\n", "--hf-overrides", '{"a": [1, 2]}'],
        "env": {"TOKEN": "$${NOT_A_VARIABLE}"},
        "replicas": {"min": 1, "max": 2},
        "idle_sleep": "5m",
    },
}
WRITE_FOREVER = """
import sys
from pathlib import Path
from fma_ray.config import ModelConfig
from fma_ray.state import applied

large = {name: ModelConfig(model=f"org/{name}", env={"X": name * 10**7}) for name in "ab"}
while True:
    for name, model in large.items():
        applied.save(Path(sys.argv[1]), {name: model}, {})
        print(flush=True)
"""


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "c.yaml").write_text("models: {a: org/a}")
    return tmp_path / "c.yaml"


@pytest.fixture
def state_directory(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(config_file, state_directory):
    """Give a function that does what `fma serve` does with its state when it starts."""
    return lambda: applied.resume(state_directory, load(config_file), config_file)


@pytest.fixture
def added(start, state_directory):
    """Start once, then apply the models in ADDED, and give those."""
    assert start().notes == []
    models = from_mapping({"models": ADDED}).models
    applied.save(state_directory, models, {})
    return models


def test_every_restart_resumes_what_was_applied(start, added):
    for _ in range(2):
        resumed = start()
        assert resumed.config.models == added
        assert "Resuming the models of the last `fma apply`" in resumed.notes[0]


def test_a_file_that_has_changed_wins_and_the_applied_config_is_kept(
    start, added, config_file, state_directory
):
    config_file.write_text("models: {c: org/c}")
    resumed = start()
    [kept] = state_directory.glob("applied-*.yaml")
    assert list(resumed.config.models) == ["c"]
    assert str(kept) in resumed.notes[0]
    assert load(kept).models == added
    assert {stat.S_IMODE(path.stat().st_mode) for path in state_directory.iterdir()} == {0o600}
    assert start().notes == []


def test_an_edit_of_comments_and_layout_is_no_change(start, added, config_file):
    config_file.write_bytes(b"\xef\xbb\xbf# Ours.\r\n---\r\nmodels:\r\n  a: 'org/a'  # One.\r\n")
    assert start().config.models == added


def test_a_kept_config_keeps_presets_and_commands_as_they_were(start, config_file, state_directory):
    start()
    presets = {"terse": {"stop": ["1e3", "0o7", "tRUE", "-.5"], "seed": 1, "top_p": 0.5}}
    model = {"command": "server ${PORT} $${TEXT}", "args": "${MODEL}", "model": "org/b"}
    models = from_mapping({"models": {"b": model | {"presets": presets}}}).models
    applied.save(state_directory, models, {})
    config_file.write_text("models: {c: org/c}")
    start()
    [kept] = state_directory.glob("applied-*.yaml")
    assert load(kept).models["b"].presets == presets
    assert load(kept).models == models


def test_the_usual_edit_apply_and_restart_says_nothing(start, config_file, state_directory):
    start()
    config_file.write_text("models: {c: org/c}")
    applied.save(state_directory, load(config_file).models, {})
    assert (start().config, start().notes) == (load(config_file), [])


def test_the_file_is_compared_with_how_it_was_at_the_last_apply(
    start, config_file, state_directory
):
    start()
    config_file.write_text("models: {c: org/c}")
    applied.save(state_directory, load(config_file).models, {})
    models = from_mapping({"models": ADDED}).models
    applied.save(state_directory, models, {})
    assert start().config.models == models


def test_a_rollback_to_the_models_of_the_last_start_survives_a_restart(
    start, config_file, state_directory
):
    first = start().config.models
    config_file.write_text("models: {c: org/c}")
    applied.save(state_directory, load(config_file).models, {})
    applied.save(state_directory, first, {})
    assert start().config.models == first


@pytest.mark.parametrize("other_models", [{}, {"b": "org/b"}])
def test_a_model_that_is_as_in_the_file_gets_its_variables_new_values(
    start, config_file, state_directory, monkeypatch, other_models
):
    start()
    config_file.write_text("models: {a: {model: org/a, env: {HF_TOKEN: '${TOKEN}'}}}")
    monkeypatch.setenv("TOKEN", "first")
    others = from_mapping({"models": {"a": "org/x"} | other_models}).models
    applied.save(state_directory, others | load(config_file).models, {})
    for value in ("second", "third"):
        monkeypatch.setenv("TOKEN", value)
        models = start().config.models
        assert (list(models), models["a"].env) == (["a", *other_models], {"HF_TOKEN": value})


def test_a_restart_keeps_a_hub_commit_while_the_model_names_the_same_branch(
    start, config_file, state_directory
):
    weights = {"a": WeightsId(commit="1" * 40)}
    applied.save(state_directory, start().config.models, weights)
    config_file.write_text("models: {a: {model: org/a, args: --max-model-len 8}}")
    assert start().weights == weights
    config_file.write_text("models: {a: org/a@v2}")
    assert start().weights == {}


@pytest.mark.parametrize(
    ("model", "commit"), [("./f", ""), ("{model: org/a, args: --tokenizer ./f}", "1" * 40)]
)
def test_a_restart_says_when_local_files_have_changed(
    start, config_file, state_directory, tmp_path, model, commit
):
    (tmp_path / "f").mkdir()
    config_file.write_text(f"models: {{a: {model}}}")
    models = start().config.models
    weights = {"a": replace(LocalFiles(tmp_path, {}).identify(models["a"]), commit=commit)}
    applied.save(state_directory, models, weights)
    resumed = start()
    assert (resumed.notes, resumed.weights) == ([], weights)
    (tmp_path / "f/tokenizer.json").touch()
    assert start().notes == ["The files of a have changed. The new ones are served."]


def test_a_restart_keeps_a_links_earlier_target(start, config_file, state_directory, tmp_path):
    for name in "12":
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(name)
    link = tmp_path / "current"
    link.symlink_to("1")
    config_file.write_text("models: {a: ./current}")
    models = start().config.models
    weights = {"a": LocalFiles(tmp_path, {}).identify(models["a"])}
    applied.save(state_directory, models, weights)
    link.unlink()
    link.symlink_to("2")
    for resumed in (start(), start()):
        assert resumed.weights == weights
        assert "link to a has a new target" in resumed.notes[0]


def test_a_kill_in_the_middle_of_a_write_leaves_one_whole_config(start, state_directory):
    start()
    journal = state_directory / f"{database.FILE_NAME}-journal"  # It exists only during a write.
    interrupted_writes = 0
    while interrupted_writes < 2:
        command = [sys.executable, "-c", WRITE_FOREVER, state_directory]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            wait_for(journal.exists)
            writer.kill()
        if journal.exists():
            interrupted_writes += 1
        [(name, model)] = start().config.models.items()
        assert model.model == f"org/{name}"
        # Comparing the strings themselves would make pytest print ten megabytes on a failure.
        assert (len(model.env["X"]), set(model.env["X"])) == (10**7, {name})


def restore_first_format(state_directory):
    state_directory.mkdir()
    with closing(sqlite3.connect(state_directory / database.FILE_NAME)) as connection, connection:
        connection.executescript((Path(__file__).parent / "format-1.sql").read_text())


def test_the_first_format_opens(start, config_file, state_directory):
    """The dump is as the first release wrote it, so its digests must never change."""
    restore_first_format(state_directory)
    resumed = start()
    assert resumed.config.models == from_mapping({"models": ADDED}).models
    assert resumed.weights == {"b": WeightsId(commit="1" * 40)}


def test_the_first_format_does_not_bring_back_its_default_drain_timeout(start, state_directory):
    restore_first_format(state_directory)
    assert [model.drain_timeout for model in start().config.models.values()] == [None, None]


def test_an_applied_drain_timeout_of_2_minutes_survives_a_restart(start, state_directory):
    start()
    models = from_mapping({"models": {"a": {"model": "org/a", "drain_timeout": "2m"}}}).models
    applied.save(state_directory, models, {})
    assert start().config.models["a"].drain_timeout == 120


def test_a_later_format_or_a_damaged_file_is_named_and_left_alone(start, added, state_directory):
    path = state_directory / database.FILE_NAME
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    for content, expected in [(path.read_bytes(), "has format 99"), (b"text" * 100, "is damaged")]:
        path.write_bytes(content)
        with pytest.raises(FmaError, match=expected):
            start()
        assert path.read_bytes() == content


def test_a_restart_keeps_adapters_commits_and_links_but_no_lora_rank(
    start, config_file, state_directory, tmp_path
):
    for name in ("1", "2", "plain"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_model.safetensors").write_text(name)
    link = tmp_path / "current"
    link.symlink_to("1")
    sources = {"hub": "org/x", "moved": "org/y", "link": "./current", "plain": "./plain"}
    config_file.write_text(f"models: {{a: {{model: org/a, adapters: {sources}}}}}")
    files = LocalFiles(tmp_path, {})
    pins = {
        name: AdapterPin(
            source=source,
            weights=files.identify_directory(files.resolve(source))
            if source.startswith(".")
            else WeightsId(commit="1" * 40),
        )
        for name, source in sources.items()
    }
    weights = WeightsId(commit="1" * 40, lora_rank=8)
    applied.save(state_directory, start().config.models, {"a": weights}, {"a": pins})
    link.unlink()
    link.symlink_to("2")
    config_file.write_text(config_file.read_text().replace("org/y", "org/y@v2"))
    resumed = start()
    assert resumed.adapters == {"a": {"hub": pins["hub"], "link": pins["link"]}}
    assert resumed.weights == {"a": replace(weights, lora_rank=None)}
