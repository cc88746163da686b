"""The gateway's ASGI application checks who sent each request, and then dispatches it."""

import os
from collections.abc import Awaitable, Collection, Mapping

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway import admin, origins, paths, unread_body
from fma_ray.gateway.auth import Access
from fma_ray.gateway.balancing.balancer import Balancer
from fma_ray.gateway.body_limits import BodyBudget
from fma_ray.gateway.draining.clients import Clients, closing_connection
from fma_ray.gateway.draining.node_drain import NodeDrain
from fma_ray.gateway.endpoints import Endpoints
from fma_ray.gateway.heartbeat import Heartbeat
from fma_ray.gateway.inflight import InFlightTracker
from fma_ray.gateway.keys.cache import KeyCache
from fma_ray.gateway.keys.endpoints import KEYS_PATH, REVOKE_PATH, KeyEndpoints
from fma_ray.gateway.keys.policy import KeyPolicy
from fma_ray.gateway.metrics_sink import MetricsSink
from fma_ray.gateway.model_list import ModelList
from fma_ray.gateway.outbox import Outbox
from fma_ray.gateway.proxy.inference import InferenceEndpoint
from fma_ray.gateway.proxy.request_trace import refusal_record
from fma_ray.gateway.proxy.reverse_proxy import ReverseProxy
from fma_ray.gateway.realtime.session import RealtimeEndpoint
from fma_ray.gateway.request_routes import RequestRoutes
from fma_ray.gateway.responses import error_response
from fma_ray.gateway.responses_api.endpoints import ResponsesEndpoints
from fma_ray.gateway.responses_api.store_client import StoreClient
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.keys import ANONYMOUS, NO_KEYS, KeySet, Principal
from fma_ray.protocol.drain import SOCKET_VARIABLE, DrainApi
from fma_ray.protocol.engine_http import INFERENCE_PATHS
from fma_ray.protocol.gateway import AdminApi, RoutingApi
from fma_ray.protocol.realtime import REALTIME_PATH, ErrorTranslator
from fma_ray.protocol.routing import Target
from fma_ray.protocol.stored_responses import RESPONSES_PATH
from fma_ray.records.log_api import RequestLogApi
from fma_ray.tasks import Tasks


class Gateway:
    """Serves the inference API, the admin API and the status page on one port.

    `names` has every name that clients may use, and stands until the controller sends its
    route table. Without a `request_log`, no records are kept. `node` is Ray's id for the node that
    the gateway runs on. With a `drain_api`, it serves that node's preStop hook, if the environment
    names a socket for that. Create the gateway inside a running event loop, because it starts
    background tasks.
    """

    def __init__(
        self,
        routing_api: RoutingApi,
        admin_api: AdminApi,
        names: Mapping[str, Target],
        access: Access,
        cors_origins: Collection[str] = (),
        request_log: RequestLogApi | None = None,
        node: str = "",
        drain_api: DrainApi | None = None,
    ) -> None:
        self._access = access
        self._cors_origins = cors_origins
        self._tasks = Tasks()
        self._clients = Clients()

        route_cache = RouteCache(routing_api, names)
        key_policy = KeyPolicy(route_cache)
        self._key_cache = KeyCache(routing_api, key_policy.on_keys_changed)
        in_flight = InFlightTracker()
        heartbeat = Heartbeat(routing_api, in_flight)
        body_budget = BodyBudget()
        balancer = Balancer(route_cache, in_flight, node)
        self._proxy = ReverseProxy(
            routing_api, route_cache, in_flight, balancer, heartbeat.gateway_id
        )
        self._count = MetricsSink(heartbeat, route_cache)
        self._outbox = Outbox(request_log)
        self._inference = InferenceEndpoint(
            proxy=self._proxy,
            key_policy=key_policy,
            route_cache=route_cache,
            body_budget=body_budget,
            sinks=[self._count, self._outbox.add],
        )
        self._responses = ResponsesEndpoints(self._inference, StoreClient(routing_api, route_cache))
        self._realtime = RealtimeEndpoint(self._inference, body_budget, self._clients.draining)
        self._endpoints = Endpoints(
            admin_api=admin_api,
            route_cache=route_cache,
            model_list=ModelList(routing_api, route_cache, self._tasks),
            keys=KeyEndpoints(admin_api, self._key_cache, route_cache),
            request_routes=RequestRoutes(request_log, self._outbox, route_cache),
            heartbeat=heartbeat,
            body_budget=body_budget,
            inference=self._inference,
            responses=self._responses,
        )

        self._tasks.spawn(route_cache.follow_controller())
        self._tasks.spawn(self._key_cache.follow_controller())
        self._tasks.spawn(key_policy.share_usage(routing_api, heartbeat.gateway_id))
        self._tasks.spawn(balancer.share_load(routing_api, heartbeat.gateway_id))
        self._tasks.spawn(heartbeat.run())
        self._tasks.spawn(self._outbox.run())
        if drain_api and (socket_path := os.environ.get(SOCKET_VARIABLE)):
            drain = NodeDrain(
                drain_api,
                node=node,
                gateway_id=heartbeat.gateway_id,
                clients=self._clients,
                inference=self._inference,
                outbox=self._outbox,
                route_cache=route_cache,
            )
            self._tasks.spawn(drain.run(socket_path))

    @property
    def active_requests(self) -> int:
        """How many inference requests, background responses and realtime sessions it holds."""
        return self._inference.active_requests

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        path = paths.canonical(scope["path"])
        headers = scope["headers"]
        if scope["type"] == "http":
            is_inference = path in INFERENCE_PATHS and scope["method"] == "POST"
        elif path == REALTIME_PATH:  # From here on, a session is refused as a request would be.
            is_inference = True
            scope, send = {**scope, "type": "http"}, ErrorTranslator(send)
        else:
            return await send({"type": "websocket.close"})
        receive, send = unread_body.guard(scope, receive, send)
        try:
            if self._clients.draining.is_set():
                send = closing_connection(send)
                self._clients.check(path, is_inference=is_inference)
            keys = self._key_cache.keys or await self._keys_at_start(path, headers)
            principal = ANONYMOUS
            if path in admin.METHODS:
                # These responses get no CORS headers, so no other site's page can read them.
                principal = self._access.check_administration(
                    headers,
                    keys,
                    is_apply=path == admin.APPLY_PATH,
                    is_for_keys=path in (KEYS_PATH, REVOKE_PATH),
                )
            else:
                origin = asgi.header(headers, b"origin")
                if origin and self._access.allows_origin(headers, self._cors_origins, keys):
                    send = origins.with_cors_headers(send, origin)
                    if scope["method"] == "OPTIONS":  # A preflight request carries no key.
                        return await origins.answer_preflight(headers, send)
                elif origin and path not in paths.PUBLIC:
                    raise origins.forbidden_error(origin)
                if path not in paths.PUBLIC:
                    principal = self._access.check_inference(headers, keys)
        except FmaError as error:
            if is_inference:  # It is counted and not logged, so no stranger can flush the log.
                self._count(refusal_record({**scope, "path": path}, error))
            return await error_response(error, path)(scope, receive, send)

        self._clients.open_requests += 1
        try:
            if is_inference:
                return await self._serve(principal, {**scope, "path": path}, receive, send)
            return await self._endpoints.dispatch(principal, path, scope, receive, send)
        except FmaError as error:
            return await error_response(error, path)(scope, receive, send)
        finally:
            self._clients.open_requests -= 1

    async def close(self) -> None:
        """Stop the background tasks, deliver the last records, and disconnect from engines."""
        await self._responses.close()
        await self._inference.close()
        await self._tasks.cancel()
        await self._outbox.close()
        await self._proxy.close()

    def _serve(
        self, principal: Principal, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> Awaitable[None]:
        """Hand an inference request to the endpoint for its path."""
        if scope["path"] == RESPONSES_PATH:
            return self._responses.create(principal, scope, receive, send)
        if scope["path"] == REALTIME_PATH:

            def check_key() -> None:
                self._access.check_inference(scope["headers"], self._key_cache.keys or NO_KEYS)

            return self._realtime.serve(principal, scope, receive, send, check_key)
        return self._inference.serve(principal, scope, receive, send)

    async def _keys_at_start(self, path: str, headers: asgi.Headers) -> KeySet:
        """Wait for the controller's first answer, unless no named key could matter."""
        if path in paths.PUBLIC or self._access.identify(headers):
            return NO_KEYS
        return await self._key_cache.wait_for_keys()

    async def _lifespan(self, receive: asgi.Receive, send: asgi.Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self.close()
        await send({"type": "lifespan.shutdown.complete"})
