"""The gate: ASGI middleware inside each engine, which decides which requests reach the engine.

A request to a sleeping vLLM hangs, and a sleep would break any request that is running. So the gate
counts the requests in flight, and refuses new ones while it is closed. Because the count lives in
the engine, a stale route in a gateway costs only a retry, and a dead gateway cannot leave the count
too high. The gate also checks a secret on every path, because vLLM's sleep routes have no key.

A *drain* prepares the engine for a sleep or a stop. The gate closes, and waits for the requests in
flight for as long as the launcher says. It then leaves the rest running, pauses them or cuts them
off. A paused request keeps its connection, and is resumed when the gate opens. `pausing.py` has
what a server must do for that, and `stalls.py` says when a request is ended for making no progress.

A *ticket* is a header on a request that waited for this engine and was then admitted by the
controller. Such a request can race with the next drain: the controller wakes model B and admits
B's request, model A is wanted again at once, and B's gate closes while the request is still on its
way. If the gate refused it, A and B could wake alternately for ever without serving anything. So
the order to close says how many tickets the controller has issued since the gate opened, and a
closed gate still admits requests with tickets until it has seen that many.

The gate also tells the gateway each request's tokens and paused time, as `usage.py` describes,
and the engine's load (`load_report.py`).
"""

from fma_ray.engines.gate.control import (
    GATE_CLOSE_PATH,
    GATE_COUNTS_PATH,
    GATE_DRAIN_PATH,
    GATE_OPEN_PATH,
    GATE_PATH,
    GATE_RESUME_PATH,
    GateCounts,
    GateSecrets,
)
from fma_ray.engines.gate.middleware import Gate
from fma_ray.engines.gate.pausing import LAUNCHER_CALL, Pauser, RequestProgress, current_request
from fma_ray.engines.gate.usage import UsageMeter

__all__ = [
    "GATE_CLOSE_PATH",
    "GATE_COUNTS_PATH",
    "GATE_DRAIN_PATH",
    "GATE_OPEN_PATH",
    "GATE_PATH",
    "GATE_RESUME_PATH",
    "LAUNCHER_CALL",
    "Gate",
    "GateCounts",
    "GateSecrets",
    "Pauser",
    "RequestProgress",
    "UsageMeter",
    "current_request",
]
