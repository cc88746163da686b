"""The gate: ASGI middleware inside each engine, which decides which requests reach the engine.

A request to a sleeping vLLM hangs, and a sleep would break any request in flight. So the gate
counts the requests in flight, and refuses new ones while it is closed. Because the count lives in
the engine, a stale route in a gateway costs only a retry, and a dead gateway cannot leave the count
too high. The gate also checks a secret on every path, because vLLM's sleep routes have no key.

A *drain* empties the engine before a sleep or a stop. The gate closes, and waits for the requests
in flight to finish. Any that are still running at the model's `drain_timeout` are cut off.

A *ticket* is a header on a request that waited for this engine and was then admitted by the
controller. Such a request can race with the next drain: the controller wakes model B and admits
B's request, model A is wanted again at once, and B's gate closes while the request is still on its
way. If the gate refused it, A and B could wake alternately for ever without serving anything. So
the order to close says how many tickets the controller has issued since the gate opened, and a
closed gate still admits requests with tickets until it has seen that many.
"""

import asyncio
import hmac
import json
from dataclasses import dataclass

from fma_ray import asgi
from fma_ray.engines.in_flight_record import InFlightWriter
from fma_ray.errors import FmaError
from fma_ray.protocol.engine_http import (
    INFERENCE_PATHS,
    READ_PATHS,
    REFUSED_HEADER,
    REQUEST_HEADER,
    SECRET_HEADER,
    TICKET_HEADER,
)
from fma_ray.tasks import Version, until

# The gate's own routes, which the launcher calls with the control secret.
GATE_PATH = "/fma/gate"
GATE_OPEN_PATH = "/fma/gate/open"
GATE_CLOSE_PATH = "/fma/gate/close"
GATE_DRAIN_PATH = "/fma/gate/drain"
GATE_LOAD_PATH = "/fma/gate/load"

_SECRET_HEADER = SECRET_HEADER.encode()
_TICKET_HEADER = TICKET_HEADER.encode()
_REQUEST_HEADER = REQUEST_HEADER.encode()
_REFUSED_HEADERS = [(REFUSED_HEADER.encode(), b"1")]

_WRONG_SECRET = "This is an engine's private port. Send the request to fma-ray's gateway."
_WRONG_ROUTE = "This is not an inference route. Only the engine's launcher may call it."
_CLOSED = "This engine is not awake. Send the request again."
_CUT_OFF = (
    "The request was cut off, because its engine had to sleep or stop and the request was still "
    "running after the model's drain_timeout. Send it again, or raise drain_timeout."
)


@dataclass(frozen=True, repr=False)
class GateSecrets:
    """The two secrets that one engine's gate accepts. They have no repr, to stay out of logs."""

    inference: str  # Gateways hold this one. It opens only the inference and read routes.
    control: str  # The launcher holds this one. It opens every route, even if the gate is closed.


class Gate:
    """ASGI middleware that authenticates, admits and counts the requests to one engine.

    It starts closed, so that only the launcher's warm-up reaches an engine that is still starting.
    """

    def __init__(self, app: asgi.App, secrets: GateSecrets) -> None:
        self._app = app
        self._inference_secret = secrets.inference.encode()
        self._control_secret = secrets.control.encode()
        self._is_open = False
        self._tickets_seen = 0  # Since the gate last opened.
        self._tickets_issued = 0  # A closed gate admits tickets until it has seen this many.
        self._unticketed_requests = 0  # All the requests that have ever arrived without a ticket.
        # The id of each request in flight, oldest first, by the timeout that can cut it off.
        self._in_flight: dict[asyncio.Timeout, bytes] = {}
        self._in_flight_writer = InFlightWriter.from_env()
        self._load_version = Version()  # It rises whenever a request begins or ends.
        self._ticket_arrived = asyncio.Event()
        self._became_idle = asyncio.Event()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        secret = asgi.header(scope["headers"], _SECRET_HEADER)
        if hmac.compare_digest(secret, self._inference_secret):
            return await self._handle_inference(scope, receive, send)
        if hmac.compare_digest(secret, self._control_secret):
            return await self._handle_control(scope, receive, send)
        error = FmaError("invalid_api_key", _WRONG_SECRET)
        return await asgi.send_error(send, error, _REFUSED_HEADERS)

    async def _handle_inference(
        self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        """Admit or refuse a request that has the inference secret, and count it while it runs.

        Every inference request takes this path, so it is kept in one coroutine.
        """
        if scope["method"] == "GET" and scope["path"] in READ_PATHS and self._is_open:
            # A metrics scrape or a list of models uses no GPU, so it does not count as load.
            return await self._app(scope, receive, send)
        if scope["path"] not in INFERENCE_PATHS:
            return await asgi.send_error(send, FmaError("forbidden", _WRONG_ROUTE))
        has_ticket = bool(asgi.header(scope["headers"], _TICKET_HEADER))
        if not (self._is_open or (has_ticket and self._tickets_seen < self._tickets_issued)):
            return await asgi.send_error(send, FmaError("unavailable", _CLOSED), _REFUSED_HEADERS)

        response = _TrackedResponse(send)
        cut_off = asyncio.timeout(None)  # A drain gives it a deadline, to cancel the request.
        try:
            async with cut_off:
                self._add_request(cut_off, scope["headers"], has_ticket)
                return await self._app(scope, receive, response.send)
        except TimeoutError:
            if not cut_off.expired():  # The engine itself raised the TimeoutError.
                raise
        finally:
            self._remove_request(cut_off)
        # The error is sent after the count has dropped, so that a client that has stopped reading
        # cannot keep the engine from sleeping.
        return await response.fail(FmaError("drain_timeout", _CUT_OFF), scope["path"])

    def _add_request(
        self, cut_off: asyncio.Timeout, headers: asgi.Headers, has_ticket: bool
    ) -> None:
        if has_ticket:
            self._tickets_seen += 1
            self._ticket_arrived.set()
        else:
            self._unticketed_requests += 1
        request_id = asgi.header(headers, _REQUEST_HEADER)
        self._in_flight[cut_off] = request_id
        self._in_flight_writer.write(len(self._in_flight), request_id)
        self._load_version.increment()

    def _remove_request(self, cut_off: asyncio.Timeout) -> None:
        del self._in_flight[cut_off]
        self._load_version.increment()
        if self._in_flight:
            newest_id = next(reversed(self._in_flight.values()))
            self._in_flight_writer.write(len(self._in_flight), newest_id)
        else:
            self._in_flight_writer.write(0, b"")
            self._became_idle.set()

    async def _handle_control(
        self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        """Answer the gate's own routes, and pass any other call of the launcher to the engine."""
        path = scope["path"]
        result: dict[str, int] = {}
        if path == GATE_PATH:
            result = {"in_flight": len(self._in_flight)}
        elif path == GATE_OPEN_PATH:
            self._open()
        elif path == GATE_CLOSE_PATH:
            self._close(**json.loads(await asgi.read_body(receive)))
        elif path == GATE_DRAIN_PATH:
            result = {"cut_off": await self._drain(**json.loads(await asgi.read_body(receive)))}
        elif path == GATE_LOAD_PATH:
            result = await self._poll_load(**json.loads(await asgi.read_body(receive)))
        else:
            return await self._app(scope, receive, send)
        return await asgi.send_json(send, result)

    def _open(self) -> None:
        self._is_open = True
        self._tickets_seen = 0

    def _close(self, tickets: int) -> None:
        """Refuse new requests, except those of the `tickets` issued that have yet to arrive."""
        self._is_open = False
        self._tickets_issued = tickets

    async def _drain(self, tickets: int, grace_s: float, timeout_s: float) -> int:
        """Close, wait until no request is in flight, and return how many had to be cut off.

        The controller has issued `tickets` tickets since the gate opened. Those that are still on
        their way get `grace_s` to arrive. The requests in flight then get `timeout_s` to finish.
        """
        self._close(tickets)
        await until(self._ticket_arrived, lambda: self._tickets_seen >= tickets, grace_s)
        self._tickets_issued = 0
        await self._wait_idle(timeout_s)
        unfinished = [cut_off for cut_off in self._in_flight if not cut_off.expired()]
        for cut_off in unfinished:
            cut_off.reschedule(0)
        await self._wait_idle()
        return len(unfinished)

    async def _poll_load(self, after: int, hold_s: float) -> dict[str, int]:
        """Answer the launcher's long poll: return the counts once their version is past `after`.

        While requests are in flight, the response is held for up to `hold_s` more. A busy engine
        therefore reports at most that often, and one that becomes idle reports that at once.
        """
        await self._load_version.wait_changed(after)
        await self._wait_idle(hold_s)
        return {
            "in_flight": len(self._in_flight),
            "tickets": self._tickets_seen,
            "unticketed": self._unticketed_requests,
            "changes": self._load_version.current,
        }

    async def _wait_idle(self, timeout_s: float | None = None) -> None:
        await until(self._became_idle, lambda: not self._in_flight, timeout_s)


class _TrackedResponse:
    """A wrapper for `send` that knows how far the response has got, so that it can be ended."""

    def __init__(self, send: asgi.Send) -> None:
        self._send = send
        self._content_type: bytes | None = None  # None until the headers have been sent.
        self._is_complete = False

    async def send(self, message: asgi.Message) -> None:
        await self._send(message)
        if message["type"] == "http.response.start":
            self._content_type = asgi.header(message.get("headers", ()), b"content-type")
        else:
            self._is_complete = not message.get("more_body")

    async def fail(self, error: FmaError, path: str) -> None:
        """Send `error` as the response, or as the last event of a stream that has begun.

        Any other response that has begun has no place for an error, and is left unfinished.
        """
        if self._content_type is None:
            await asgi.send_error(self._send, error)
        elif self._content_type.startswith(asgi.EVENT_STREAM) and not self._is_complete:
            await asgi.end_stream_with_error(self._send, error, path)
