"""This module compares the request log with what the clients of a chaos run counted themselves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fma_ray.gateway.outbox import DELIVERY_INTERVAL_S
from fma_ray.records.record import RequestRecord, UsageTotal

# A gateway waits this interval between deliveries, and on a busy machine each also takes time.
LOSS_WINDOW_S = DELIVERY_INTERVAL_S + 2


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """What a client counted of a request whose response reached its end."""

    sent: float  # Unix time.
    ended: float
    is_served: bool
    prompt_tokens: int
    completion_tokens: int  # Those that it received.


@dataclass(frozen=True, kw_only=True)
class GatewayDeath:
    """The Unix times at which a gateway could last deliver records, and at which it was gone."""

    cut_off: float
    ended: float

    def may_have_lost(self, receipt: Receipt) -> bool:
        # A client may read the end of a response from its socket after the gateway has gone.
        return receipt.sent <= self.ended and receipt.ended >= self.cut_off - LOSS_WINDOW_S


@dataclass(kw_only=True)
class Audit:
    """The outcome of a comparison."""

    counted_tokens: int = 0  # By the clients, in the requests that were served.
    recorded_tokens: int = 0  # In the records of those requests.
    lost_tokens: int = 0  # In those of them whose records a gateway may lose, and did.
    lost_records: int = 0
    problems: list[str] = field(default_factory=list)


def audit(
    receipts: Mapping[str, Receipt],
    deaths: Sequence[GatewayDeath],
    records: Sequence[RequestRecord],
    totals: Sequence[UsageTotal],
) -> Audit:
    """Check each request's record by its id, and the totals against the records."""
    found = Audit()
    repeats = Counter(record.id for record in records)
    found.problems += [f"{name} has {n} records" for name, n in repeats.items() if n > 1]
    by_id = {record.id: record for record in records}
    for name, receipt in receipts.items():
        tokens = (receipt.prompt_tokens + receipt.completion_tokens) * receipt.is_served
        found.counted_tokens += tokens
        if record := by_id.get(name):
            found.recorded_tokens += _tokens(record) * receipt.is_served
            if not _agrees(receipt, record):
                found.problems.append(f"{receipt} has {record}")
        elif any(death.may_have_lost(receipt) for death in deaths):
            found.lost_tokens += tokens
            found.lost_records += 1
        else:
            found.problems.append(f"{name} has no record: {receipt}, despite {deaths}")
    in_totals = sum(total.requests for total in totals), sum(map(_tokens, totals))
    in_records = len(records), sum(map(_tokens, records))
    if in_totals != in_records:
        found.problems.append(
            f"Requests and tokens: {in_totals} in totals, {in_records} in records"
        )
    return found


def _agrees(receipt: Receipt, record: RequestRecord) -> bool:
    if receipt.is_served or receipt.completion_tokens:
        counted = receipt.prompt_tokens, receipt.completion_tokens
        return (record.prompt_tokens, record.completion_tokens) == counted
    # A plain request that is cut off has made tokens that its client never sees.
    return not (record.stream and record.completion_tokens)


def _tokens(usage: RequestRecord | UsageTotal) -> int:
    return (usage.prompt_tokens or 0) + (usage.completion_tokens or 0)
