"""The gate's ASGI middleware: it authenticates and admits requests, and answers the launcher."""

import hmac
import json
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial

from fma_ray import asgi
from fma_ray.engines.gate import control, realtime_session
from fma_ray.engines.gate.control import GateCounts, GateSecrets
from fma_ray.engines.gate.in_flight import InFlightRequests
from fma_ray.engines.gate.load_report import with_load_report
from fma_ray.engines.gate.pausing import CURRENT_REQUEST, Pauser
from fma_ray.engines.gate.request import GatedRequest
from fma_ray.engines.gate.responses_api import ResponsesApi
from fma_ray.engines.gate.usage import MeterTable, UsageMeter
from fma_ray.engines.gate.watcher import RequestWatcher
from fma_ray.errors import FmaError
from fma_ray.protocol.engine import AfterDrain
from fma_ray.protocol.engine_http import (
    IN_FLIGHT_PATH,
    INFERENCE_PATHS,
    LOAD_HEADER,
    READ_PATHS,
    REFUSED_HEADER,
    REQUEST_HEADER,
    SECRET_HEADER,
    TICKET_HEADER,
    WAKE_PATH,
)
from fma_ray.protocol.realtime import REALTIME_PATH, ErrorTranslator
from fma_ray.protocol.stored_responses import RESPONSES_PATH, STORE_CALL_PATH
from fma_ray.protocol.usage_report import USAGE_HEADER, USAGE_PATH

_Handler = Callable[[GatedRequest, asgi.Scope, asgi.Receive], Awaitable[None]]

_SECRET_HEADER = SECRET_HEADER.encode()
_TICKET_HEADER = TICKET_HEADER.encode()
_REQUEST_HEADER = REQUEST_HEADER.encode()
_LOAD_HEADER = LOAD_HEADER.encode()
_USAGE_HEADER = USAGE_HEADER.encode()
_REFUSED_HEADERS = [(REFUSED_HEADER.encode(), b"1")]
# A look-up may arrive before the engine has noticed that the client left. It waits this long.
_LOOK_UP_WAIT_S = 2.0

_WRONG_SECRET = "This is an engine's private port. Send the request to fma-ray's gateway."
_WRONG_ROUTE = "This is not an inference route. Only the engine's launcher may call it."
_CLOSED = FmaError("unavailable", "This engine is not awake. Send the request again.")
_CUT_OFF = (
    "The request was cut off, because its engine had to sleep or stop before it had finished. "
    "Send it again. If the model has a drain_timeout, raise or remove that."
)


class Gate:
    """ASGI middleware that authenticates, admits and counts the requests to one engine.

    It starts closed, so that only the launcher's warm-up reaches an engine that is still starting.
    Without a `pauser`, it can only drain.
    """

    def __init__(self, app: asgi.App, secrets: GateSecrets, pauser: Pauser | None = None) -> None:
        self._app = app
        self._inference_secret = secrets.inference.encode()
        self._first_secret = self._inference_secret  # Each later one begins with it.
        self._control_secret = secrets.control.encode()
        self._is_open = False
        self._tickets_seen = 0  # Since the gate last opened.
        self._tickets_issued = 0  # A closed gate admits tickets until it has seen this many.
        self._unticketed_requests = 0  # All the requests that have ever arrived without a ticket.
        self._requests = InFlightRequests(pauser)
        self._meters = MeterTable()
        self._watcher = RequestWatcher(self._requests, lambda: self._is_open)
        self._responses = ResponsesApi(app)
        # The routes on which the gate has more to do than to count a request.
        self._handlers: dict[str, _Handler] = {
            RESPONSES_PATH: self._responses.create,
            REALTIME_PATH: partial(realtime_session.serve, app),
        }

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":
            if scope["path"] != REALTIME_PATH:
                return await send({"type": "websocket.close"})
            scope["method"], send = "GET", ErrorTranslator(send)
        secret = asgi.header(scope["headers"], _SECRET_HEADER)
        if scope["path"] == STORE_CALL_PATH and self._has_ever_had(secret):
            return await self._responses.answer_call(receive, send)
        if scope["path"] == IN_FLIGHT_PATH and self._has_ever_had(secret):
            return await asgi.send_json(send, {"in_flight": len(self._requests)})
        if scope["path"] == USAGE_PATH:
            request_id = asgi.header(scope["headers"], _REQUEST_HEADER)
            if meter := self._meters.find(secret, request_id):
                return await self._send_usage(meter, send)
        if hmac.compare_digest(secret, self._inference_secret):
            return await self._handle_inference(scope, receive, send)
        if hmac.compare_digest(secret, self._control_secret):
            return await self._handle_control(scope, receive, send)
        error = FmaError("invalid_api_key", _WRONG_SECRET)
        return await asgi.send_error(send, error, _REFUSED_HEADERS)

    def _has_ever_had(self, secret: bytes) -> bool:
        """Return whether `secret` is an inference secret from before or after any swap."""
        return hmac.compare_digest(secret[: len(self._first_secret)], self._first_secret)

    async def _handle_inference(
        self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        """Admit or refuse a request that has the inference secret, and count it while it runs.

        Every inference request takes this path, so it is kept in one coroutine.
        """
        if scope["method"] == "GET" and scope["path"] in READ_PATHS and self._is_open:
            # A metrics scrape or a list of models uses no GPU, so it does not count as load.
            return await self._app(scope, receive, send)
        if scope["path"] not in INFERENCE_PATHS and scope["type"] == "http":
            return await asgi.send_error(send, FmaError("forbidden", _WRONG_ROUTE))
        received = dict(scope["headers"])
        has_ticket = bool(received.get(_TICKET_HEADER))
        if not (self._is_open or (has_ticket and self._expects_ticket())):
            return await asgi.send_error(send, _CLOSED, _REFUSED_HEADERS)

        if gateway := received.get(_LOAD_HEADER):
            send = with_load_report(send, self._requests, gateway)
        request_id = received.get(_REQUEST_HEADER, b"")
        secret = self._inference_secret
        reports_usage = bool(received.get(_USAGE_HEADER))
        request = GatedRequest(
            request_id, send, self._on_request_change, reports_usage=reports_usage
        )
        if reports_usage:
            self._meters.add(secret, request_id, request.usage)
        outer_request = CURRENT_REQUEST.set(request)
        try:
            async with request.deadline:
                self._admit(request, has_ticket)
                if handler := self._handlers.get(scope["path"]):
                    return await handler(request, scope, receive)
                return await self._app(scope, receive, request.response.send)
        except TimeoutError:
            if request.error is None:  # The engine itself raised the TimeoutError.
                raise
        finally:
            self._requests.remove(request)
            self._meters.mark_ended(secret, request_id)
            CURRENT_REQUEST.reset(outer_request)
        # The error is sent after the count has dropped, so that a client that has stopped reading
        # cannot keep the engine from sleeping.
        headers = _REFUSED_HEADERS if request.error is _CLOSED else ()
        return await request.response.fail(request.error, scope["path"], headers)

    async def _send_usage(self, meter: UsageMeter, send: asgi.Send) -> None:
        """Answer a gateway's look-up. That uses no device, so the gate may be closed."""
        await self._requests.wait_until(lambda: meter.has_ended, _LOOK_UP_WAIT_S)
        await asgi.send_json(send, {}, headers=[(_USAGE_HEADER, meter.report())])

    def _on_request_change(self, request: GatedRequest) -> None:
        self._requests.on_request_change(request)
        if request.is_refusable and not self._is_open:
            request.end(_CLOSED)

    def _expects_ticket(self) -> bool:
        return self._tickets_seen < self._tickets_issued and not self._requests.is_paused

    def _admit(self, request: GatedRequest, has_ticket: bool) -> None:
        if has_ticket:
            self._tickets_seen += 1
        else:
            self._unticketed_requests += 1
        self._requests.add(request)
        if not self._is_open:
            self._watcher.start()

    async def _handle_control(
        self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        """Answer the gate's own routes, and pass any other call of the launcher to the engine."""
        path = scope["path"]
        if path == WAKE_PATH:
            self._requests.forget_resume()
        if not path.startswith(control.GATE_PATH):
            return await self._app(scope, receive, send)
        fields = json.loads(await asgi.read_body(receive) or b"{}")
        if path == control.GATE_OPEN_PATH:
            await self._open(**fields)
        elif path == control.GATE_CLOSE_PATH:
            self._close(**fields)
        elif path == control.GATE_RESUME_PATH:
            await self._requests.resume()
        elif path == control.GATE_COUNTS_PATH:
            await self._wait_for_change(**fields)
        elif path == control.GATE_DRAIN_PATH:
            cut_off = await self._drain(**fields)
            return await asgi.send_json(send, {"cut_off": cut_off, "counts": self._counts()})
        return await asgi.send_json(send, self._counts())

    async def _open(self, hang_timeout_s: float, secret: str | None = None) -> None:
        """Resume the paused requests, and then admit new ones, which thus queue behind them.

        After a swap there is a new inference `secret`, so that a request for the previous model is
        refused, however stale its route.
        """
        if secret:
            self._inference_secret = secret.encode()
        self._watcher.hang_timeout_s = hang_timeout_s
        await self._requests.resume()
        self._is_open = True
        self._tickets_seen = 0

    def _close(self, tickets: int) -> None:
        """Refuse new requests, except those of the `tickets` issued that have yet to arrive."""
        self._is_open = False
        self._tickets_issued = tickets
        for request in self._requests:
            if request.is_refusable:
                request.end(_CLOSED)
        self._requests.notify()
        self._watcher.start()

    async def _drain(self, tickets: int, grace_s: float, timeout_s: float, then: str) -> int:
        """Carry out the `Drain` that has these fields, and return how many requests it cut off."""
        requests = self._requests
        self._close(tickets)
        await requests.wait_until(lambda: not self._expects_ticket(), grace_s)
        self._tickets_issued = 0
        await requests.wait_until(lambda: not requests or requests.is_paused, timeout_s)
        if then == AfterDrain.CUT_OFF:
            return await requests.cut_off(FmaError("drain_timeout", _CUT_OFF))
        if then == AfterDrain.PAUSE:
            await requests.pause()
        return 0

    async def _wait_for_change(self, after: int, hold_s: float) -> None:
        """Hold the launcher's long poll until the version of the counts is past `after`.

        It is then held for up to `hold_s` more, so that a busy engine reports at most that often.
        That does not apply to a change for which a switch may be waiting.
        """
        requests = self._requests
        await requests.wait_until(lambda: requests.version != after)
        await requests.wait_until(
            lambda: not requests or not self._is_open or requests.resume_version > after, hold_s
        )

    def _counts(self) -> dict[str, float]:
        requests = self._requests
        counts = GateCounts(
            in_flight=len(requests),
            tickets=self._tickets_seen,
            unticketed=self._unticketed_requests,
            pausable=requests.pausable,
            paused=len(requests) if requests.is_paused else 0,
            resume_s=requests.resume_s,
            version=requests.version,
        )
        return asdict(counts)
