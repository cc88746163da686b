"""What an engine's gate tells the gateway about one request, and how that travels.

A gateway asks for reports with `USAGE_HEADER`. The gate then puts the report in the same header of
a plain response. In a stream, it puts the counts so far before every chunk. So the gateway has them
when a client leaves at `[DONE]`, or when the engine dies, and neither side parses an event.

In a stream, each report is between two `MARK` bytes. That byte occurs in no UTF-8 text. If an
engine sends one all the same, the gate doubles it, so the gateway restores any stream exactly.
"""

from typing import NamedTuple

USAGE_HEADER = "x-fma-usage"
IN_STREAM = b"in-stream"  # The header's value in a response whose chunks have the reports.
MARK = b"\xff"
# A GET of this, with the headers that a request had, returns its report once it has ended.
USAGE_PATH = "/fma/usage"
# A command's server may report any number. One this large is taken for unknown.
MAX_TOKENS = 2**32

_UNKNOWN = -1


class UsageReport(NamedTuple):
    """A request's tokens, and the times that only its engine knows. None means not known."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    paused_ms: int | None = None
    adapter_ms: int = 0  # How long it waited for its adapter.
    queued_ms: int = 0  # How long it was in vLLM's queue.


def encode_report(
    prompt_tokens: int | None,
    completion_tokens: int | None,
    paused_ms: int,
    adapter_ms: int,
    queued_ms: int,
) -> bytes:
    """Return a report as it travels. It takes the fields, because it runs for every chunk."""
    return b"%d %d %d %d %d" % (
        _UNKNOWN if prompt_tokens is None else prompt_tokens,
        _UNKNOWN if completion_tokens is None else completion_tokens,
        paused_ms,
        adapter_ms,
        queued_ms,
    )


def decode_report(encoded: bytes) -> UsageReport:
    """Return the report that `encode_report` made."""
    prompt_tokens, completion_tokens, *times_ms = map(int, encoded.split())
    return UsageReport(
        prompt_tokens if 0 <= prompt_tokens < MAX_TOKENS else None,
        completion_tokens if 0 <= completion_tokens < MAX_TOKENS else None,
        *times_ms,
    )
