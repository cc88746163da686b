"""Arguments and options that several commands take."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from fma_ray.units import parse_bytes, parse_seconds

T = TypeVar("T")


def _parser(parse: Callable[[object], T]) -> Callable[[object], T]:
    def parser(text: object) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise typer.BadParameter(f"{error} (found {text!r})") from None

    return parser


def _at_most_a_year(text: object) -> float:
    if (seconds := parse_seconds(text)) > 366 * 24 * 3600:
        raise ValueError("should be at most a year")
    return seconds


def duration(help: str) -> object:
    return typer.Option(parser=_parser(_at_most_a_year), metavar="TIME", help=help)


def size(help: str) -> object:
    return typer.Option(parser=_parser(parse_bytes), metavar="SIZE", help=help)


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's name or alias.")]
Url = Annotated[str, typer.Option(envvar="FMA_URL", help="Where `fma serve` listens.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on until Ctrl-C.")]
Sources = Annotated[
    list[str],
    typer.Argument(metavar="CONFIG", help="A config file; or hub names and folders of models."),
]
Gpus = Annotated[int | None, typer.Option(min=1, max=10_000, help="GPUs in all.")]
GpusPerNode = Annotated[int, typer.Option(min=1, max=64, help="GPUs on each node.")]
GpuMemory = Annotated[int | None, size("Each GPU's memory. By default, 80GiB.")]
