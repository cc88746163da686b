"""The options of `fma simulate`. `SimulatedHardware` has the defaults of the assumptions."""

import math
from pathlib import Path
from typing import Annotated

import typer

from fma_ray.cli import options


def _number(help: str, *, least: float, most: float) -> object:
    """Declare an option that takes a number in a range. A range alone would let `nan` through."""

    def refuse_nan(value: float) -> float:
        if math.isnan(value):
            raise typer.BadParameter("should be a number")
        return value

    return typer.Option(min=least, max=most, callback=refuse_nan, help=help)


TargetWait = Annotated[
    float | None,
    options.duration("Find the fewest GPUs that keep the p99 of wait plus pauses within this."),
]

# The requests
TraceFile = Annotated[
    Path | None,
    typer.Option(
        "--trace", metavar="CSV", help="A file of requests, with columns time, model and duration."
    ),
]
Rate = Annotated[float, _number("Without a trace: the requests per second.", least=1e-6, most=1e6)]
Span = Annotated[float, options.duration("Without a trace: how long requests keep arriving.")]
Zipf = Annotated[
    float,
    _number(
        "Without a trace: how much more popular the first models are. 0 is even.", least=0, most=10
    ),
]
Seed = Annotated[int, typer.Option(help="Without a trace: the seed for the random requests.")]

# Memory
HostMemory = Annotated[int | None, options.size("The memory of each node.")]
DiskSpace = Annotated[int | None, options.size("The free disk space of each node.")]
ModelSize = Annotated[
    int | None, options.size("The weights of every model. By default, they are looked up.")
]
ProcessMemory = Annotated[
    int | None, options.size("The host memory of an engine's processes, for each of its GPUs.")
]
Residue = Annotated[int | None, options.size("The GPU memory that a sleeper keeps.")]
Groups = Annotated[
    int | None,
    typer.Option(
        "--groups",
        min=0,
        help="Divide the models into this many groups, whose members share engines. 0 is no "
        "sharing. By default, local files are compared.",
    ),
]

# Switches and starts
SwitchTime = Annotated[
    float | None,
    options.duration("The time to put one model to sleep and wake another, whatever their size."),
]
SwitchOverhead = Annotated[float, options.duration("The time of a switch, besides its copies.")]
LinkSpeed = Annotated[int | None, options.size("What a wake copies to a GPU in a second.")]
PinSpeed = Annotated[
    int | None, options.size("What a first sleep stores in host memory in a second.")
]
DiskSpeed = Annotated[int | None, options.size("What a disk reads or writes in a second.")]
StartTime = Annotated[float, options.duration("The time to start an engine (a warm start).")]
ProfileFraction = Annotated[
    float,
    _number("The part of a start in which nothing else switches on its GPU.", least=0, most=1),
]

# Engines
Concurrency = Annotated[
    int,
    typer.Option(
        min=1,
        max=10**9,
        help="The requests that an engine runs at once, unless its args have --max-num-seqs.",
    ),
]
HalfSpeedAt = Annotated[
    float,
    _number("A request runs at half speed beside this many others.", least=0.001, most=1e18),
]
Pause = Annotated[bool, typer.Option(help="Whether engines can pause requests, or must drain.")]
PromptTokens = Annotated[
    int, typer.Option(min=0, max=10**9, help="The length of a paused request's prompt.")
]
TokensPerSecond = Annotated[
    float,
    _number(
        "One response's speed. It converts between token counts and durations.",
        least=0.001,
        most=1e9,
    ),
]
PrefillSpeed = Annotated[
    float,
    _number("The tokens a second at which paused requests are prefilled.", least=1, most=1e18),
]
