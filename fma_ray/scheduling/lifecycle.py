"""An engine's states, and the moves between them."""

from enum import StrEnum, auto


class Phase(StrEnum):
    STARTING = auto()
    AWAKE = auto()
    DRAINING = auto()  # Includes the sleep that follows: the memory is not free until it ends.
    ASLEEP = auto()
    WAKING = auto()
    STOPPING = auto()


# Any engine may also fail, and is then forgotten.
MOVES = {
    Phase.STARTING: {Phase.AWAKE, Phase.STOPPING},
    Phase.AWAKE: {Phase.DRAINING, Phase.STOPPING},
    Phase.DRAINING: {Phase.ASLEEP},
    Phase.ASLEEP: {Phase.WAKING, Phase.STOPPING},
    Phase.WAKING: {Phase.AWAKE},
    Phase.STOPPING: set(),
}

SETTLED = frozenset({Phase.AWAKE, Phase.ASLEEP})
