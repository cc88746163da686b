"""This module routes every request that is not an inference request, with Starlette.

That covers the model list, the health check, the metrics, the status page, the admin API, and the
errors for a wrong path or method. `Gateway` has checked a request's credentials before it is here.
"""

from urllib.parse import quote, unquote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fma_ray import asgi, ui
from fma_ray.errors import FmaError
from fma_ray.gateway import admin, paths
from fma_ray.gateway.body_limits import BodyBudget
from fma_ray.gateway.heartbeat import Heartbeat
from fma_ray.gateway.keys.endpoints import KeyEndpoints
from fma_ray.gateway.metrics_view import view_for
from fma_ray.gateway.model_list import ModelList
from fma_ray.gateway.proxy.inference import InferenceEndpoint
from fma_ray.gateway.request_routes import RequestRoutes
from fma_ray.gateway.responses import error_response, json_response
from fma_ray.gateway.responses_api.endpoints import ResponsesEndpoints
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.keys import Principal
from fma_ray.protocol.engine_http import INFERENCE_PATHS
from fma_ray.protocol.gateway import AdminApi
from fma_ray.protocol.realtime import REALTIME_PATH

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Endpoints:
    """The gateway's Starlette application, and the endpoints that the gateway answers itself."""

    def __init__(
        self,
        *,
        admin_api: AdminApi,
        route_cache: RouteCache,
        model_list: ModelList,
        keys: KeyEndpoints,
        request_routes: RequestRoutes,
        heartbeat: Heartbeat,
        body_budget: BodyBudget,
        inference: InferenceEndpoint,
        responses: ResponsesEndpoints,
    ) -> None:
        self._admin_api = admin_api
        self._route_cache = route_cache
        self._model_list = model_list
        self._heartbeat = heartbeat
        self._inference = inference
        admin_endpoints = admin.AdminEndpoints(
            admin_api, route_cache, body_budget, keys, request_routes
        )
        routes = [
            Route(paths.HEALTH, self._health),
            Route(paths.METRICS, self._metrics),
            Route(paths.MODELS, self._list_models),
            Route(paths.MODELS + "/{name:path}", self._describe_model),
            *responses.routes(),
            Route(REALTIME_PATH, _refuse_plain_http),
            *admin_endpoints.routes(),
            *ui.routes(),
            # A POST to these bypasses the router. They are listed so that other methods get a 405.
            *(Route(path, Response(), methods=["POST"]) for path in INFERENCE_PATHS),
        ]
        handlers = {FmaError: _on_error, 404: _on_unknown_path, 405: _on_wrong_method}
        self._app = Starlette(routes=routes, exception_handlers=handlers)
        self._app.router.redirect_slashes = False

    async def dispatch(
        self,
        principal: Principal,
        path: str,
        scope: asgi.Scope,
        receive: asgi.Receive,
        send: asgi.Send,
    ) -> None:
        """Route a request by `path`, the canonical path for which its credentials were checked.

        The router must match no other path than that. It would ignore a final line break, so it
        gets the path percent-encoded. It would also strip a `root_path`, so it gets none.
        """
        state = {"requested_path": scope["path"], "principal": principal}
        routed_scope = {**scope, "path": quote(path), "root_path": "", "state": state}
        await self._app(routed_scope, receive, send)

    async def _health(self, _: Request) -> Response:
        if self._route_cache.closing:
            # `fma serve` polls this count, and stops the server when it reaches zero.
            requests = self._inference.active_requests
            return json_response({"status": "stopping", "requests": requests}, 503)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        # An extra heartbeat makes the scrape include this gateway's latest requests.
        await admin.with_read_timeout(self._heartbeat.send())
        view = view_for(request.state.principal, self._route_cache.catalog)
        text = await admin.with_read_timeout(self._admin_api.metrics(view))
        return Response(text, media_type=_PROMETHEUS_TEXT)

    async def _list_models(self, request: Request) -> Response:
        listing = await self._model_list.listing(request.state.principal.models)
        return Response(listing, media_type="application/json")

    async def _describe_model(self, request: Request) -> Response:
        name = unquote(request.path_params["name"])
        granted = request.state.principal.models
        # Slashes around the name are ignored, unless they are part of a model's name.
        if name not in self._route_cache.catalog.limited_to(granted):
            name = name.strip("/")
        return json_response(await self._model_list.describe(name, granted))


async def _refuse_plain_http(_: Request) -> Response:
    raise FmaError("invalid_request", f"{REALTIME_PATH} is a WebSocket. Connect to it with ws://.")


async def _on_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, FmaError)
    is_admin = _path_of(request) in admin.METHODS
    return error_response(error.for_administrator() if is_admin else error)


async def _on_unknown_path(request: Request, _: Exception) -> Response:
    path = _path_of(request)
    message = f"There is no route {path[:200]!r}."
    if path.rstrip("/") == "/v1":
        message += " That is the base URL, to which clients add a route such as /models."
    elif not path.startswith(("/v1/", "/fma/")):
        message += " The base URL should end in /v1."
    return error_response(FmaError("not_found", message))


async def _on_wrong_method(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    assert error.headers
    allowed = ", ".join(sorted(error.headers["Allow"].split(", ")))  # Starlette joins a set.
    message = f"{_path_of(request)[:200]} does not take {request.method}. It takes {allowed}."
    response = error_response(FmaError("method_not_allowed", message))
    response.headers["allow"] = allowed
    return response


def _path_of(request: Request) -> str:
    return unquote(request.scope["path"])
