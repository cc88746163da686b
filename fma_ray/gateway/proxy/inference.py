"""The inference endpoint reads a request, finds its model, proxies it and makes its record."""

import asyncio
from collections.abc import Callable, Sequence

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway import model_field, model_kinds
from fma_ray.gateway.body_limits import BodyBudget, BodyReader
from fma_ray.gateway.keys.policy import KeyPolicy
from fma_ray.gateway.proxy import presets, token_ids
from fma_ray.gateway.proxy.request_trace import RequestTrace
from fma_ray.gateway.proxy.response_streamer import ResponseStreamer
from fma_ray.gateway.proxy.reverse_proxy import ReverseProxy
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.keys import Principal
from fma_ray.protocol.request_record import RequestRecord
from fma_ray.protocol.routing import WrongKindError

# A sink runs in the request's own task, so it must be quick, and must not raise.
RecordSink = Callable[[RequestRecord], None]


class InferenceEndpoint:
    """Serves a POST to an inference path, and gives each of `sinks` its record when it ends."""

    def __init__(
        self,
        *,
        proxy: ReverseProxy,
        key_policy: KeyPolicy,
        route_cache: RouteCache,
        body_budget: BodyBudget,
        sinks: Sequence[RecordSink],
    ) -> None:
        # A stopping server waits for these requests. Each counts once its body has arrived.
        self.active_requests = 0
        self._proxy = proxy
        self._key_policy = key_policy
        self._route_cache = route_cache
        self._body_budget = body_budget
        self._sinks = sinks

    async def serve(
        self, principal: Principal, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        """Serve one request. Raise FmaError only before the response has begun."""
        trace = RequestTrace(principal, scope)
        try:
            if self._route_cache.closing:
                raise FmaError("unavailable", "This server is stopping.", retry_after_s=1)
            with BodyReader(self._body_budget, scope, receive) as reader:
                body = await reader.read()
                self.active_requests += 1
                try:
                    await self._forward(trace, scope, body, reader, send)
                finally:
                    self.active_requests -= 1
        except FmaError as error:
            trace.fail(error)
            raise
        except Exception:
            trace.fail(FmaError("internal_error", "The gateway failed."))
            raise
        finally:
            record = trace.to_record()
            if trace.reservation:
                trace.reservation.settle(record)
            for sink in self._sinks:
                sink(record)

    async def _forward(
        self,
        trace: RequestTrace,
        scope: asgi.Scope,
        body: bytes,
        reader: BodyReader,
        send: asgi.Send,
    ) -> None:
        path = scope["path"]
        content_type = asgi.header(scope["headers"], b"content-type")
        is_form = model_field.is_form(content_type)
        if is_form:
            name = await asyncio.to_thread(model_field.from_form, body, content_type)
        else:
            name = model_field.from_json(body)
        trace.name = name
        target = await self._key_policy.resolve(trace.principal, name)
        trace.model = target.model
        try:
            self._check_kind(target.model, path)
            if path == "/v1/embeddings" and not is_form:
                token_ids.check_embedding_input(body, scope["headers"])
            if target.preset is not None:
                body = await presets.apply(target, path, body, content_type)
                reader.charge(len(body))
            trace.reservation = self._key_policy.admit(trace.principal, path, body)
            await self._proxy.forward(target, scope, body, ResponseStreamer(send, trace))
        except WrongKindError as error:
            models = self._key_policy.traits(trace.principal)
            raise model_kinds.refusal(name, error.kind, path, models) from None

    def _check_kind(self, model: str, path: str) -> None:
        """Raise WrongKindError if the model is known not to serve `path`.

        If its kind is not known here yet, the controller checks it before it wakes the model.
        """
        traits = self._route_cache.traits.get(model)
        if traits and traits.kind and not traits.is_one_of(model_kinds.serving(path)):
            raise WrongKindError(model, traits.kind)
