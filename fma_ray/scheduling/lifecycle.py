"""An engine's states, and the moves between them."""

from enum import StrEnum, auto


class Phase(StrEnum):
    STARTING = auto()
    AWAKE = auto()
    DRAINING = auto()  # Its gate is closed. It holds its share, but not the device.
    REOPENING = auto()  # Nobody needs its share after all.
    SLEEPING = auto()
    ASLEEP = auto()
    WAKING = auto()
    STOPPING = auto()


# Any engine may also fail, and is then forgotten.
MOVES = {
    Phase.STARTING: {Phase.AWAKE, Phase.STOPPING},
    Phase.AWAKE: {Phase.DRAINING, Phase.SLEEPING, Phase.STOPPING},
    Phase.DRAINING: {Phase.REOPENING, Phase.SLEEPING, Phase.STOPPING},
    Phase.REOPENING: {Phase.AWAKE},
    Phase.SLEEPING: {Phase.ASLEEP, Phase.DRAINING},  # The second if its image cannot be made.
    Phase.ASLEEP: {Phase.WAKING, Phase.STOPPING},
    Phase.WAKING: {Phase.AWAKE, Phase.ASLEEP},
    Phase.STOPPING: set(),
}

# These change a device's memory. One runs at a time: vLLM sizes its cache from what is free.
OPERATIONS = frozenset({Phase.STARTING, Phase.SLEEPING, Phase.WAKING, Phase.STOPPING})
COMING = frozenset({Phase.STARTING, Phase.WAKING, Phase.REOPENING})
GOING = frozenset({Phase.DRAINING, Phase.SLEEPING, Phase.STOPPING})
