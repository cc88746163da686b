"""Calls a running engine as a gateway does, and reads the tokens that its gate reports."""

import json
import uuid
from contextlib import asynccontextmanager

from fma_ray import engine_proxy
from fma_ray.gateway.proxy.usage_reader import ASK_FOR_USAGE, UsageReader
from fma_ray.protocol.engine_http import REQUEST_HEADER, SECRET_HEADER

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def tokens(report):
    return report.prompt_tokens, report.completion_tokens


def events(body):
    """Return the JSON events of a stream. A plain response counts as one event."""
    lines = [line[6:] for line in body.splitlines() if line.startswith(b"data: {")]
    return [json.loads(line) for line in lines or [body]]


def stated(body):
    """Return the prompt and completion tokens that an OpenAI response tells its client."""
    usage = events(body)[-1]["usage"]
    return usage["prompt_tokens"], usage.get("completion_tokens") or 0


@asynccontextmanager
async def _post(route, request_id, path, fields):
    headers = [(SECRET_HEADER, route.secret), (REQUEST_HEADER, request_id), ASK_FOR_USAGE]
    async with (
        engine_proxy.open_session() as session,
        session.post(route.url + path, json=fields, headers=headers) as response,
    ):
        yield response


async def call(route, path, fields, *, until=None):
    """Return a response's body and its report. With `until`, leave once that holds for the body.

    The report is then the latest that came with the stream, and a third value is the look-up's.
    """
    request_id = uuid.uuid4().hex
    reader, body = UsageReader(route, request_id), b""
    async with _post(route, request_id, path, fields) as response:
        reader.read_headers(dict(response.raw_headers))
        while not (until and until(body)) and (chunk := await response.content.readany()):
            body += reader.filter(chunk)
    if until is None:
        return body, reader.report
    async with engine_proxy.open_session() as session:
        return body, reader.report, await reader.look_up(session)
