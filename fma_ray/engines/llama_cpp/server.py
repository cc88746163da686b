"""The llama.cpp engine's server half, which runs llama-server as the child of the engine."""

import secrets
from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path

from fma_ray import asgi
from fma_ray.cli_flags import without_flag
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.command.child import ServerCommand
from fma_ray.engines.command.port import HOST
from fma_ray.engines.command.server import CommandServer, with_home
from fma_ray.engines.llama_cpp import flags, installation
from fma_ray.errors import FmaError
from fma_ray.model_files import gguf_files, hub, locations, validation

# The routes that llama-server has only under another path.
_OTHER_PATHS = {"/v2/rerank": "/v1/rerank"}
_POOLING_PATHS = ("/v1/embeddings", "/v1/rerank", "/rerank")
_TOO_LONG_TEXT = b"is too large to process"


class LlamaCppServer(CommandServer):
    """An engine that serves one GGUF model through llama-server."""

    @classmethod
    def fetch(cls, model: str, args: Sequence[str], progress: Callable[[int, int], None]) -> str:
        """Return the model's file. It is checked here, before any other engine has to make room."""
        cls._check_args(args)
        _require_adapters(args)
        location = Path(hub.fetch_gguf(model, args, progress))
        file = locations.gguf_file_in(location) or location
        if problem := validation.why_not_gguf(file):
            # Any client may see the message, so only the detail says where the file is.
            without_paths = problem.replace(f"{file.parent}/", "")
            message = without_paths.replace(str(file.parent), "Its directory")
            raise FmaError("engine_start_failed", f"{message}.", detail=f"The file is {file}.")
        return str(gguf_files.parts_of(file)[0])  # llama-server takes no other part.

    @classmethod
    def _check_args(cls, args: Sequence[str]) -> None:
        installation.check_flags(_server_args(args))

    @classmethod
    def _server_command(cls, spec: EngineSpec, port: int) -> ServerCommand:
        # With a key, other users of the machine cannot reach the model around the gate. As a
        # variable, it is in no list of processes.
        key = secrets.token_urlsafe()
        env = {"LLAMA_API_KEY": key, "LLAMA_ARG_ENDPOINT_METRICS": "1"}
        argv = [installation.PROGRAM, "--model", spec.model, "--host", HOST, "--port", str(port)]
        is_placed = spec.device == "cpu" or flags.number(spec.args, flags.GPU_LAYERS) is not None
        if is_placed and flags.is_given(spec.args, flags.CONTEXT):
            # It would read the model a second time, only to find that there is nothing to choose.
            env["LLAMA_ARG_FIT"] = "off"
        return ServerCommand(
            argv=[*argv, *_server_args(spec.args)],
            model_name=spec.names[0],
            api_key=key,
            env=env,
            has_timings=True,
        )

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        scope["path"] = _OTHER_PATHS.get(scope["path"], scope["path"])
        is_pooling = scope["path"] in _POOLING_PATHS
        await super().__call__(scope, receive, _blaming_long_texts(send) if is_pooling else send)


def _server_args(args: Sequence[str]) -> list[str]:
    """Return `args` as llama-server gets them. A --revision only chooses what is downloaded."""
    return list(map(with_home, without_flag(args, "--revision")))


def _require_adapters(args: Sequence[str]) -> None:
    """Raise FmaError if a --lora is no adapter. llama-server would crash, and might not say why."""
    for path in map(Path, flags.paths(_server_args(args), flags.LORA)):
        adapter = gguf_files.describe(path)
        if not adapter or adapter.metadata.get("general.type") != "adapter":
            problem = "is not a GGUF adapter" if path.exists() else "does not exist"
            raise FmaError("engine_start_failed", f"{path.name}, in its --lora, {problem}.")


def _blaming_long_texts(send: asgi.Send) -> asgi.Send:
    """Wrap `send`, so that a text which exceeds the context gets a 400.

    llama-server answers with a 500, which clients would retry, and advises a larger batch.
    """
    held: list[asgi.Message] = []

    async def send_corrected(message: asgi.Message) -> None:
        if message.get("status") == HTTPStatus.INTERNAL_SERVER_ERROR:
            held.append(message)
        elif held and _TOO_LONG_TEXT in message["body"]:
            text = "One of the texts is longer than the model's context. Split it, or shorten it."
            await asgi.send_error(send, FmaError("context_length_exceeded", text))
        else:
            if held:
                await send(held.pop())
            await send(message)

    return send_corrected
