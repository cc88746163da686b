"""`fma usage`, which gives the totals of requests, tokens and GPU time."""

import json
from enum import StrEnum, auto
from typing import Annotated

import msgspec
import typer

from fma_ray.cli import options
from fma_ray.cli.columns import Columns, count
from fma_ray.cli.terminal import err, out, print_note
from fma_ray.client import DEFAULT_URL, Client
from fma_ray.records.record import UsageTotal
from fma_ray.units import plural

_NUMERIC = ("REQUESTS", "FAILED", "PROMPT TOKENS", "COMPLETION TOKENS")


class _Grouping(StrEnum):
    KEY = auto()
    MODEL = auto()


def usage(
    by: Annotated[
        _Grouping, typer.Option(help="Give a total for each key, or for each model.")
    ] = _Grouping.KEY,
    since: Annotated[
        float | None,
        options.long_duration("Count only this far back, such as 12h or 7d."),
    ] = None,
    as_json: options.Json = False,
    url: options.Url = DEFAULT_URL,
) -> None:
    """Show the requests and tokens of each key or model, and each model's GPU-seconds."""
    totals = Client(url).usage(by=by.value, since=since)
    if as_json:
        print(json.dumps(msgspec.to_builtins(totals), indent=2), flush=True)
    elif not totals:
        err.print(
            "There is no usage in that time." if since is not None else "There is no usage yet."
        )
    else:
        numeric = (*_NUMERIC, "GPU-SECONDS") if by is _Grouping.MODEL else _NUMERIC
        columns = Columns((by.upper(), *numeric), numeric)
        out.print("\n".join(columns.lines(_row(total, by) for total in totals)))
        if uncounted := sum(total.uncounted for total in totals):
            print_note(f"The tokens of {plural(uncounted, 'request')} are not known.")


def _row(total: UsageTotal, by: _Grouping) -> list[str | None]:
    counts = (total.requests, total.failed, total.prompt_tokens, total.completion_tokens)
    if by is _Grouping.KEY:
        return [total.key or "(no key)", *map(count, counts)]
    gpu_seconds = None if total.gpu_seconds is msgspec.UNSET else f"{total.gpu_seconds:,.1f}"
    return [total.model or "(no model)", *map(count, counts), gpu_seconds]
