"""The engine for GGUF models: llama.cpp's `llama-server`, run as `engines.command` runs any server.

- `driver` is the half that runs in the launcher, and `server` the half in the engine's process.
- `flags` reads llama-server's flags, and `installation` finds the program and asks it questions.
- `estimate` gives a model's kind and memory from its header, with `network` and `kv_cache`.
"""
