"""These are the JSON responses and errors that the gateway writes itself."""

import json

from starlette.responses import Response

from fma_ray.errors import FmaError, http_status, openai_body

# OpenAI's clients would try twice more, which delays the error and may crash more engines.
_CODES_NOT_TO_RETRY = {"engine_start_failed", "engine_failed"}


def json_response(value: object, status: int = 200) -> Response:
    """Return `value` as JSON in ASCII.

    Starlette's JSONResponse writes UTF-8, and so fails on text that holds a lone surrogate, such
    as the name of a file in another encoding.
    """
    return Response(json.dumps(value), status, media_type="application/json")


def error_response(error: FmaError) -> Response:
    """Return `error` in OpenAI's shape, with headers that tell the client whether to retry."""
    response = json_response(openai_body(error), http_status(error))
    if error.code in _CODES_NOT_TO_RETRY:
        response.headers["x-should-retry"] = "false"
    if error.retry_after_s:
        response.headers["retry-after"] = str(int(error.retry_after_s))
    return response
