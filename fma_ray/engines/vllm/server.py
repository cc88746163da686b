"""vLLM's API server, started behind a gate and with our worker."""

import asyncio
import difflib
import io
import json
import os
import re
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, suppress
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fma_ray import asgi
from fma_ray.cli_flags import flag_value
from fma_ray.engines.base import EngineSpec, Server
from fma_ray.engines.driver import INFO_PATH, STORE_PATH
from fma_ray.engines.gate import Gate, Secrets
from fma_ray.engines.vllm import flags, patches
from fma_ray.errors import FmaError
from fma_ray.model_files import hub

ENTRY_MODULE = "vllm.entrypoints.launchers.api_server.entry"
_CORE_CHECK_S = 1.0
# What the API server, the engine core and a worker would each import as they start.
_PRELOADS = (
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.executor.uniproc_executor",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.core.sched.scheduler",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.llama",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.generate.structured_decisions.api_router",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.completion.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.rl.online.api_router",
    "vllm.entrypoints.scale_out.render.api_router",
    "vllm.entrypoints.serve.instrumentator.metrics",
    "vllm.entrypoints.serve.profile.api_router",
    "vllm.entrypoints.serve.tokenize.api_router",
    "model_hosting_container_standards.sagemaker",
    "uvicorn.protocols.websockets.auto",
)
_WORKERS = {
    "cpu": "fma_ray.engines.vllm.cpu_worker",
    "cuda": "fma_ray.engines.vllm.gpu_worker",
}


def command_line(spec: EngineSpec, host: str, port: int) -> list[str]:
    """Ours come after the user's, so that they win and the gate is the outermost middleware."""
    line = [*map(_with_home, spec.args), "--model", spec.model, "--served-model-name", *spec.names]
    line += ["--host", host, "--port", str(port), "--disable-uvicorn-access-log"]
    line += ["--middleware", f"{__name__}.{VllmGate.__name__}"]
    if spec.device_count > 1 and flags.devices_named(spec.args) is None:
        line += [flags.TENSOR_PARALLEL_FLAG, str(spec.device_count)]
    if spec.memory_fraction is not None:
        fraction = min(float(flag_value(spec.args, flags.MEMORY_FLAG) or 1), spec.memory_fraction)
        line += ["--enable-sleep-mode", flags.MEMORY_FLAG, f"{fraction:.4f}"]
    return line


class VllmServer(Server):
    _needs_config = True

    @classmethod
    def preload(cls) -> None:
        _require_vllm()
        import_module(ENTRY_MODULE)
        on_cpu = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
        for name in (*_PRELOADS, _WORKERS["cpu" if on_cpu else "cuda"]):
            with suppress(ImportError):  # Releases move modules; a miss only costs time.
                import_module(name)
        if on_cpu:
            patches.register_cpu_kernels_once()

    @classmethod
    def fetch(cls, model: str, args: Sequence[str], progress: Callable[[int, int], None]) -> str:
        _require_vllm()
        own_loader = flags.is_given(args, "--load-format") or flags.is_given(args, "--download-dir")
        if own_loader or ":" in model:  # Such as s3://bucket/model, or a GGUF repo:quant.
            return model
        return hub.require_whole_model(super().fetch(model, args, progress))

    @classmethod
    def _uses_hub(cls, model: str) -> bool:
        return ":" not in model and hub.is_name(model)

    @classmethod
    def _check_args(cls, args: Sequence[str]) -> None:
        _require_vllm()
        try:
            parser = _parser()
        except Exception:  # A build for a GPU may refuse on a machine without one.
            return
        said = io.StringIO()
        try:
            with redirect_stderr(said):
                parser.parse_args([*args, "--model", "any"])
        except SystemExit:
            why = said.getvalue().rpartition("error: ")[2].strip().rstrip(".")
            unknown = re.match(r"unrecognized arguments: (--[^\s=]+)", why)
            known = [flag for action in parser._actions for flag in action.option_strings]
            near = difflib.get_close_matches(unknown[1], known, n=1) if unknown else []
            guess = f" Did you mean {near[0]}?" if near else ""
            message = f"vLLM refuses its args: {why}.{guess}"
            raise FmaError("engine_start_failed", message) from None

    @classmethod
    def _serve(cls, spec: EngineSpec, listener: socket.socket, secrets: Secrets) -> None:
        VllmGate.secrets = secrets
        VllmGate.why_stock_worker = _why_stock_worker(spec)
        sys.argv = ["vllm", *command_line(spec, *listener.getsockname()[:2])]
        if not VllmGate.why_stock_worker:
            sys.argv += [flags.WORKER_FLAG, f"{_WORKERS[spec.device]}.Worker"]
        # For its sockets, which it has no chance to remove.
        os.environ.setdefault("VLLM_RPC_BASE_PATH", os.environ["FMA_SCRATCH"])
        if spec.forked:
            patches.fork_children(on_gpu=spec.device == "cuda")
        patches.listen_on(listener)
        import_module(ENTRY_MODULE).main()


class VllmGate(Gate):
    """vLLM builds middleware from a class name alone, so its settings wait on the class."""

    secrets: Secrets
    why_stock_worker: str | None

    def __init__(self, app: asgi.App) -> None:
        super().__init__(partial(self._dispatch, app), self.secrets)
        self._stored: dict[str, str] | None = None  # The last order that every worker carried out.
        self._watching: asyncio.Task[None] | None = None

    async def _dispatch(
        self, app: asgi.App, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        engine = scope["app"].state.engine_client
        self._watching = self._watching or asyncio.create_task(_watch_core(engine))

        async def send_unless_dead(message: asgi.Message) -> None:
            # Once its core has died, vLLM answers with errors. With none, the gateway tries anew.
            _exit_if_core_has_died(engine)
            await send(message)

        if scope["path"] == INFO_PATH:
            return await asgi.send_json(send, await self._describe(engine))
        if scope["path"] == STORE_PATH:
            order = json.loads(await asgi.read_body(receive))
            return await asgi.send_json(send, await self._store(engine, order))
        return await app(scope, receive, send_unless_dead)

    async def _describe(self, engine: Any) -> dict[str, object]:
        workers: list[dict[str, Any]] = [{"image_bytes": 0, "why_no_image": self.why_stock_worker}]
        if not self.why_stock_worker:
            workers = await engine.collective_rpc("describe_weights")
        return {
            "image_bytes": sum(worker["image_bytes"] for worker in workers),
            "why_no_image": next(filter(None, (w["why_no_image"] for w in workers)), None),
            "forked": patches.children_were_forked(),
        }

    async def _store(self, engine: Any, order: dict[str, str]) -> dict[str, str]:
        """Each worker has an image of its own part of the weights. Together they count as one."""
        workers: list[dict[str, str]] = await engine.collective_rpc("store_weights", kwargs=order)
        failures = [worker for worker in workers if "error" in worker]
        if not failures:
            self._stored = order
            return {"id": "+".join(worker["id"] for worker in workers)}
        if self._stored and len(failures) < len(workers):  # Those that have moved go back.
            undone = await engine.collective_rpc("store_weights", kwargs=self._stored)
            if any("error" in worker for worker in undone):
                raise RuntimeError(f"Its workers' images are in different tiers: {failures[0]}")
        return failures[0]


async def _watch_core(engine: Any) -> None:
    """When its core dies, vLLM stops accepting, and then waits for the launcher to hang up."""
    while True:
        _exit_if_core_has_died(engine)
        await asyncio.sleep(_CORE_CHECK_S)


def _exit_if_core_has_died(engine: Any) -> None:
    if engine.errored:
        print("The engine core has died.", flush=True)
        os._exit(1)


def _with_home(word: str) -> str:
    """Expand `~/` where a value begins with it, as a shell would."""
    return re.sub(r"^([\w.-]+=)?~(?=/)", lambda found: f"{found[1] or ''}{Path.home()}", word)


def _why_stock_worker(spec: EngineSpec) -> str | None:
    """Return what keeps this engine from having our worker, if anything does."""
    if flags.is_given(spec.args, flags.WORKER_FLAG):
        return f"args has a {flags.WORKER_FLAG} of its own"
    if (flag_value(spec.args, *flags.DATA_PARALLEL_FLAGS) or "1") != "1":
        return "with data parallelism, only the first rank reports on its weights"
    try:
        import_module(_WORKERS[spec.device])
    except ImportError as error:
        return f"this release of vLLM lacks what our worker needs ({error})"
    return None


@cache
def _parser() -> Any:
    """Build the parser that the entry module's `main` does."""
    parser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    return import_module("vllm.entrypoints.launchers.cli_args").make_arg_parser(parser)


def _require_vllm() -> None:
    if find_spec("vllm") is None:
        raise FmaError(
            "engine_start_failed",
            "vLLM is not installed. Install the `vllm` extra, "
            "or point engines.vllm.python at an interpreter that has it.",
            detail=f"It was looked for under {sys.executable}.",
        )
