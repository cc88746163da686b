"""The gateway's routes, and the other spellings of them that clients send.

Clients join a base URL and a route in different ways, so slashes and `/v1` come doubled or not at
all. Only the route's own spelling is checked for access and sent to an engine.
"""

import re

from fma_ray import ui
from fma_ray.errors import FmaError
from fma_ray.gateway import admin
from fma_ray.protocol.engine_http import INFERENCE_PATHS

ONE_MODEL = "/v1/models/"
PUBLIC = frozenset({"/health", *ui.PATHS})

_METHODS = {
    "/metrics": "GET",
    "/v1/models": "GET",
    **dict.fromkeys(PUBLIC, "GET"),
    **dict.fromkeys(INFERENCE_PATHS, "POST"),
    **admin.METHODS,
}
_UNDER_A_BASE_URL = INFERENCE_PATHS | {"/v1/models", "/health"}
_NAMED_MODEL = re.compile(r"/+(?:v1/+){0,2}models/(.+)", re.S)


def canonical(path: str) -> str:
    """Return the route that `path` spells, or `path` itself if there is none."""
    if path in _METHODS:
        return path
    tidy = "/" + "/".join(filter(None, path.split("/")))
    if tidy in _METHODS:
        return tidy
    for route in (f"/v1{tidy}", tidy.removeprefix("/v1")):
        if route in _UNDER_A_BASE_URL:
            return route
    named = _NAMED_MODEL.fullmatch(path)  # A model's name may hold any slashes.
    return ONE_MODEL + named[1] if named else path


def allowed_methods(path: str) -> tuple[str, ...]:
    method = "GET" if path.startswith(ONE_MODEL) else _METHODS.get(path)
    if method is None:
        hint = "" if path.startswith(("/v1/", "/fma/")) else " The base URL should end in /v1."
        if path.rstrip("/") == "/v1":
            hint = " That is the base URL, to which clients add a route such as /models."
        raise FmaError("not_found", f"There is no route {path[:200]!r}.{hint}")
    return ("GET", "HEAD") if method == "GET" else (method,)
