"""The inference endpoint reads a request, finds its model, proxies it and makes its record."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from fma_ray import asgi
from fma_ray.errors import HTTP_STATUS, FmaError
from fma_ray.gateway import model_field, model_kinds
from fma_ray.gateway.body_limits import BodyBudget, BodyReader
from fma_ray.gateway.keys.policy import KeyPolicy
from fma_ray.gateway.proxy import presets, token_ids, wait_notice
from fma_ray.gateway.proxy.exchange import PLAIN_POST, Exchange
from fma_ray.gateway.proxy.request_trace import RequestTrace
from fma_ray.gateway.proxy.response_streamer import ResponseStreamer
from fma_ray.gateway.proxy.reverse_proxy import ReverseProxy
from fma_ray.gateway.proxy.wait_comments import WaitComments
from fma_ray.gateway.proxy.wait_notice import Notice
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.keys import Principal
from fma_ray.protocol.profile import ModelKind
from fma_ray.protocol.routing import Target, WrongKindError
from fma_ray.protocol.waits import WaitCause
from fma_ray.records.record import RequestRecord

_SMALL_BODY_BYTES = 64 * 2**10  # Such a body arrives at once, and its upload is no wait.

# A sink runs for every request, so it must be quick, and must not raise.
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
        self._proxy = proxy
        self._key_policy = key_policy
        self._route_cache = route_cache
        self._body_budget = body_budget
        self._sinks = sinks
        self._active: set[RequestTrace] = set()
        self._follow_ups: set[asyncio.Future[object]] = set()

    @property
    def active_requests(self) -> int:
        """The requests that a stopping server waits for: each from its body until its record."""
        return len(self._active)

    async def serve(
        self,
        principal: Principal,
        scope: asgi.Scope,
        receive: asgi.Receive,
        send: asgi.Send,
        exchange: Exchange = PLAIN_POST,
    ) -> None:
        """Serve one request. Raise FmaError only before the response has begun."""
        trace = RequestTrace(principal, scope)
        try:
            if self._route_cache.closing:
                raise FmaError("unavailable", "This server is stopping.", retry_after_s=1)
            with BodyReader(self._body_budget, scope, receive) as reader:
                body = await reader.read()
                if len(body) > _SMALL_BODY_BYTES:
                    trace.upload_s = trace.elapsed_s
                self._active.add(trace)
                target, body = await self._prepare(trace, scope, body, reader)
                await exchange.prepare(target, body, reader)
                await self._forward(trace, target, scope, body, send, exchange)
        except FmaError as error:
            trace.fail(error)
            raise
        except Exception:
            trace.end(HTTP_STATUS["internal_error"], "internal_error")
            raise
        finally:
            self._finish(trace)

    async def close(self) -> None:
        """Wait for the records of the requests whose clients have just left."""
        await asyncio.gather(*self._follow_ups, return_exceptions=True)

    async def _prepare(
        self, trace: RequestTrace, scope: asgi.Scope, body: bytes, reader: BodyReader
    ) -> tuple[Target, bytes]:
        """Check the request. Return what its name stands for, and the body for the engine."""
        path, content_type = trace.path, trace.content_type
        is_form = model_field.is_form(content_type)
        if is_form:
            trace.name = await asyncio.to_thread(model_field.from_form, body, content_type)
        else:
            trace.name = model_field.from_json(body)
        target = await self._key_policy.resolve(trace.principal, trace.name)
        trace.model = target.model
        # If its kind is not known here yet, the controller checks it before it wakes the model.
        traits = self._route_cache.traits.get(target.model)
        if traits and traits.kind and not traits.is_one_of(model_kinds.serving(path)):
            raise self._wrong_kind_error(trace, traits.kind)
        if path == "/v1/embeddings" and not is_form:
            token_ids.check_embedding_input(body, scope["headers"])
        if target.preset is not None:
            body = await presets.apply(target, path, body, content_type)
            reader.charge(len(body))
        trace.reservation = self._key_policy.admit(trace.principal, path, body)
        return target, body

    async def _forward(
        self,
        trace: RequestTrace,
        target: Target,
        scope: asgi.Scope,
        body: bytes,
        send: asgi.Send,
        exchange: Exchange,
    ) -> None:
        """Proxy the request. If its wait has begun a stream, an error ends that stream."""
        with WaitComments(send, trace, body, partial(self._notice, trace, target)) as comments:
            try:
                streamer = ResponseStreamer(send, trace, comments)
                return await self._proxy.forward(target, scope, body, streamer, exchange)
            except WrongKindError as wrong:
                failure = self._wrong_kind_error(trace, wrong.kind)
            except FmaError as error:
                failure = error
            if not await comments.stop():
                raise failure
            trace.fail(failure)
            return await asgi.end_stream_with_error(send, failure, trace.path)

    async def _notice(self, trace: RequestTrace, target: Target) -> Notice:
        name, waits = trace.name or "", trace.waits
        progress = None
        if waits.current is WaitCause.CONTROLLER:
            progress = await self._proxy.queue.progress(target.model)
        if waits.current is WaitCause.CONTROLLER:  # Its wait may have ended meanwhile.
            may_see = partial(self._key_policy.may_see, trace.principal)
            return wait_notice.while_queued(name, progress, may_see)
        if waits.current is WaitCause.RETRY:
            return wait_notice.before_retry(name, waits.start)
        if target.adapter and not trace.is_stream:
            return wait_notice.for_adapter(name, waits.start)
        traits = self._route_cache.traits.get(target.model)
        is_built_in = bool(traits and traits.kind)
        return wait_notice.in_engine(name, waits.start, will_stream=trace.is_stream or is_built_in)

    def _wrong_kind_error(self, trace: RequestTrace, kind: ModelKind) -> FmaError:
        models = self._key_policy.traits(trace.principal)
        return model_kinds.refusal(trace.name or "", kind, trace.path, models)

    def _finish(self, trace: RequestTrace) -> None:
        """Hand over the record: now, or after its follow-up if the client has left."""
        total_s = trace.elapsed_s
        if trace.follow_up is None:
            return self._hand_over(trace, total_s)
        follow_up = asyncio.ensure_future(trace.follow_up())
        self._follow_ups.add(follow_up)
        follow_up.add_done_callback(self._follow_ups.remove)
        return follow_up.add_done_callback(lambda _: self._hand_over(trace, total_s))

    def _hand_over(self, trace: RequestTrace, total_s: float) -> None:
        self._active.discard(trace)
        record = trace.to_record(total_s)
        if trace.reservation:
            trace.reservation.settle(record)
        for sink in self._sinks:
            sink(record)
