"""These classes count each key's requests and tokens over the last minute, and refuse the excess.

They have no clock and do no I/O. A request's tokens are known only when it ends, so until then it
holds an estimate of them. Otherwise, any number of requests at once would pass a limit on tokens.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field

from fma_ray.errors import FmaError
from fma_ray.keys import LIMIT_WINDOW_S, KeyUsage, Principal
from fma_ray.units import plural


class SlidingWindow:
    """The sum of the amounts that were added in the last minute.

    Amounts of the same second are merged, and expire with the last of them. So the window stays
    small at any rate, and nothing expires early.
    """

    __slots__ = ("_entries", "_second_ends_s", "total")

    def __init__(self) -> None:
        self.total = 0  # It may still include amounts that have expired.
        self._entries: deque[tuple[float, int]] = deque()  # A time and an amount, oldest first.
        self._second_ends_s = 0.0  # That of the last entry.

    def add(self, amount: int, at_s: float) -> None:
        self.total += amount
        entries = self._entries
        if entries and at_s < self._second_ends_s:
            last_s, earlier = entries[-1]
            entries[-1] = at_s if at_s > last_s else last_s, earlier + amount
        else:
            self._expire(at_s)
            entries.append((at_s, amount))
            self._second_ends_s = at_s // 1 + 1

    def seconds_until_below(self, limit: int, now_s: float) -> float:
        """Return how long it takes the sum to fall below `limit`, which must be positive."""
        self._expire(now_s)
        total, until_s = self.total, now_s
        for at_s, amount in self._entries:
            if total < limit:
                break
            total, until_s = total - amount, at_s + LIMIT_WINDOW_S
        return until_s - now_s

    def _expire(self, now_s: float) -> None:
        while self._entries and self._entries[0][0] + LIMIT_WINDOW_S <= now_s:
            self.total -= self._entries.popleft()[1]


@dataclass(slots=True)
class _Counts:
    """What counts towards one key's limits."""

    requests: SlidingWindow = field(default_factory=SlidingWindow)
    tokens: SlidingWindow = field(default_factory=SlidingWindow)
    reserved_tokens: int = 0  # The estimates of this gateway's unfinished requests.


class RateLimits:
    """The counts of the keys that have limits: this gateway's own, and what the others report."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, _Counts] = defaultdict(_Counts)  # By name.
        self._unshared = KeyUsage()

    def admit(self, principal: Principal, estimated_tokens: int, now_s: float) -> None:
        """Count a request and reserve its tokens, or raise an error that says when to retry.

        Its own tokens never keep a request out, or one that is above the limit could never run.
        """
        name, rpm, tpm = principal.name or "", principal.rpm, principal.tpm
        counts = self._counts[name]
        may_be_at_limit = (rpm and counts.requests.total >= rpm) or (
            tpm and counts.tokens.total + counts.reserved_tokens >= tpm
        )
        if may_be_at_limit and (error := _refusal(principal, counts, now_s)):
            raise error
        counts.reserved_tokens += estimated_tokens
        if rpm:
            counts.requests.add(1, now_s)
            self._unshared.requests[name] = self._unshared.requests.get(name, 0) + 1

    def settle(self, name: str, *, estimated_tokens: int, tokens: int, now_s: float) -> None:
        """Replace the estimate of a request that has ended by the tokens that it used."""
        counts = self._counts[name]
        counts.reserved_tokens -= estimated_tokens
        if tokens:
            counts.tokens.add(tokens, now_s)
            self._unshared.tokens[name] = self._unshared.tokens.get(name, 0) + tokens

    def take_unshared(self) -> KeyUsage:
        """Return what this gateway has counted since the last call."""
        usage, self._unshared = self._unshared, KeyUsage()
        return usage

    def add_shared(self, usage: KeyUsage, now_s: float) -> None:
        """Count what another gateway has served."""
        for name, requests in usage.requests.items():
            self._counts[name].requests.add(requests, now_s - usage.age_s)
        for name, tokens in usage.tokens.items():
            self._counts[name].tokens.add(tokens, now_s - usage.age_s)

    def keep_only(self, names: Collection[str]) -> None:
        """Forget the keys that have been revoked, unless their requests have yet to settle."""
        for name, counts in list(self._counts.items()):
            if name not in names and not counts.reserved_tokens:
                del self._counts[name]


def _refusal(principal: Principal, counts: _Counts, now_s: float) -> FmaError | None:
    """Return the error for the limit that will hold for longest, or None if none is reached."""
    rpm, tpm = principal.rpm, principal.tpm
    requests_s = counts.requests.seconds_until_below(rpm, now_s) if rpm else 0.0
    tokens_s = _seconds_until_tokens(tpm, counts, now_s) if tpm else 0.0
    if not (requests_s or tokens_s):
        return None
    if requests_s >= tokens_s:
        limit = f"{plural(rpm or 0, 'request')} a minute"
    else:
        limit = f"{plural(tpm or 0, 'token')} a minute"
        if counts.reserved_tokens:
            limit += f", counting an estimated {counts.reserved_tokens} for its unfinished requests"
    retry_after_s = math.ceil(max(requests_s, tokens_s))
    message = f"The key {principal.name!r} is at its limit of {limit}. Retry in {retry_after_s} s."
    return FmaError("rate_limit_exceeded", message, retry_after_s)


def _seconds_until_tokens(tpm: int, counts: _Counts, now_s: float) -> float:
    if counts.reserved_tokens < tpm:
        return counts.tokens.seconds_until_below(tpm - counts.reserved_tokens, now_s)
    # Only the end of a request can make room, and that may come at any moment.
    return max(1.0, counts.tokens.seconds_until_below(tpm, now_s))
