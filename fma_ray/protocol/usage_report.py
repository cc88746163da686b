"""What an engine's gate tells the gateway about one request."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class UsageReport:
    """A request's tokens, and how long it was paused. None means not known."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    paused_ms: int | None = None
