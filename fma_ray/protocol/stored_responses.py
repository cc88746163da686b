"""What a gateway and a gate tell each other about the stored responses of OpenAI's Responses API.

The gate of the engine that made a response keeps it, and the response's id names that engine. So a
gateway holds no state, and any gateway can find any response.
"""

import re
import secrets
from dataclasses import dataclass
from enum import StrEnum, auto

from fma_ray.errors import FmaError

RESPONSES_PATH = "/v1/responses"
# A POST to RESPONSES_PATH has its `StoreOptions` in this header, as JSON. Without the header, the
# gate passes the request on and keeps nothing.
STORE_HEADER = "x-fma-store"
# The gate's route for a `StoreCall`. It is answered while the engine sleeps, too.
STORE_CALL_PATH = "/fma/responses"

_ID = re.compile(r"resp_[0-9a-f]{32}(?P<engine>(?:[2-7][0-9a-f]){1,64})")


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    """What the gate does about a new response. The engine's server sees none of this."""

    engine: str  # The engine's own id, which becomes part of the response's.
    owner: str
    model: str
    store: bool
    background: bool
    previous_response_id: str | None


class StoreAction(StrEnum):
    """What can be asked about a stored response."""

    RETRIEVE = auto()
    STREAM = auto()
    CANCEL = auto()
    DELETE = auto()
    HISTORY = auto()  # The answer is the JSON object {"request": ..., "response": ...}.


@dataclass(frozen=True, kw_only=True)
class StoreCall:
    """A gateway's call about one stored response."""

    action: StoreAction
    id: str
    owner: str
    starting_after: int = -1  # For STREAM: the number of the last event that the client has.
    model: str | None = None  # For HISTORY: the model that is to continue the response.


def new_id(engine: str) -> str:
    """Return the id for a new response of this engine."""
    return f"resp_{secrets.token_hex(16)}{engine.encode().hex()}"


def engine_of(response_id: str) -> str | None:
    """Return the engine that an id names, or None if `new_id` cannot have made it."""
    match = _ID.fullmatch(response_id)
    return bytes.fromhex(match["engine"]).decode() if match else None


def not_found_error(response_id: str) -> FmaError:
    """Return the one error for all of these cases, so that it tells another key nothing."""
    message = (
        f"This key has no stored response {response_id[:200]!r}. A response is kept until its "
        "engine stops or needs the room for newer ones, unless its request had `store: false`. "
        "To go on with a conversation, send all of it in `input`."
    )
    return FmaError("not_found", message)
