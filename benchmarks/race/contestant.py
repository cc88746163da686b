"""What the race needs from a contestant that is running."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class RunningContestant:
    """How to reach a contestant, and how to tell that it really switched."""

    urls: Mapping[str, str]  # The base URL of each model.
    first_answer_s: float  # From starting the process to the first model's first token.
    # Called with the model before each request, on the clock, if the client has to do the switch.
    switch_to: Callable[[str], Awaitable[None]] | None = None
    # Headers that every timed response after a switch must carry.
    switch_headers: Mapping[bytes, bytes] = field(default_factory=dict)
