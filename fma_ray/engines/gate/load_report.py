"""The gate tells a gateway that asks how many requests the engine has from other gateways."""

from collections.abc import Awaitable

from fma_ray import asgi
from fma_ray.engines.gate.in_flight import InFlightRequests
from fma_ray.protocol.engine_http import LOAD_HEADER

_LOAD_HEADER = LOAD_HEADER.encode()


def with_load_report(send: asgi.Send, requests: InFlightRequests, gateway: bytes) -> asgi.Send:
    """Wrap `send` so that the response has LOAD_HEADER. Requests' ids begin with their gateway."""

    def send_with_report(message: asgi.Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            others = sum(not request.id.startswith(gateway) for request in requests)
            headers = [(_LOAD_HEADER, b"%d" % others), *message.get("headers", ())]
            message = {**message, "headers": headers}
        return send(message)

    return send_with_report
