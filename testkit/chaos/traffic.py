"""Clients that send requests one after another, and a count of how each request ended."""

import asyncio
import json
import random
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from testkit.chaos.accounts import Receipt
from testkit.chaos.cluster import ADAPTERS, PAUSING, PINNED, SWITCHING

# Far beyond any wait that the config allows. The first four outcomes must never happen.
HUNG_AFTER_S = 120
HUNG, WRONG_MODEL, CUT_SHORT, WRONG_TOKENS = FORBIDDEN = (
    "hung",
    "wrong model",
    "cut short without an error",
    "a token lost or repeated",
)
SERVED, ERROR, NO_GATEWAY = "served", "an error that names its cause", "a broken connection"
_DONE = "data: [DONE]\n\n"
_TOKEN_INTERVAL_S = 0.005
_SHORT_TOKENS = 3
_LONG_TOKENS = 600  # Such a request outlasts max_wait, so it is paused if it is in the way.


class Traffic:
    """Sends requests, and counts their outcomes."""

    def __init__(self, session: aiohttp.ClientSession, slowdown: int) -> None:
        self.outcomes = Counter[str]()
        # When each request that was not served had been sent, and its model or its adapter's base.
        self._misses: list[tuple[float, str]] = []
        self.errors = Counter[str]()
        self.served_from_s: dict[str, float] = {}  # When each name's last good request was sent.
        self.recovering_since_s = 0.0  # Clients favour the names that have not been served since.
        self.receipts: dict[str, Receipt] = {}  # By each request's id.
        self.resumed = 0  # The streams that were served whole, with a sleep between two tokens.
        self._wakes: set[tuple[int, int]] = set()
        self._models_by_pid: defaultdict[int, set[str]] = defaultdict(set)
        self.stopping = False
        self._session = session
        self._slowdown = slowdown

    @property
    def switches(self) -> int:
        """How many wakes the engines have counted. Their count outlives the controller's."""
        return len(self._wakes)

    @property
    def shared_engines(self) -> int:
        """How many engines have answered for more than one model."""
        return sum(len(models) > 1 for models in self._models_by_pid.values())

    def missed_since(self, since_s: float) -> set[str]:
        """Return the models that have missed a request which was sent after that time."""
        return {model for sent_s, model in self._misses if sent_s > since_s}

    async def client(self, models: Sequence[str], tokens: int, seed: int) -> None:
        """Send requests for random models until `stopping` is set."""
        source = random.Random(seed)
        while not self.stopping:
            due = [m for m in models if self.served_from_s.get(m, 0) <= self.recovering_since_s]
            model = source.choice(due if due and source.random() < 0.75 else models)
            outcome = await self.ask(model, stream=source.random() < 0.5, tokens=tokens)
            think_s = source.uniform(0, 0.04) * self._slowdown
            await asyncio.sleep(think_s if outcome == SERVED else 0.2)

    async def ask(
        self, model: str, *, stream: bool = False, tokens: int = _SHORT_TOKENS, **more: object
    ) -> str:
        """Send one request, and return its outcome."""
        began_s, sent, request_id = time.monotonic(), time.time(), secrets.token_hex(8)
        words = 1 + len(self.receipts) % 7
        body = {"model": model, "prompt": "word " * words, "stream": stream, "chunks": tokens}
        body |= {"interval_s": _TOKEN_INTERVAL_S * self._slowdown, **more}
        headers = {"x-request-id": request_id}
        try:
            async with (
                asyncio.timeout(HUNG_AFTER_S),
                self._session.post("/v1/completions", json=body, headers=headers) as response,
            ):
                text = await response.text()
                outcome, why = classify_response(model, text, tokens, stream and response.ok)
        except aiohttp.ClientError:  # Its own library tells the client, so that is not silent.
            outcome, why = NO_GATEWAY, NO_GATEWAY
        except TimeoutError:
            outcome, why = HUNG, HUNG
        self.outcomes[outcome] += 1
        if outcome in (SERVED, ERROR):
            self.receipts[request_id] = Receipt(
                sent=sent,
                ended=time.time(),
                is_served=outcome == SERVED,
                prompt_tokens=words,
                completion_tokens=tokens if outcome == SERVED else text.count('"index":'),
            )
        if outcome == SERVED:
            events = _events(text)
            self._models_by_pid[events[0]["pid"]].add(events[0]["model"])
            wakes = {(event["pid"], event["wakes"]) for event in events}
            self._wakes |= wakes
            self.resumed += len(wakes) > 1
            self.served_from_s[model] = max(began_s, self.served_from_s.get(model, 0))
        else:
            self._misses.append((began_s, ADAPTERS.get(model, model)))
            self.errors[why] += 1
        return outcome


def classify_response(model: str, text: str, tokens: int, stream: bool) -> tuple[str, str]:
    """Return a response's outcome and, unless it was served, its error code or its end."""
    try:
        events = _events(text)
    except ValueError:
        return CUT_SHORT, text[-200:]
    base, adapter = (ADAPTERS[model], model) if model in ADAPTERS else (model, None)
    expected = {"model": base, "weights": base, "adapter": adapter}
    if any(event.get(key, value) != value for event in events for key, value in expected.items()):
        return WRONG_MODEL, text[-200:]
    indexes = [event["index"] for event in events if "index" in event]
    if indexes != list(range(len(indexes))):  # This holds even for a stream that then fails.
        return WRONG_TOKENS, text[-200:]
    if events and "error" in events[-1]:
        return ERROR, events[-1]["error"]["code"]
    if not (text.endswith(_DONE) if stream else len(events) == 1):
        return CUT_SHORT, text[-200:]
    received = indexes if stream else events[0].get("tokens")
    return (SERVED, "") if received == list(range(tokens)) else (WRONG_TOKENS, text[-200:])


def _events(text: str) -> list[dict[str, Any]]:
    """Parse a stream's events, without its comments. A plain response counts as one event."""
    parts = text.removesuffix(_DONE).split("\n\n")
    return [json.loads(part.removeprefix("data: ")) for part in parts if part and part[0] != ":"]


@asynccontextmanager
async def traffic(url: str, seed: int, slowdown: int = 1) -> AsyncIterator[Traffic]:
    """Run one client for the pinned model, and six that pick among the other names at random.

    Each model of PAUSING also gets long requests. Those models outnumber the devices that are not
    pinned, so nearly every fault comes while some request is paused.

    `slowdown` divides the rates of requests and of tokens. That leaves the processes that restart
    more of the cores.
    """
    clients = [([PINNED], _SHORT_TOKENS), *[([*SWITCHING, *ADAPTERS], _SHORT_TOKENS)] * 6]
    clients += [([model], _LONG_TOKENS // slowdown) for model in PAUSING]
    async with (
        aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session,
        asyncio.TaskGroup() as group,
    ):
        running = Traffic(session, slowdown)
        for number, (models, tokens) in enumerate(clients):
            group.create_task(running.client(models, tokens, 100 * seed + number))
        try:
            yield running
        finally:
            running.stopping = True
