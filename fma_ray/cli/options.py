"""The arguments and options that several commands share."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from fma_ray.units import parse_bytes, parse_seconds

_YEAR_S = 366 * 24 * 3600

T = TypeVar("T")


def duration(help: str) -> object:
    """Declare an option that takes a duration such as `5m`, and gives seconds."""
    return typer.Option(parser=_with_usage_errors(_parse_duration), metavar="TIME", help=help)


def long_duration(help: str) -> object:
    """Declare an option like `duration`, which may be longer than a year."""
    return typer.Option(parser=_with_usage_errors(parse_seconds), metavar="TIME", help=help)


def size(help: str) -> object:
    """Declare an option that takes a size such as `24GiB`, and gives bytes."""
    return typer.Option(parser=_with_usage_errors(parse_bytes), metavar="SIZE", help=help)


def _with_usage_errors(parse: Callable[[object], T]) -> Callable[[object], T]:
    """Wrap `parse`, so that typer shows the message of its ValueError."""

    def parser(text: object) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise typer.BadParameter(f"{error} (found {text!r})") from None

    return parser


def _parse_duration(text: object) -> float:
    seconds = parse_seconds(text)
    if seconds > _YEAR_S:
        raise ValueError("should be at most a year")
    return seconds


ModelName = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A model's name, or an alias, adapter or preset of it."),
]
ConfigOrModels = Annotated[
    list[str],
    typer.Argument(
        metavar="CONFIG",
        help="A config file, or the Hugging Face names or directories of models.",
    ),
]
Url = Annotated[str, typer.Option(envvar="FMA_URL", help="The address of the server.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Follow = Annotated[
    bool, typer.Option("--follow", "-f", help="Keep printing new lines until Ctrl-C.")
]
Gpus = Annotated[int | None, typer.Option(min=1, max=10_000, help="The total number of GPUs.")]
GpusPerNode = Annotated[int, typer.Option(min=1, max=64, help="The number of GPUs on each node.")]
GpuMemory = Annotated[int | None, size("The memory of each GPU. The default is 80GiB.")]
