"""`fma status` shows where each engine is, what sleepers hold, and why requests wait."""

import io

import pytest
from rich.console import Console

from fma_ray.cli.report import render
from fma_ray.cli.terminal import out
from fma_ray.status import (
    DeviceStatus,
    EngineStatus,
    GatewayStatus,
    KeptImageStatus,
    LauncherStatus,
    ModelStatus,
    Status,
)

GIB = 2**30


def rendered(status):
    """Return the lines that are not blank, with single spaces between their words."""
    console = Console(file=io.StringIO(), width=200)
    console.print(render(status))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines() if line.strip()]


def test_a_status_with_an_awake_a_sleeping_and_a_stopped_model():
    gpu = DeviceStatus(id="g", kind="gpu", index=0, name="L4", memory_bytes=24 * GIB, portion=1)
    on_the_gpu = {"devices": ["g"], "state_s": 9}
    awake = EngineStatus(
        id="e1",
        model="a",
        state="awake",
        share=0.5,
        pinned=True,
        pid=11,
        in_flight=3,
        start="hot",
        start_s=0.3,
        **on_the_gpu,
    )
    asleep = EngineStatus(
        id="e2", model="b", state="asleep", pid=12, tier="host", residue_bytes=GIB, **on_the_gpu
    )
    launcher = LauncherStatus(
        id="l",
        node="n",
        devices=[gpu],
        engines=[awake, asleep],
        downloads=[],
        host_bytes=4 * GIB,
        host_budget_bytes=64 * GIB,
    )
    models = [
        ModelStatus(name="a", aliases=[], state="awake", waiting=0),
        ModelStatus(
            name="b", aliases=[], state="asleep", waiting=2, waited_s=4, why_waiting="a is busy"
        ),
        ModelStatus(name="c", aliases=[], state="stopped", waiting=0),
    ]
    assert rendered(Status(ready=True, models=models, launchers=[launcher], notes=[])) == [
        "Launcher l manages GPU 0: L4, 24.0 GiB. "
        "Sleepers use 4.0 GiB of host memory (limit 64.0 GiB).",
        "MODEL STATE DEVICE ACTIVE WAITING PID DETAIL",
        "a awake GPU 0 (0.5 of it) 3 0 11 hot start in 300 ms, pinned",
        "b asleep GPU 0 2 12 weights in host memory, keeps 1.0 GiB on the GPU",
        "c stopped 0",
        "2 requests are waiting for b (4 s so far): a is busy.",
    ]


@pytest.mark.parametrize(
    ("waiting", "notice"),
    [
        (0, "2 requests are paused on a (7 s so far): b is busy."),
        (
            1,
            "1 request is waiting for a (3 s so far), and 2 requests are paused on a (7 s so far): "
            "b is busy.",
        ),
    ],
)
def test_paused_requests_are_shown_apart_from_active_and_waiting_ones(waiting, notice):
    slot = DeviceStatus(id="c", kind="cpu", index=0, name="CPU", memory_bytes=0, portion=1)
    sleeper = EngineStatus(
        id="e", model="a", state="asleep", devices=["c"], state_s=7, pid=11, in_flight=0, paused=2
    )
    launcher = LauncherStatus(id="l", node="n", devices=[slot], engines=[sleeper], downloads=[])
    held_up = {"waited_s": 3, "paused": 2, "paused_s": 7, "why_waiting": "b is busy"}
    model = ModelStatus(name="a", aliases=[], state="asleep", waiting=waiting, **held_up)
    lines = rendered(Status(ready=True, models=[model], launchers=[launcher], notes=[]))
    assert lines[2:] == [f"a asleep CPU slot 0 0 {waiting} 11 2 requests paused", notice]


def test_each_model_of_a_shared_engine_has_one_row_however_many_adapters_it_has():
    slot = DeviceStatus(id="c", kind="cpu", index=0, name="CPU", memory_bytes=0, portion=1)
    engine = EngineStatus(
        id="e",
        model="a",
        state="awake",
        devices=["c"],
        state_s=7,
        pid=11,
        in_flight=1,
        kept=[
            KeptImageStatus(model="b", tier="host", image_bytes=GIB),
            KeptImageStatus(model="[c]", tier="disk", image_bytes=GIB),
        ],
        loaded_adapters=["lora-0", "lora-1"],
    )
    launcher = LauncherStatus(id="l", node="n", devices=[slot], engines=[engine], downloads=[])
    adapters = [f"lora-{number}" for number in range(1000)]
    models = [
        ModelStatus(name="a", aliases=[], state="awake", waiting=0, adapters=adapters),
        ModelStatus(name="b", aliases=[], state="asleep", waiting=0, presets=["fast"]),
        ModelStatus(name="[c]", aliases=[], state="asleep", waiting=0),
        ModelStatus(name="d", aliases=[], state="stopped", waiting=0, adapters=["sql"]),
    ]
    assert rendered(Status(ready=True, models=models, launchers=[launcher], notes=[]))[2:] == [
        "a awake CPU slot 0 1 0 11 for 7 s, 2 kept images, 2 of 1000 adapters loaded",
        "b asleep CPU slot 0 0 0 11 shares a's engine, 1.0 GiB of weights in host memory, 1 preset",
        "[c] asleep CPU slot 0 0 0 11 shares a's engine, 1.0 GiB of weights on disk",
        "d stopped 0 1 adapter",
    ]


def test_a_narrow_console_wraps_a_long_line_and_loses_no_word():
    slot = DeviceStatus(id="c", kind="cpu", index=0, name="CPU", memory_bytes=0, portion=1)
    launcher = LauncherStatus(
        id="l",
        node="n",
        devices=[slot],
        engines=[],
        downloads=[],
        host_bytes=GIB,
        host_budget_bytes=8 * GIB,
    )
    with out.capture() as captured:
        out.print(render(Status(ready=True, models=[], launchers=[launcher], notes=[])), width=40)
    assert "Sleepers use 1.0 GiB of host memory (limit 8.0 GiB)." in " ".join(
        captured.get().split()
    )


def test_kinds_shares_and_lowered_contexts_are_shown():
    gpu = DeviceStatus(id="g", kind="gpu", index=0, name="L4", memory_bytes=24 * GIB, portion=1)
    engine = EngineStatus(id="e", model="a", state="awake", devices=["g"], share=0.75, state_s=7)
    launcher = LauncherStatus(id="l", node="n", devices=[gpu], engines=[engine], downloads=[])
    lowered = {"max_model_len": 20000, "lowered_from": 131072}
    stopped = {"aliases": [], "state": "stopped", "waiting": 0}
    models = [
        ModelStatus(name="a", aliases=[], state="awake", waiting=0, kind="generate", **lowered),
        ModelStatus(name="b", kind="embed", share="2.1 GiB", max_model_len=512, **stopped),
        ModelStatus(name="c", can_sleep=False, **stopped),
    ]
    assert rendered(Status(ready=True, models=models, launchers=[launcher], notes=[]))[1:] == [
        "MODEL KIND STATE DEVICE ACTIVE WAITING PID DETAIL",
        "a generate awake GPU 0 (0.75 of it) 0 for 7 s, context lowered from 131072 to 20000",
        "b embed stopped 0 takes 2.1 GiB",
        "c stopped 0 cannot sleep",
    ]


def test_the_first_few_gateways_of_other_nodes_are_named():
    gateways = [GatewayStatus(node=name, name=name, port=8000, pid=1) for name in "abcdef"]
    lines = rendered(Status(ready=True, models=[], launchers=[], notes=[], gateways=gateways))
    assert "Further gateways listen on a:8000, b:8000, c:8000, d:8000 and 2 more." in lines
