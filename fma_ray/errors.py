"""The error that users see, and how it becomes an HTTP response in OpenAI's format."""

import shlex
from typing import Any

# Every error code, with its HTTP status. The codes are public, and docs/api.md lists them.
HTTP_STATUS = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "invalid_config": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "not_found": 404,
    "model_not_found": 404,
    "key_not_found": 404,
    "method_not_allowed": 405,
    "key_exists": 409,
    "pinned": 409,
    "superseded": 409,
    "body_too_large": 413,
    "queue_full": 429,
    "rate_limit_exceeded": 429,
    "internal_error": 500,
    "engine_failed": 502,
    "engine_start_failed": 503,
    "adapter_failed": 503,
    "drain_timeout": 503,
    "no_device": 503,
    "unavailable": 503,
    "request_stalled": 504,
}

_ANTHROPIC_PATHS = ("/v1/messages", "/v1/messages/count_tokens")
_COHERE_PATHS = ("/cohere/v2/chat", "/v2/embed", "/v2/rerank")


class FmaError(Exception):
    """A failure with a `message` for people, and a stable `code` for programs.

    Any client may see `message`. `detail` is for administrators only: it may hold an engine's log.
    """

    def __init__(
        self, code: str, message: str, retry_after_s: int | None = None, detail: str = ""
    ) -> None:
        # Pickle rebuilds an exception from its `args`, and errors travel between Ray actors.
        super().__init__(code, message, retry_after_s, detail)
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.message}\n{self.detail}" if self.detail else self.message

    def for_administrator(self) -> "FmaError":
        """Return a copy whose message includes the detail."""
        return FmaError(self.code, str(self), self.retry_after_s)


class UnreachableError(FmaError):
    """The server or actor that was called is gone, or does not answer."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__("unavailable", message, detail=detail)
        self.args = (message, detail)  # For pickle, these must match this constructor.


class ClientLeftError(FmaError):
    """A client has disconnected before it had sent the whole of its request."""

    def __init__(self) -> None:
        super().__init__("invalid_request", "The client left before it had sent its request.")
        self.args = ()  # For pickle, these must match this constructor.


def log_hint(model: str) -> str:
    """Return the sentence that ends an error whose details are in the model's log."""
    return f"An administrator can run `fma logs {shlex.quote(model)}` for details."


def http_status(error: FmaError) -> int:
    """Return the HTTP status for an error. An unknown code gets 500."""
    return HTTP_STATUS.get(error.code, 500)


def openai_body(error: FmaError) -> dict[str, Any]:
    """Return the JSON body for an error, in OpenAI's format. It leaves out the detail."""
    kind = "invalid_request_error" if http_status(error) < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}


def error_body(error: FmaError, path: str) -> dict[str, Any]:
    """Return `openai_body`, with the field that the API of `path` has in addition."""
    if path in _ANTHROPIC_PATHS:
        return {"type": "error", **openai_body(error)}
    if path in _COHERE_PATHS:
        return {"message": error.message, **openai_body(error)}
    return openai_body(error)
