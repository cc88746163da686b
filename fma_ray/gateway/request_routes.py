"""The administration routes that read the request log: its records, and its totals."""

import re

import msgspec
from starlette.requests import Request

from fma_ray.errors import FmaError
from fma_ray.gateway import request_id
from fma_ray.gateway.outbox import Outbox
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.records.explanation import with_explanation
from fma_ray.records.log_api import (
    DEFAULT_LIMIT,
    MAX_LIMIT,
    RequestLogApi,
    RequestQuery,
    UsageGroup,
)
from fma_ray.units import parse_seconds

_NUMBER = re.compile(r"[0-9]{1,18}")
# If the log is slow to take this gateway's records, a query goes on without them.
_FLUSH_TIMEOUT_S = 3.0


class RequestRoutes:
    """The handlers of /fma/v1/requests and /fma/v1/usage. Each returns its response's JSON."""

    def __init__(self, log: RequestLogApi | None, outbox: Outbox, route_cache: RouteCache) -> None:
        self._log = log
        self._outbox = outbox
        self._route_cache = route_cache

    async def requests(self, request: Request) -> object:
        given = request.query_params
        model, name = self._model_and_name(given.get("model") or None)
        query = RequestQuery(
            id=given.get("id", "")[: request_id.MAX_CHARS].strip() or None,
            key=given.get("key") or None,
            model=model,
            name=name,
            after=_parse_cursor(given.get("after", "")),
            limit=_parse_limit(given.get("limit", "")),
        )
        log = await self._flushed_log()
        page = await log.requests(query)
        return {"requests": list(map(with_explanation, page.requests)), "cursor": page.cursor}

    async def usage(self, request: Request) -> object:
        group = _parse_group(request.query_params.get("by", ""))
        since_s = _parse_since(request.query_params.get("since", ""))
        log = await self._flushed_log()
        return {"usage": msgspec.to_builtins(await log.usage(group, since_s))}

    def _model_and_name(self, asked: str | None) -> tuple[str | None, str | None]:
        """Return the filters for a model, or for one of its adapters or presets.

        A name that is not served is taken for a model that has been removed.
        """
        target = self._route_cache.catalog.names.get(asked) if asked else None
        if target is None:
            return asked, None
        return target.model, asked if target.adapter or target.preset is not None else None

    async def _flushed_log(self) -> RequestLogApi:
        """Return the log, once it has this gateway's records.

        The controller has all gateways flush too, but after a restart it may not know this one yet.
        """
        if self._log is None:
            raise FmaError("not_found", "This gateway has no request log.")
        await self._outbox.flush(_FLUSH_TIMEOUT_S)
        return self._log


def _parse_cursor(text: str) -> int | None:
    if text and not _NUMBER.fullmatch(text):
        message = "`after` should be the `cursor` of an earlier response, or 0 for the beginning."
        raise FmaError("invalid_request", message)
    return int(text) if text else None


def _parse_limit(text: str) -> int:
    if text and not (_NUMBER.fullmatch(text) and 1 <= int(text) <= MAX_LIMIT):
        raise FmaError("invalid_request", f"`limit` should be a number from 1 to {MAX_LIMIT}.")
    return int(text or DEFAULT_LIMIT)


def _parse_group(text: str) -> UsageGroup:
    try:
        return UsageGroup(text or UsageGroup.KEY)
    except ValueError:
        raise FmaError("invalid_request", "`by` should be key or model.") from None


def _parse_since(text: str) -> float | None:
    try:
        return parse_seconds(text) if text else None
    except ValueError:
        message = "`since` should be a duration such as 30m, 12h or 7d."
        raise FmaError("invalid_request", message) from None
