"""The transitions between an engine's states, and the groups of states that the scheduler uses."""

from fma_ray.protocol.engine import EngineState

# An engine may also exit in any state. Its record is then removed.
TRANSITIONS = {
    EngineState.STARTING: {EngineState.AWAKE, EngineState.STOPPING},
    EngineState.AWAKE: {EngineState.DRAINING, EngineState.SLEEPING, EngineState.STOPPING},
    EngineState.DRAINING: {EngineState.REOPENING, EngineState.SLEEPING, EngineState.STOPPING},
    EngineState.REOPENING: {EngineState.AWAKE},
    # It goes back to DRAINING if a request has just arrived, or its weight image cannot be made.
    # A sleep that only prepares a swap leads straight to WAKING.
    EngineState.SLEEPING: {EngineState.ASLEEP, EngineState.DRAINING, EngineState.WAKING},
    EngineState.ASLEEP: {EngineState.WAKING, EngineState.STOPPING},
    # It goes back to ASLEEP if its GPU has too little free memory. A refused swap goes back too.
    EngineState.WAKING: {EngineState.AWAKE, EngineState.ASLEEP, EngineState.DRAINING},
    EngineState.STOPPING: {EngineState.DRAINING},  # A request has just arrived.
}

# A device has one engine in these states at a time, so that its memory can be measured around each.
SWITCHING = frozenset({EngineState.SLEEPING, EngineState.WAKING, EngineState.STOPPING})
ACTIVATING = frozenset({EngineState.STARTING, EngineState.WAKING, EngineState.REOPENING})
DEACTIVATING = frozenset({EngineState.DRAINING, EngineState.SLEEPING, EngineState.STOPPING})
