"""Engines: the processes that hold a model and answer its requests, and the code that drives them.

Each kind of engine has two halves, which run in different processes:

- The *driver* (`EngineDriver`, in driver.py) runs in the launcher, and wherever a config is
  checked. It validates flags, chooses default flags and variables, explains a failed start from its
  log, and tells a running engine over HTTP to sleep and wake. It never imports torch or vLLM.
- The *server* (`EngineServer`, in base.py) runs in the processes that the launcher starts through
  `fma_ray.engines.entry_points`. It preloads modules in the zygote, downloads weights, loads the
  model and answers requests. It may run under another interpreter, such as that of vLLM's own
  environment.

Every server stands behind a *gate* (`gate/`): ASGI middleware in the engine's process that checks
a secret, counts the requests in flight, and refuses requests while the engine is not awake. Before
each sleep, the gate lets the requests finish or has the server pause them, so a server never sleeps
while it works on one. The gate also reports each request's tokens. A server that does not count
them itself has them read from its responses, by `stated_usage.py`.

Two built-in kinds can sleep: `vllm/`, and `torch/`, which runs `transformers` where vLLM is absent.
Both then keep their weights in a weight image, with the code in `weights/`. Two others are stopped
and started instead: `command/` runs any server, and `llama_cpp/` runs `llama-server` in that way.

To add a kind outside this repository, subclass `fma_ray.Engine` and put its import path in a
model's `engine`, as docs/engines.md shows. It gets the plain `EngineDriver`.

docs/contributing.md says how to add a built-in kind.
"""
