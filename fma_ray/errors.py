"""The error that users see, and the one place that gives it an HTTP status and OpenAI's shape."""

import shlex
from typing import Any

HTTP_STATUS = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "invalid_config": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "not_found": 404,
    "model_not_found": 404,
    "method_not_allowed": 405,
    "pinned": 409,
    "superseded": 409,
    "body_too_large": 413,
    "queue_full": 429,
    "internal_error": 500,
    "engine_failed": 502,
    "engine_start_failed": 503,
    "drain_timeout": 503,
    "no_device": 503,
    "unavailable": 503,
}


class FmaError(Exception):
    """A failure whose `message` names its cause. `code` is stable, for programs to test.

    Any client may see `message`. `detail` is for administrators only: it may hold an engine's log.
    """

    def __init__(
        self, code: str, message: str, retry_after_s: int | None = None, detail: str = ""
    ) -> None:
        # All of them, to survive pickling between actors.
        super().__init__(code, message, retry_after_s, detail)
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.message}\n{self.detail}" if self.detail else self.message

    def for_administrator(self) -> "FmaError":
        """Return the same error with its detail in its message."""
        return FmaError(self.code, str(self), self.retry_after_s)


class UnreachableError(FmaError):
    """The other side of a call is gone or does not answer."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__("unavailable", message, detail=detail)
        self.args = (message, detail)


def log_hint(model: str) -> str:
    return f"An administrator finds the rest with `fma logs {shlex.quote(model)}`."


def http_status(error: FmaError) -> int:
    return HTTP_STATUS.get(error.code, 500)


def openai_body(error: FmaError) -> dict[str, Any]:
    kind = "invalid_request_error" if http_status(error) < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}
