"""Progress lines follow the server's status, and are safe to print on a terminal."""

import io

from rich.console import Console

from fma_ray.cli.progress import ProgressDisplay, model_activity
from fma_ray.status import (
    DeviceStatus,
    DownloadStatus,
    EngineStatus,
    KeptImageStatus,
    LauncherStatus,
    ModelStatus,
    Status,
)


def downloading(error=None):
    """Return a status in which the model `a` is a quarter downloaded."""
    download = DownloadStatus(model="a", done_bytes=2**30, total_bytes=2**32)
    launcher = LauncherStatus(id="l", node="n", devices=[], engines=[], downloads=[download])
    model = ModelStatus(name="a", aliases=[], state="downloading", waiting=1, error=error)
    return Status(ready=True, models=[model], launchers=[launcher], notes=[])


def printed(*statuses):
    console = Console(file=io.StringIO(), markup=False)
    with ProgressDisplay(console) as display:
        for status in statuses:
            display.show(status)
    return console.file.getvalue()


def test_a_download_is_shown_with_a_bar():
    assert "a: downloading [#####...............] 1.0 GiB of 4.0 GiB" in printed(downloading())


def test_a_command_shows_the_requests_that_its_model_has_to_finish_or_has_paused():
    engine = EngineStatus(id="e", model="a", state="draining", devices=[], state_s=9, in_flight=1)
    launcher = LauncherStatus(id="l", node="n", devices=[], engines=[engine], downloads=[])
    models = [
        ModelStatus(name="a", aliases=[], state="draining", waiting=0),
        ModelStatus(name="b", aliases=[], state="asleep", waiting=0, paused=2, why_waiting="of a"),
    ]
    status = Status(ready=True, models=models, launchers=[launcher], notes=[])
    assert [*model_activity(status, "a").values()] == ["a: draining (9 s)  1 request to finish"]
    assert [*model_activity(status, "b").values()] == ["b: 2 requests paused, because of a"]


def test_a_milestone_is_printed_once():
    assert (
        printed(downloading(error="a failed"), downloading(error="a failed")).count("failed") == 1
    )


def test_each_model_of_a_shared_engine_is_reported_asleep_once():
    def status(model, state, *kept):
        images = [KeptImageStatus(model=name, tier="host", image_bytes=1) for name in kept]
        engine = EngineStatus(
            id="e", model=model, state=state, devices=["c"], state_s=0, kept=images
        )
        slot = DeviceStatus(id="c", kind="cpu", index=0, name="CPU", memory_bytes=0, portion=1)
        launcher = LauncherStatus(id="l", node="n", devices=[slot], engines=[engine], downloads=[])
        return Status(ready=False, models=[], launchers=[launcher], notes=[])

    output = printed(status("a", "asleep"), status("b", "awake", "a"), status("c", "asleep", *"ab"))
    assert output.splitlines()[1:] == [
        "a: asleep",
        "b: awake on CPU slot 0",
        "b: asleep",
        "c: asleep",
    ]


def test_a_command_for_an_adapter_or_a_preset_shows_what_its_model_is_doing():
    status = downloading()
    status.models[0].adapters, status.models[0].presets = ["sql"], ["fast"]
    assert model_activity(status, "sql") == model_activity(status, "fast") != {}
    assert model_activity(status, "other") == {}


def test_control_codes_are_kept_off_the_terminal():
    output = printed(downloading(error="\x1b]0;title"))
    assert "]0;title" in output
    assert "\x1b" not in output
