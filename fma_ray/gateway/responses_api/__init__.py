"""The gateway's half of OpenAI's Responses API, which needs state that a gateway does not have.

Each response is kept by the gate of the engine that made it, and its id names that engine.
`store_client.py` calls that gate, whether the engine is awake or asleep. A continuation fetches the
earlier turns from there and carries them in its `input` (`bodies.py`), so any engine of the model
can serve it. A background response is an ordinary request that the gateway follows to its end in a
task of its own (`background.py`), and so it has a record like any other.
"""
