"""These are the JSON responses and errors that the gateway writes itself."""

import json

from starlette.responses import Response

from fma_ray.errors import FmaError, error_body, http_status

# OpenAI's clients would try twice more, which delays the error and may crash more engines.
_CODES_NOT_TO_RETRY = {"engine_start_failed", "engine_failed"}


def json_response(value: object, status: int = 200) -> Response:
    """Return `value` as JSON in ASCII.

    Starlette's JSONResponse writes UTF-8, and so fails on text that holds a lone surrogate, such
    as the name of a file in another encoding.
    """
    return Response(json.dumps(value), status, media_type="application/json")


def error_response(error: FmaError, path: str = "") -> Response:
    """Return `error` for a client of `path`, with headers that tell it whether to retry."""
    response = json_response(error_body(error, path), http_status(error))
    if error.code in _CODES_NOT_TO_RETRY:
        response.headers["x-should-retry"] = "false"
    if error.retry_after_s:
        response.headers["retry-after"] = str(int(error.retry_after_s))
    return response
