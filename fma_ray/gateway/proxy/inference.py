"""The inference endpoint reads a request, finds its model, proxies it and records its metrics."""

import asyncio

from fma_ray import asgi
from fma_ray.errors import FmaError, http_status
from fma_ray.gateway import model_field, model_kinds
from fma_ray.gateway.body_limits import BodyBudget, BodyReader
from fma_ray.gateway.heartbeat import Heartbeat
from fma_ray.gateway.proxy import presets, token_ids
from fma_ray.gateway.proxy.response_streamer import ResponseStreamer, outcome_of
from fma_ray.gateway.proxy.reverse_proxy import ReverseProxy
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.request_metrics import RequestOutcome
from fma_ray.protocol.routing import Target, WrongKindError

# The time to the first token is recorded only for these outcomes, so that errors do not skew it.
_TIMED_OUTCOMES = (RequestOutcome.OK, RequestOutcome.CANCELLED)
# A request with an unknown name counts for this, because only a known name may become a label.
_NO_TARGET = Target(model="")


class InferenceEndpoint:
    """The ASGI application for a POST to an inference path.

    It raises FmaError only before the response has begun, so its caller can send the error.
    """

    def __init__(
        self,
        proxy: ReverseProxy,
        route_cache: RouteCache,
        heartbeat: Heartbeat,
        body_budget: BodyBudget,
    ) -> None:
        # A stopping server waits for these requests. Each counts once its body has arrived.
        self.active_requests = 0
        self._proxy = proxy
        self._route_cache = route_cache
        self._heartbeat = heartbeat
        self._body_budget = body_budget

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        name, target = "", _NO_TARGET
        streamer = ResponseStreamer(send, scope["path"])
        try:
            if self._route_cache.closing:
                raise FmaError("unavailable", "This server is stopping.", retry_after_s=1)
            with BodyReader(self._body_budget, scope, receive) as reader:
                body = await reader.read()
                self.active_requests += 1
                try:
                    content_type = asgi.header(scope["headers"], b"content-type")
                    is_form = model_field.is_form(content_type)
                    if is_form:
                        name = await asyncio.to_thread(model_field.from_form, body, content_type)
                    else:
                        name = model_field.from_json(body)
                    target = await self._route_cache.resolve(name)
                    self._check_kind(target.model, scope["path"])
                    if scope["path"] == "/v1/embeddings" and not is_form:
                        token_ids.check_embedding_input(body, scope["headers"])
                    if target.preset is not None:
                        body = await presets.apply(target, scope["path"], body, content_type)
                        reader.charge(len(body))
                    await self._proxy.forward(target, scope, body, streamer)
                finally:
                    self.active_requests -= 1
        except WrongKindError as error:
            streamer.outcome = RequestOutcome.REJECTED
            models = self._route_cache.traits
            raise model_kinds.refusal(name, error.kind, scope["path"], models) from None
        except FmaError as error:
            streamer.outcome = outcome_of(http_status(error))
            raise
        finally:
            self._record_metrics(name, target, streamer)

    def _check_kind(self, model: str, path: str) -> None:
        """Raise WrongKindError if the model is known not to serve `path`.

        If its kind is not known here yet, the controller checks it before it wakes the model.
        """
        traits = self._route_cache.traits.get(model)
        if traits and traits.kind and not traits.is_one_of(model_kinds.serving(path)):
            raise WrongKindError(model, traits.kind)

    def _record_metrics(self, name: str, target: Target, streamer: ResponseStreamer) -> None:
        metrics = self._heartbeat.metrics
        model, outcome = target.model, str(streamer.outcome)
        metrics.requests[model, outcome] += 1
        if target.adapter:
            metrics.adapter_requests[model, target.adapter, outcome] += 1
        if target.preset is not None:
            metrics.preset_requests[model, name, outcome] += 1
        if streamer.first_byte_s is not None and streamer.outcome in _TIMED_OUTCOMES:
            stream_label = "true" if streamer.is_stream else "false"
            metrics.first_token[model, stream_label].observe(streamer.first_byte_s)
