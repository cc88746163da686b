"""The server half of an engine kind, and the public classes with which anyone can add an engine.

`Engine` and `EngineSpec` are public, and docs/engines.md has an example. `EngineServer` is the
private base of `Engine`, and of a kind such as vLLM that brings its own HTTP server.
"""

import os
import socket
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import getattr_static

from fma_ray import asgi
from fma_ray.engines.gate import Gate, GateSecrets, Pauser, current_request
from fma_ray.engines.stated_usage import CountingSend
from fma_ray.model_files import hub
from fma_ray.processes import linux
from fma_ray.protocol.engine_http import IS_SLEEPING_PATH, KEEP_ALIVE_S, SLEEP_PATH, WAKE_PATH

# An engine exits with this code, as a shell would, when SIGKILL or SIGTERM has ended one of its
# children. The launcher then knows that no request caused the exit.
CHILD_KILLED_CODE = 137


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """The model that one engine is to serve, and the devices on which it runs.

    fma-ray builds it from the model's config and passes it to `Engine.__init__`.
    """

    names: Sequence[str]
    """The model's name, followed by its aliases. A request may use any of them."""

    model: str
    """Where the weights are: the value that `Engine.fetch` returned, usually a local directory."""

    args: Sequence[str] = ()
    """The model's `args` from the config, split into words. The engine decides what they mean."""

    device: str = "cpu"
    """The kind of device: "cpu" or "cuda". An engine on GPUs can see only its own."""

    memory_fraction: float | None = None
    """The fraction of each GPU's total memory that the engine may take, or None on a CPU.

    Other engines may use the rest of the GPU, so the engine has to keep within this limit.
    """

    device_count: int = 1
    """The number of devices that the engine has."""

    sleep_level: int = 1
    """At 1, `Engine.sleep` may keep the weights in host memory. At 2, it should keep no copy."""

    forked: bool = False
    """Whether this process was forked from the zygote, in which `Engine.preload` has run."""


class EngineServer(ABC):
    """The half of an engine kind that runs in the zygote, the download and the engine's process.

    A server answers inference requests, and vLLM's routes for sleep mode, behind a gate. The
    members that begin with an underscore are called by `fma_ray.engines.entry_points`. They have
    the underscore because `Engine` inherits them, and they are not part of its public interface.
    """

    _needs_config = False  # Whether the server can load only a model that has a config.json.

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Import the modules that are slow to import, so that engines start without that wait.

        This runs once in the zygote, the process from which engines are forked. Do not initialise
        CUDA or start threads here, because neither survives a fork. It does not run for an engine
        that starts as a fresh process, so do not rely on it for anything but speed.
        """

    @classmethod
    def fetch(cls, model: str, args: Sequence[str], progress: Callable[[int, int], None]) -> str:
        """Get the weights onto this node, and return their location for `EngineSpec.model`.

        `model` and `args` come from the model's config. The default takes a local directory or a
        name on the Hugging Face hub. Override it to download from elsewhere, or return `model`
        unchanged if there is nothing to download.

        This runs in a process of its own before any device is taken, so other models go on serving
        meanwhile. Call `progress(done_bytes, total_bytes)` as the download advances: the status
        shows these figures, and a download that makes no progress for `start_timeout` is ended.
        """
        return hub.fetch(model, args, progress)

    @classmethod
    def _uses_hub(cls, model: str) -> bool:
        """Return whether `model` is a name on the hub, which fma-ray then pins to one commit.

        A subclass that overrides `fetch` may give `model` any meaning, so for it this is False.
        """
        has_default_fetch = getattr_static(cls, "fetch") is vars(EngineServer)["fetch"]
        return has_default_fetch and hub.is_name(model)

    @classmethod  # noqa: B027
    def _check_args(cls, args: Sequence[str]) -> None:
        """Raise FmaError if a start would refuse these flags."""

    @classmethod
    @abstractmethod
    def _serve(cls, spec: EngineSpec, listener: socket.socket, secrets: GateSecrets) -> None:
        """Load the model, and serve on `listener` behind a gate until the process is ended."""


class Engine(EngineServer):
    """The base class for your own engine: an ASGI application that can sleep and wake.

    Implement `__call__`, `sleep` and `wake`, load the model in `__init__`, and name the subclass in
    a model's config as `engine: "module:Class"`. fma-ray provides the process and the HTTP server,
    authenticates requests, and decides when the engine sleeps. It calls the hooks in this order:

    1. `preload`, once in the zygote, to import slow modules.
    2. `fetch`, in a process of its own, to download the weights.
    3. `__init__`, in the engine's process, to load the model. The engine is then awake.
    4. `__call__` for each request. Calls may overlap. The first ones are fma-ray's warm-up.
    5. `sleep` when the device is needed for another model, `wake` when this model is needed again,
       and then step 4 again.

    `check` is called throughout. There is no hook for shutdown: the engine's process is ended with
    SIGKILL. Its children get SIGTERM, and SIGKILL 3 seconds later.

    All of the async methods share one event loop with the health check. Run long blocking work in
    a thread, because an engine that does not answer for `hang_timeout` is replaced.
    """

    # Only a built-in engine sets these. The prefix keeps them apart from a subclass's own names.
    _fma_pauser: Pauser | None = None
    _fma_counts_tokens = False  # Otherwise they are read from the `usage` in its responses.

    def __init__(self, spec: EngineSpec) -> None:
        """Keep `spec` as `self.spec`. A subclass calls this first, and then loads its model.

        Read the weights into memory here, and do not read or map their files afterwards. The engine
        then keeps serving the same weights even if the files are overwritten.

        To refuse the start, raise `fma_ray.FmaError`: inference clients see its message. The text
        of any other exception goes only to the model's log.
        """
        self.spec = spec

    @abstractmethod
    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        """Answer one request, as an ASGI application does. `scope["path"]` has its route.

        This is never called while the engine is asleep. When the engine has to sleep or stop, the
        call is cancelled if it stalls, or if the model has a `drain_timeout` and that has passed.
        The request's tokens are recorded if the response has a `usage`, as OpenAI's responses do.
        """

    @abstractmethod
    async def sleep(self) -> None:
        """Free the device's memory, so that another model can use it.

        No request is in flight, and none arrives until `wake` has returned. `spec.sleep_level` says
        whether the weights may stay in host memory. If this raises, the engine is ended.
        """

    @abstractmethod
    async def wake(self) -> None:
        """Take back what `sleep` freed, and return once the engine can answer requests.

        Requests are waiting meanwhile, so this should be fast. If it raises, the engine is ended.
        """

    async def check(self) -> None:
        """Raise, or never return, if the engine can no longer serve. fma-ray then replaces it.

        This is called every 5 seconds, whether the engine is awake or asleep, and after each
        exception in `__call__`. Override it if the engine can break while its process lives on,
        for instance when a child process dies. The default does nothing.
        """

    @classmethod
    def _serve(cls, spec: EngineSpec, listener: socket.socket, secrets: GateSecrets) -> None:
        import uvicorn

        engine = cls(spec)
        config = uvicorn.Config(
            Gate(partial(_dispatch, engine), secrets, engine._fma_pauser),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="warning",
            proxy_headers=False,
            # The gateway would drop the Server and Date headers, so they are not worth writing.
            server_header=False,
            date_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        uvicorn.Server(config).run([listener])


async def _dispatch(
    engine: Engine, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
) -> None:
    """Turn vLLM's sleep-mode routes into calls of the engine's hooks, and pass on all others."""
    path = scope["path"]
    if path == SLEEP_PATH:
        await engine.sleep()
    elif path == WAKE_PATH:
        await engine.wake()
    elif path == IS_SLEEPING_PATH:  # The launcher uses this route as its health check.
        await _exit_if_broken(engine)
    else:
        if not engine._fma_counts_tokens:
            send = CountingSend(send, current_request().usage)
        try:
            await engine(scope, receive, send)
        except Exception:
            # A broken engine exits before it responds, so that the gateway tries another engine.
            await _exit_if_broken(engine)
            raise
        # The engine's own result is dropped. For any result but None, uvicorn would close a
        # connection that may be in use.
        return
    await asgi.send_json(send, {})


async def _exit_if_broken(engine: Engine) -> None:
    """End this process at once if the engine's `check` raises."""
    try:
        await engine.check()
    except Exception:
        traceback.print_exc()
        os._exit(CHILD_KILLED_CODE if linux.has_killed_child() else 1)
