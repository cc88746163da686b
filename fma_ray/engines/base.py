"""What an engine is, and the class that third parties extend to add one."""

import os
import socket
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import getattr_static

from fma_ray import asgi
from fma_ray.engines.gate import Gate, Secrets
from fma_ray.model_files import hub
from fma_ray.processes import linux
from fma_ray.protocol.engine_http import KEEP_ALIVE_S

# An engine exits with this, as a shell would, when it has lost a child to SIGKILL or SIGTERM.
CHILD_KILLED_CODE = 137


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """What one engine is to serve, and with what."""

    names: Sequence[str]  # The model's name, then its aliases. A request may use any of them.
    model: str  # What `fetch` returned: usually a local folder.
    args: Sequence[str] = ()
    device: str = "cpu"  # Or "cuda".
    memory_fraction: float | None = None  # On a GPU, the part of the whole card that it may take.
    device_count: int = 1
    sleep_level: int = 1  # At 2, a sleep should keep no copy of the weights in host memory.
    forked: bool = False  # Whether `preload` ran in an ancestor of this process.


class Server(ABC):
    """Anything that answers inference, `POST /sleep` and `POST /wake_up`, behind a gate."""

    _needs_config = False  # Whether it can load only a model that has a config.json.

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Import what is slow to import. Runs once, before any fork: do not touch CUDA."""

    @classmethod
    def fetch(cls, model: str, args: Sequence[str], progress: Callable[[int, int], None]) -> str:
        """Get the weights onto this node, before any device is taken, and say where they are.

        `progress` takes the bytes done and the total.
        """
        return hub.fetch(model, args, progress)

    @classmethod
    def _uses_hub(cls, model: str) -> bool:
        """Whether `model` is a hub name. To a `fetch` of its own, it may mean anything."""
        return getattr_static(cls, "fetch") is vars(Server)["fetch"] and hub.is_name(model)

    @classmethod  # noqa: B027
    def _check_args(cls, args: Sequence[str]) -> None:
        """Raise FmaError for flags that a start would refuse."""

    @classmethod
    @abstractmethod
    def _serve(cls, spec: EngineSpec, listener: socket.socket, secrets: Secrets) -> None: ...


class Engine(Server):
    """An ASGI application that can give up its memory. Load the model in `__init__`."""

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec

    @abstractmethod
    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        """Answer one inference request. Never called while asleep."""

    @abstractmethod
    async def sleep(self) -> None:
        """Free the device's memory. No request is in flight."""

    @abstractmethod
    async def wake(self) -> None:
        """Undo `sleep`."""

    async def check(self) -> None:
        """Raise, or do not return, if it can no longer serve. Called awake and asleep."""

    @classmethod
    def _serve(cls, spec: EngineSpec, listener: socket.socket, secrets: Secrets) -> None:
        import uvicorn

        config = uvicorn.Config(
            Gate(partial(_dispatch, cls(spec)), secrets),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="warning",
            proxy_headers=False,
            server_header=False,  # The gateway would only drop these two.
            date_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        uvicorn.Server(config).run([listener])


async def _dispatch(
    engine: Engine, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
) -> None:
    controls = {"/sleep": engine.sleep, "/wake_up": engine.wake}
    if control := controls.get(scope["path"]):
        await control()
    elif scope["path"] == "/is_sleeping":  # The health check, by vLLM's name for it.
        await _end_if_broken(engine)
    else:
        try:
            await engine(scope, receive, send)
            return None  # For any other result, uvicorn closes a connection that may be in use.
        except Exception:
            await _end_if_broken(engine)  # With no reply, the gateway tries another engine.
            raise
    return await asgi.send_json(send, {})


async def _end_if_broken(engine: Engine) -> None:
    try:
        await engine.check()
    except Exception:
        traceback.print_exc()
        os._exit(CHILD_KILLED_CODE if linux.has_killed_child() else 1)
