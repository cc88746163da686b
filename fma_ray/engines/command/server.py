"""The command engine's server half, which runs in the engine's process."""

import os
from importlib import import_module

from fma_ray import asgi
from fma_ray.cli_flags import flag_value
from fma_ray.engines.base import Engine, EngineSpec
from fma_ray.engines.command import child, port, settings
from fma_ray.engines.command.child import ServerCommand
from fma_ray.engines.command.settings import CommandSettings
from fma_ray.model_files import hub

# The proxy, and the modules that would otherwise be imported during each start.
_PRELOADED_MODULES = (
    "encodings.idna",
    "fma_ray.engines.command.proxy",
    "uvicorn.lifespan.off",
    "uvicorn.loops.auto",
    "uvicorn.loops.uvloop",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.http.httptools_impl",
)


class CommandServer(Engine):
    """An engine that runs another server as its child, and forwards its requests to that.

    A subclass for one particular server overrides `_server_command`.
    """

    _fma_counts_tokens = True

    @classmethod
    def preload(cls) -> None:
        for module in _PRELOADED_MODULES:
            import_module(module)

    @classmethod
    def _uses_hub(cls, model: str) -> bool:
        return hub.is_name(model)

    @classmethod
    def _server_command(cls, spec: EngineSpec, port: int) -> ServerCommand:
        """Return how to run a server for `spec` on `port`. Raise FmaError to refuse the start."""
        given = CommandSettings.from_args(spec.args)
        values = {settings.PORT: str(port), settings.MODEL: spec.model}
        argv = [settings.fill(with_home(word), values) for word in given.words]
        return ServerCommand(
            argv=argv,
            health=given.health,
            model_name=settings.fill(given.model_name, values) or spec.names[0],
            api_key=flag_value(argv, "--api-key") or "",
        )

    def __init__(self, spec: EngineSpec) -> None:
        # This is imported here, so that a download or a check of flags does without aiohttp.
        from fma_ray.engines.command.proxy import Proxy

        super().__init__(spec)
        self._port = port.reserve()
        command = self._server_command(spec, self._port.number)
        child.start(command, self._port.number)
        self._proxy = Proxy(command, self._port.number, spec.names[0])

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        await self._proxy(scope, receive, send)

    async def check(self) -> None:
        await self._proxy.wait_until_healthy()

    async def sleep(self) -> None:
        raise RuntimeError("A server that runs as a command cannot sleep.")

    async def wake(self) -> None:
        """Do nothing, because it never sleeps."""


def with_home(word: str) -> str:
    """Expand a leading `~/`, as a shell would. It means the home directory on this node."""
    return os.path.expanduser(word) if word.startswith("~/") else word  # noqa: PTH111
