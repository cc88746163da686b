"""An engine's states, and the moves between them."""

from fma_ray.protocol.engine import EngineState

# Any engine may also fail, and is then forgotten.
MOVES = {
    EngineState.STARTING: {EngineState.AWAKE, EngineState.STOPPING},
    EngineState.AWAKE: {EngineState.DRAINING, EngineState.SLEEPING, EngineState.STOPPING},
    EngineState.DRAINING: {EngineState.REOPENING, EngineState.SLEEPING, EngineState.STOPPING},
    EngineState.REOPENING: {EngineState.AWAKE},
    EngineState.SLEEPING: {
        EngineState.ASLEEP,
        EngineState.DRAINING,
    },  # The second if its image cannot be made.
    EngineState.ASLEEP: {EngineState.WAKING, EngineState.STOPPING},
    EngineState.WAKING: {EngineState.AWAKE, EngineState.ASLEEP},
    EngineState.STOPPING: set(),
}

# These change a device's memory. One runs at a time: vLLM sizes its cache from what is free.
OPERATIONS = frozenset(
    {EngineState.STARTING, EngineState.SLEEPING, EngineState.WAKING, EngineState.STOPPING}
)
COMING = frozenset({EngineState.STARTING, EngineState.WAKING, EngineState.REOPENING})
GOING = frozenset({EngineState.DRAINING, EngineState.SLEEPING, EngineState.STOPPING})
