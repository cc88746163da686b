"""The engine that runs any OpenAI-compatible server, from a model's `command`.

The engine's process is a small server of fma-ray's own. It runs the command as its child, and
passes requests from the gate to the child's port on loopback.

- `driver` is the half that runs in the launcher, and `server` the half in the engine's process.
- `settings` carries a model's keys from one to the other, and fills in `${PORT}` and `${MODEL}`.
- `child` runs the command and checks its health, on a port from `port`.
- `proxy` forwards requests, and `model_names` changes the model's name in them and in replies.
- `usage` asks the server for the tokens of a stream.
"""
