"""`fma requests`, which lists the records of requests, and explains where one's time went."""

import json
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from fma_ray.cli import options
from fma_ray.cli.columns import Columns, count
from fma_ray.cli.terminal import err, out
from fma_ray.client import DEFAULT_URL, Client
from fma_ray.errors import FmaError
from fma_ray.records.explanation import explain, with_explanation
from fma_ray.records.log_api import DEFAULT_LIMIT, MAX_LIMIT
from fma_ray.records.record import RequestRecord
from fma_ray.units import format_seconds

_NUMERIC = ("WAIT", "PAUSED", "FIRST", "TOTAL", "PROMPT", "ANSWER")
_TITLES = ("TIME", "KEY", "MODEL", "STATUS", "START", *_NUMERIC, "ID")


def requests(
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show only this model's requests.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show only this key's requests.")
    ] = None,
    request_id: Annotated[
        str | None,
        typer.Option("--id", metavar="ID", help="Explain the request with this x-request-id."),
    ] = None,
    limit: Annotated[
        int, typer.Option(min=1, max=MAX_LIMIT, metavar="N", help="Show this many of the newest.")
    ] = DEFAULT_LIMIT,
    follow: options.Follow = False,
    as_json: options.Json = False,
    url: options.Url = DEFAULT_URL,
) -> None:
    """Show the newest requests, with their tokens and where their time went."""
    client, columns = Client(url), Columns(_TITLES, _NUMERIC)
    is_explained = request_id is not None
    if follow:
        for record in client.follow_requests(model=model, key=key, id=request_id, limit=limit):
            if as_json:
                print(json.dumps(with_explanation(record)), flush=True)
            else:
                _print(columns, [record], is_explained)
        return
    records = client.requests(model=model, key=key, id=request_id, limit=limit)
    if as_json:
        print(json.dumps([with_explanation(record) for record in records], indent=2), flush=True)
    elif records:
        _print(columns, records, is_explained)
    elif is_explained:
        message = (
            f"No request with the id {request_id!r} is in the log. A request gets there when it "
            "ends, unless it was refused for a wrong key. Old ones are removed."
        )
        raise FmaError("not_found", message)
    else:
        err.print("No request matches." if model or key else "There are no requests yet.")


def _print(columns: Columns, records: Sequence[RequestRecord], is_explained: bool) -> None:
    if not is_explained:
        return out.print("\n".join(columns.lines(map(_row, records))))
    for record in records:  # A client may use one id for several requests.
        out.print("\n".join(columns.lines([_row(record)])))
        out.print(explain(record), style="bold")
    return None


def _row(record: RequestRecord) -> list[str | None]:
    times_ms = (record.wait_ms, record.paused_ms, record.first_token_ms, record.total_ms)
    return [
        time.strftime("%m-%d %H:%M:%S", time.localtime(record.time)),
        record.key,
        record.name,
        str(record.status),
        record.start,
        *(None if ms is None else format_seconds(ms / 1000) for ms in times_ms),
        count(record.prompt_tokens),
        count(record.completion_tokens),
        record.id,
    ]
