"""Clients that send requests without a pause, and a count of how each request ended."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import aiohttp

from testkit.chaos.cluster import PINNED, SWITCHING

# Far beyond any wait that the config allows. The first three outcomes must never happen.
HUNG_AFTER_S = 120
HUNG, WRONG_MODEL, CUT_SHORT = FORBIDDEN = ("hung", "wrong model", "cut short without an error")
SERVED, ERROR, NO_GATEWAY = "served", "an error that names its cause", "a broken connection"
_CHUNKS = 3


class Traffic:
    """Sends requests, and counts their outcomes."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.outcomes = Counter[str]()
        self.missed = Counter[str]()  # By model.
        self.errors = Counter[str]()
        self.served_from_s: dict[str, float] = {}  # When each model's last good request was sent.
        self._wakes: set[tuple[int, int]] = set()
        self.stopping = False
        self._session = session

    @property
    def switches(self) -> int:
        """How many wakes the engines have counted. Their count outlives the controller's."""
        return len(self._wakes)

    async def client(self, models: Sequence[str], seed: int) -> None:
        """Send requests for random models until `stopping` is set."""
        source = random.Random(seed)
        while not self.stopping:
            outcome = await self.ask(source.choice(models), stream=source.random() < 0.5)
            await asyncio.sleep(source.uniform(0, 0.04) if outcome == SERVED else 0.2)

    async def ask(self, model: str, *, stream: bool = False, **more: object) -> str:
        """Send one request, and return its outcome."""
        began_s = time.monotonic()
        fields = {"stream": True, "chunks": _CHUNKS, "interval_s": 0.005} if stream else {}
        try:
            async with (
                asyncio.timeout(HUNG_AFTER_S),
                self._session.post(
                    "/v1/completions", json={"model": model, **fields, **more}
                ) as response,
            ):
                outcome, why = classify_response(
                    model, text := await response.text(), stream and response.ok
                )
        except aiohttp.ClientError:  # Its own library tells the client, so that is not silent.
            outcome, why = NO_GATEWAY, NO_GATEWAY
        except TimeoutError:
            outcome, why = HUNG, HUNG
        self.outcomes[outcome] += 1
        if outcome == SERVED:
            first = json.loads(text.partition("\n")[0].removeprefix("data: "))
            self._wakes.add((first["pid"], first["wakes"]))
            self.served_from_s[model] = max(began_s, self.served_from_s.get(model, 0))
        else:
            self.missed[model] += 1
            self.errors[why] += 1
        return outcome


def classify_response(model: str, text: str, stream: bool) -> tuple[str, str]:
    """Return a response's outcome and, unless it was served, its error code or its end."""
    parts = [part.removeprefix("data: ") for part in text.split("\n\n") if part]
    done = parts[-1:] == ["[DONE]"]
    if done:
        parts.pop()
    try:
        events = [json.loads(part) for part in parts]
    except ValueError:
        return CUT_SHORT, text[-200:]
    if any(event.get("model", model) != model for event in events):
        return WRONG_MODEL, text[-200:]
    if events and "error" in events[-1]:
        return ERROR, events[-1]["error"]["code"]
    is_complete = done and len(events) == _CHUNKS if stream else len(events) == 1
    return (SERVED, "") if is_complete else (CUT_SHORT, text[-200:])


@asynccontextmanager
async def traffic(url: str, seed: int) -> AsyncIterator[Traffic]:
    """Run one client for the pinned model, and six that pick among the others at random."""
    async with (
        aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session,
        asyncio.TaskGroup() as group,
    ):
        running = Traffic(session)
        for number, models in enumerate([[PINNED], *[SWITCHING] * 6]):
            group.create_task(running.client(models, 100 * seed + number))
        try:
            yield running
        finally:
            running.stopping = True
