"""This module names the gateway's paths, and maps the other spellings that clients send to them.

Clients join a base URL and a route in different ways, so slashes and `/v1` arrive doubled or not at
all. Only the canonical spelling is checked for access, routed, and sent to an engine.
"""

import re

from fma_ray import ui
from fma_ray.gateway import admin
from fma_ray.protocol.engine_http import INFERENCE_PATHS
from fma_ray.protocol.realtime import REALTIME_PATH
from fma_ray.protocol.stored_responses import RESPONSES_PATH

HEALTH = "/health"
METRICS = "/metrics"
MODELS = "/v1/models"

# These paths need no key.
PUBLIC = frozenset({HEALTH, *ui.PATHS})

_KNOWN = frozenset({METRICS, MODELS, REALTIME_PATH, *PUBLIC, *INFERENCE_PATHS, *admin.METHODS})
# Clients build these paths from a base URL, which may or may not end in /v1.
_WITH_OPTIONAL_V1 = INFERENCE_PATHS | {MODELS, HEALTH, REALTIME_PATH}
_ONE_MODEL = re.compile(r"/+(?:v1/+){0,2}models/(?P<name>.+)", re.DOTALL)
_ONE_RESPONSE = re.compile(r"/(?:v1/){0,2}responses/(?P<rest>[^/]+(?:/cancel)?)")


def canonical(path: str) -> str:
    """Return the gateway's own spelling of `path`, or `path` itself if it names no route."""
    if path in _KNOWN:
        return path
    single_slashed = "/" + "/".join(filter(None, path.split("/")))
    if single_slashed in _KNOWN:
        return single_slashed
    for candidate in (f"/v1{single_slashed}", single_slashed.removeprefix("/v1")):
        if candidate in _WITH_OPTIONAL_V1:
            return candidate
    if match := _ONE_RESPONSE.fullmatch(single_slashed):
        return f"{RESPONSES_PATH}/{match['rest']}"
    # This matches the path as it was sent, because a model's name may hold any slashes.
    match = _ONE_MODEL.fullmatch(path)
    return f"{MODELS}/{match['name']}" if match else path
