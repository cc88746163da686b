"""The record that every inference request ends in. It holds no prompt and no answer."""

from typing import Annotated

import msgspec

from fma_ray.protocol.usage_report import MAX_TOKENS

# The log refuses a count outside these bounds, so that its totals cannot overflow.
TokenCount = Annotated[int, msgspec.Meta(ge=0, lt=MAX_TOKENS)]
Milliseconds = Annotated[int, msgspec.Meta(gt=-(2**62), lt=2**62)]  # SQLite can store these.


class RequestRecord(msgspec.Struct, kw_only=True):
    """One request. Its fields are public, and None always means that a value is not known."""

    id: str  # Its x-request-id. A client may choose that, so it need not be unique.
    time: float  # When it arrived, in Unix time.
    key: str | None = None  # The name of its key.
    model: str | None = None  # The model whose engines serve it. None if it named none.
    name: str | None = None  # What it asked for: the model, an alias, an adapter or a preset.
    route: str
    stream: bool = False
    status: int  # The HTTP status that it ended in, or 499 if its client left.
    outcome: str  # A value of RequestOutcome.
    error: str | None = None  # The code of fma-ray's error.
    start: str | None = None  # awake, hot, warm or cold. None if it reached no engine.
    engine: str | None = None
    wait_ms: Milliseconds = 0
    waits_ms: dict[str, int] = {}  # The parts of `wait_ms`, by WaitCause.
    waited_for: str | None = None  # The model that was in the way for longest while it waited.
    paused_ms: Milliseconds | None = None
    first_token_ms: Milliseconds | None = None  # From its arrival.
    total_ms: Milliseconds
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None


class UsageTotal(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What one key or one model has used. A total has `key` or `model`, and never both."""

    key: str | msgspec.UnsetType | None = msgspec.UNSET
    model: str | msgspec.UnsetType | None = msgspec.UNSET
    requests: int
    failed: int  # Those of `requests` that were refused or failed.
    prompt_tokens: int | None  # None if no request's tokens are known.
    completion_tokens: int | None
    uncounted: int  # Those of `requests` that reached an engine, and whose tokens are not known.
    # For a model: the seconds that its engines were awake, times their shares of their devices.
    gpu_seconds: float | msgspec.UnsetType = msgspec.UNSET
