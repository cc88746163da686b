"""What was applied outlives a restart, a change to the file, and a kill during a write."""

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
from fma_ray.protocol.revision import WeightsId
from fma_ray.state import applied, directory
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
WRITE_FOR_EVER = """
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
def file(tmp_path):
    (tmp_path / "c.yaml").write_text("models: {a: org/a}")
    return tmp_path / "c.yaml"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(file, folder):
    return lambda: applied.resume(folder, load(file), file)


@pytest.fixture
def added(start, folder):
    assert start().notes == []
    models = from_mapping({"models": ADDED}).models
    applied.save(folder, models, {})
    return models


def test_every_restart_resumes_what_was_applied(start, added):
    for _ in range(2):
        resumed = start()
        assert resumed.config.models == added
        assert "Resuming the models of the last `fma apply`" in resumed.notes[0]


def test_a_file_that_has_changed_wins_and_the_applied_config_is_kept(start, added, file, folder):
    file.write_text("models: {c: org/c}")
    resumed = start()
    [kept] = folder.glob("applied-*.yaml")
    assert (list(resumed.config.models), str(kept) in resumed.notes[0]) == (["c"], True)
    assert load(kept).models == added
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert start().notes == []


def test_the_usual_edit_apply_and_restart_says_nothing(start, file, folder):
    start()
    file.write_text("models: {c: org/c}")
    applied.save(folder, load(file).models, {})
    assert (start().config, start().notes) == (load(file), [])


def test_what_counts_is_the_file_as_it_was_at_the_last_apply(start, file, folder):
    start()
    file.write_text("models: {c: org/c}")
    applied.save(folder, load(file).models, {})
    applied.save(folder, models := from_mapping({"models": ADDED}).models, {})
    assert start().config.models == models


def test_a_rollback_to_the_models_of_the_last_start_survives_a_restart(start, file, folder):
    first = start().config.models
    file.write_text("models: {c: org/c}")
    applied.save(folder, load(file).models, {})
    applied.save(folder, first, {})
    assert start().config.models == first


@pytest.mark.parametrize("added", [{}, {"b": "org/b"}])
def test_a_model_that_is_as_in_the_file_gets_its_variables_new_values(
    start, file, folder, monkeypatch, added
):
    start()
    file.write_text("models: {a: {model: org/a, env: {HF_TOKEN: '${TOKEN}'}}}")
    monkeypatch.setenv("TOKEN", "first")
    applied.save(
        folder, from_mapping({"models": {"a": "org/x"} | added}).models | load(file).models, {}
    )
    for value in ("second", "third"):
        monkeypatch.setenv("TOKEN", value)
        models = start().config.models
        assert (list(models), models["a"].env) == (["a", *added], {"HF_TOKEN": value})


def test_a_restart_keeps_a_hub_commit_while_the_model_names_the_same_branch(start, file, folder):
    weights = {"a": WeightsId(commit="1" * 40)}
    applied.save(folder, start().config.models, weights)
    file.write_text("models: {a: {model: org/a, args: --max-model-len 8}}")
    assert start().weights == weights
    file.write_text("models: {a: org/a@v2}")
    assert start().weights == {}


@pytest.mark.parametrize(
    ("model", "commit"), [("./f", ""), ("{model: org/a, args: --tokenizer ./f}", "1" * 40)]
)
def test_a_restart_says_when_local_files_have_changed(start, file, folder, tmp_path, model, commit):
    (tmp_path / "f").mkdir()
    file.write_text(f"models: {{a: {model}}}")
    models = start().config.models
    weights = {"a": replace(LocalFiles(tmp_path, {}).identify(models["a"]), commit=commit)}
    applied.save(folder, models, weights)
    resumed = start()
    assert (resumed.notes, resumed.weights) == ([], weights)
    (tmp_path / "f/tokenizer.json").touch()
    assert start().notes == ["The files of a have changed. The new ones are served."]


def test_a_restart_keeps_a_links_earlier_target(start, file, folder, tmp_path):
    for name in "12":
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(name)
    (link := tmp_path / "current").symlink_to("1")
    file.write_text("models: {a: ./current}")
    models = start().config.models
    applied.save(folder, models, weights := {"a": LocalFiles(tmp_path, {}).identify(models["a"])})
    link.unlink()
    link.symlink_to("2")
    for resumed in (start(), start()):
        assert (resumed.weights, "link to a has moved" in resumed.notes[0]) == (weights, True)


def test_a_kill_in_the_middle_of_a_write_leaves_one_whole_config(start, folder):
    start()
    journal, torn = folder / f"{applied.DATABASE}-journal", 0
    while torn < 2:
        command = [sys.executable, "-c", WRITE_FOR_EVER, folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            wait_for(journal.exists)
            writer.kill()
        torn += journal.exists()
        [(name, model)] = start().config.models.items()
        assert (model.model, model.env["X"] == name * 10**7) == (f"org/{name}", True)


def test_the_first_format_opens(start, file, folder):
    """As this format's first release wrote it. Its digests must come out the same for ever."""
    folder.mkdir()
    with closing(sqlite3.connect(folder / applied.DATABASE)) as database, database:
        database.executescript((Path(__file__).parent / "format-1.sql").read_text())
    resumed = start()
    assert resumed.config.models == from_mapping({"models": ADDED}).models
    assert resumed.weights == {"b": WeightsId(commit="1" * 40)}


def test_a_later_format_or_a_damaged_file_is_named_and_left_alone(start, added, folder):
    path = folder / applied.DATABASE
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    for content, said in [(path.read_bytes(), "has format 99"), (b"text" * 100, "is damaged")]:
        path.write_bytes(content)
        with pytest.raises(FmaError, match=said):
            start()
        assert path.read_bytes() == content


def test_two_servers_never_share_a_directory(folder):
    with directory.claimed(folder, is_default=True) as first:
        assert stat.S_IMODE(first.stat().st_mode) == 0o700
        with directory.claimed(folder, is_default=True) as second:
            assert (first.name, second.name) == ("state", "state-2")
        with pytest.raises(FmaError, match="Another `fma serve` uses"):
            directory.claimed(folder, is_default=False).__enter__()


def test_a_directory_that_cannot_be_made_names_the_option(file):
    with pytest.raises(FmaError, match=r"Not a directory\. Name another with --state-dir"):
        directory.claimed(file / "state", is_default=True).__enter__()
