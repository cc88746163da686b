"""The gate's own routes, which the launcher calls with the control secret, and what they return.

A call's JSON fields are the arguments of the method of `Gate` that answers it. Each route returns
the fields of `GateCounts`. A drain returns them under "counts", beside "cut_off".
"""

from dataclasses import dataclass

GATE_PATH = "/fma/gate"
GATE_OPEN_PATH = "/fma/gate/open"
GATE_CLOSE_PATH = "/fma/gate/close"
GATE_DRAIN_PATH = "/fma/gate/drain"
GATE_RESUME_PATH = "/fma/gate/resume"  # It resumes the paused requests, and the gate stays closed.
GATE_COUNTS_PATH = "/fma/gate/counts"  # This is a long poll.


@dataclass(frozen=True, repr=False)
class GateSecrets:
    """The two secrets that one engine's gate accepts. They have no repr, to stay out of logs."""

    inference: str  # Gateways hold this one. It opens only the inference and read routes.
    control: str  # The launcher holds this one. It opens every route, even if the gate is closed.


@dataclass(frozen=True, kw_only=True)
class GateCounts:
    """The requests that a gate has counted. `EngineStats` describes the fields that it shares."""

    in_flight: int
    tickets: int
    unticketed: int
    pausable: int
    paused: int  # Either none of the requests in flight, or all of them.
    resume_s: float
    version: int
