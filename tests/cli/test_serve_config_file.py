"""`fma serve` follows its config file, however that is saved. These run a real controller."""

import asyncio
import os
from contextlib import asynccontextmanager
from functools import partial

import pytest
import yaml

from fma_ray import FmaError
from fma_ray.cli import serve_config_file
from fma_ray.cli.serve_config_file import ConfigFile, ConfigFileFollower
from fma_ray.cli.serve_file_saves import read_version
from fma_ray.config import load
from fma_ray.state import applied
from testkit.doubles.projection import project
from testkit.stack import eventually, instant, stack


def text_of(*names, **models):
    return yaml.safe_dump({"models": {name: instant() for name in names} | models})


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    waits_s = {"POLL_S": 0.01, "QUIET_S": 0.03, "REMOVAL_QUIET_S": 0.06, "RETRY_S": 0.05}
    for name, seconds in (waits_s | {"OPEN_NOTE_S": 0.2, "_CONTROLLER_POLL_S": 0.05}).items():
        monkeypatch.setattr(serve_config_file, name, seconds)


class Served:
    """A running stack, and the controller as its follower sees it."""

    def __init__(self, running):
        self.stack = running
        self.applies = []  # The names of the models of each apply.
        self.reports = []

    async def apply(self, new, dry_run):
        self.applies.append(sorted(new.models))
        return await self.stack.controller.admin.apply(new, dry_run)

    async def report_config_file(self, report):
        self.reports.append(report)
        await self.stack.controller.config_file.report_config_file(report)

    async def knows_config_file(self):
        return await self.stack.controller.config_file.knows_config_file()

    async def notes(self):
        return "\n".join((await self.stack.controller.admin.status()).notes)

    async def until_note(self, text):
        async def found():
            return text in (notes := await self.notes()) and notes

        return await eventually(found)

    async def until_serves(self, *names):
        async def serves():
            return sorted(await self.stack.states()) == sorted(names) and not await self.notes()

        await eventually(serves)


@asynccontextmanager
async def serving(path, *, watch=True, while_starting=lambda: None, store=None):
    version, config = read_version(path), load(path)
    reload = partial(load, path, env=dict(os.environ))
    file = ConfigFile(path=path, version=version, config=config, load=reload, watch=watch)
    applied.resume(path.parent / "state", config, path)
    while_starting()
    async with stack(path.parent, config.model_dump()["models"], store=store) as running:
        served = Served(running)
        follower = asyncio.create_task(ConfigFileFollower(file, path.parent / "state").run(served))
        try:
            yield served
        finally:
            follower.cancel()
            await asyncio.wait([follower])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "c.yaml").write_text(text_of("a", "b"))
    return tmp_path / "c.yaml"


def in_place(path, text):
    path.write_text(text)


def rename_over(path, text):
    path.with_suffix(".tmp").write_text(text)
    path.with_suffix(".tmp").replace(path)


def as_vim(path, text):
    backup = path.rename(f"{path}~")
    path.write_text(text)
    backup.unlink()


def keeping_size_and_time(path, text):
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def as_a_kubelet(path, text):
    project(path.parent, {path.name: text})


async def test_each_way_of_saving_is_applied_once(path, capsys):
    saves = [in_place, rename_over, as_vim, keeping_size_and_time, as_a_kubelet, as_a_kubelet]
    async with serving(path) as served:
        for save, name in zip(saves, "cdefgh", strict=True):
            save(path, text_of("a", name))
            await served.until_serves("a", name)
        assert served.applies == [["a", name] for name in "cdefgh"]
    assert "Applying it...\n+ c\n    none\n- b (" in capsys.readouterr().err


async def test_a_missing_file_changes_nothing_and_is_followed_when_it_is_back(path):
    async with serving(path) as served:
        path.unlink()
        await served.until_note("No such file")
        path.write_text(text_of("a", "b", "c"))
        await served.until_serves("a", "b", "c")
        assert len(served.applies) == 1


async def test_a_valid_half_is_not_applied_while_its_writer_has_the_file_open(path):
    whole, half = text_of("a", "b", "c"), text_of("a")
    async with serving(path) as served:
        with path.open("w") as file:
            file.write(half)
            file.flush()
            await served.until_note("still open for writing")
            file.write(whole.removeprefix(half))
        await served.until_serves("a", "b", "c")
        assert served.applies == [["a", "b", "c"]]


@pytest.mark.parametrize("cut_before", ["  b:", "    priority", "0\n  b:"])
async def test_a_file_that_lacks_something_gets_time_to_be_completed(path, monkeypatch, cut_before):
    monkeypatch.setattr(serve_config_file, "REMOVAL_QUIET_S", 3600)
    loaded = asyncio.Event()
    decide = serve_config_file._lacks_something
    monkeypatch.setattr(
        serve_config_file, "_lacks_something", lambda *both: loaded.set() or decide(*both)
    )
    whole = text_of("b", a=instant(priority=10))
    path.write_text(whole)
    async with serving(path) as served:
        path.write_text(whole[: whole.index(cut_before)])
        await loaded.wait()
        path.write_text(text_of("b", "c", a=instant(priority=10)))
        await served.until_serves("a", "b", "c")
        assert served.applies == [["a", "b", "c"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "is not valid"),
        (text_of("a") + "  - b\n", "c.yaml:5: not valid YAML"),
        (text_of(a=instant(priorty=1)), "priorty"),
        (text_of(a=instant(env={"X": "${UNSET}"})), "the variable UNSET is not set"),
        (text_of(a="/no/such/directory"), "there is no directory"),
        (text_of("a") + "budgets: {sleepers_per_gpu: 1}", "Only models can change without"),
    ],
    ids=["empty", "syntax", "key", "variable", "refused", "setting"],
)
async def test_a_bad_edit_changes_nothing_and_is_shown_until_it_is_mended(
    path, capsys, text, expected
):
    async with serving(path) as served:
        path.write_text(text)
        assert str(path) in await served.until_note(expected)
        assert capsys.readouterr().err.count(expected) == 1
        await served.stack.restart_controller()
        await served.until_note(expected)
        assert list(await served.stack.states()) == ["a", "b"]
        path.write_text(text_of("a", "b"))
        await served.until_serves("a", "b")


async def test_a_save_supersedes_a_running_apply_but_a_bad_one_does_not(path, capsys):
    async with serving(path) as served:
        pid = (await served.stack.ask("a")).json()["pid"]
        path.write_text(text_of("b", a=instant(args="--hang-in start")))

        async def is_rolling_out():
            return (await served.stack.controller.admin.status()).rollout

        await eventually(is_rolling_out)
        path.write_text(text_of(a="/no/such/directory"))
        await served.until_note("there is no directory")
        assert await is_rolling_out()
        path.write_text(text_of("a", "b", "c"))
        await served.until_serves("a", "b", "c")
        assert (await served.stack.ask("a")).json()["pid"] == pid
    assert "superseded" not in capsys.readouterr().err


async def test_a_save_during_start_up_is_applied_with_the_variables_of_the_start(path, monkeypatch):
    def edit():
        path.write_text(text_of("a", "b", c=instant(aliases="${ALIAS}")))
        monkeypatch.delenv("ALIAS")

    monkeypatch.setenv("ALIAS", "sea")
    async with serving(path, while_starting=edit) as served:
        await served.until_serves("a", "b", "c")
        assert "sea" in served.stack.controller.registry.current.names


async def test_the_later_of_an_edit_and_an_apply_wins_and_comments_are_no_edit(path):
    async with serving(path) as served:
        assert (await served.stack.apply({"a": instant(), "x": instant()})).is_success
        await served.until_note("it adds b; removes x")
        path.write_text("models: [")
        await served.until_note("not valid")
        path.write_text("# A comment.\n" + text_of("b", "a"))
        await served.until_note("it adds b; removes x")
        assert served.applies == []
        path.write_text(text_of("a", "c"))
        await served.until_serves("a", "c")


class Disk:
    """A RecordStore that writes the state directory, as the one on Ray does."""

    def __init__(self, directory):
        self.directory = directory
        self.before_save = lambda: None

    async def save(self, record):
        self.before_save()
        applied.save(self.directory, record.config.models, record.weights)


async def test_an_apply_that_could_not_be_saved_is_tried_again(path):
    def fail():
        raise FmaError("unavailable", "The disk is full.")

    disk = Disk(path.parent / "state")
    async with serving(path, store=disk) as served:
        disk.before_save = fail
        path.write_text(text_of("a", "b", "c"))
        await served.until_note("The disk is full.")
        disk.before_save = lambda: None
        await served.until_serves("a", "b", "c")


async def test_a_restart_serves_an_edit_that_was_saved_while_the_one_before_was_applied(
    path, monkeypatch
):
    def edit_again():
        monkeypatch.setattr(serve_config_file, "QUIET_S", 3600)
        path.write_text(text_of("d"))

    disk = Disk(path.parent / "state")
    async with serving(path, store=disk) as served:
        disk.before_save = edit_again
        path.write_text(text_of("a", "b", "c"))

        async def has_ended():
            last = served.reports[-1:]
            return last and "c" in last[0].config.models and not last[0].is_being_applied

        await eventually(has_ended)
    resumed = applied.resume(disk.directory, load(path), path)
    assert (list(resumed.config.models), resumed.notes) == (["d"], [])


async def test_without_watch_the_status_says_how_the_file_differs(path):
    async with serving(path, watch=False) as served:
        path.write_text(text_of("c", a=instant(priority=1)))
        assert await served.until_note("differs") == (
            f"The config file {path} differs from what is served: it adds c; changes a; "
            f"removes b. To serve it, run: fma apply {path}"
        )
        assert (await served.stack.apply({"a": instant(priority=1), "c": instant()})).is_success
        assert await served.notes() == ""
        path.write_text(text_of("a") + "cors_origins: ['*']")
        await served.until_note("Only models can change without a restart")
        path.write_text("models: [")
        await served.until_note("not valid YAML")
        path.write_text("# A comment.\n" + text_of("c", a=instant(priority=1)))
        await served.until_serves("a", "c")
        assert served.applies == []
