"""The vLLM engine, and all that this project knows of vLLM's internals (0.32 to 0.35)."""

import math
import multiprocessing
import os
import re
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from fma_ray import asgi
from fma_ray.engines.base import KEEP_ALIVE_S, EngineSpec, Server
from fma_ray.engines.flags import flag_name, flag_value
from fma_ray.engines.gate import Gate, Secrets
from fma_ray.errors import FmaError

SUPPORTED_RELEASES = ((0, 32), (0, 35))
MEMORY_FLAG = "--gpu-memory-utilization"
CACHE_SIZE_FLAG = "--kv-cache-memory-bytes"
MEASURING_FLAG = "--enable-extensible-kv-cache"  # vLLM refuses both this and a size.
_PARALLEL_FLAGS = (
    ("--tensor-parallel-size", "-tp"),
    ("--pipeline-parallel-size", "-pp"),
    ("--data-parallel-size", "-dp"),
    ("--prefill-context-parallel-size", "-pcp"),
)
# With any of these an engine would escape its gate, its address or its devices.
OWNED_FLAGS = frozenset(
    {
        "--model",
        "--served-model-name",
        "--host",
        "--port",
        "--uds",
        "--root-path",
        "--api-key",
        "--middleware",
        "--config",
        "--headless",
        "--grpc",
        "--api-server-count",
        "--ssl-keyfile",
        "--ssl-certfile",
        "--enable-sleep-mode",
        "--no-enable-sleep-mode",
        "--device-memory-utilization",
        "--device-ids",
    }
)
OWNED_ENV = {
    "VLLM_SERVER_DEV_MODE": "1",  # Opens /sleep and /wake_up; the gate guards them.
    "VLLM_API_KEY": "",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_S),
}

ENTRY_MODULE = "vllm.entrypoints.launchers.api_server.entry"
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
_CPU_PRELOADS = ("vllm.v1.worker.cpu_worker",)


def default_env(device: str) -> dict[str, str]:
    """Variables that a user may override."""
    # No engine spans nodes, so its processes find each other on loopback.
    env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        # The cache is in GiB. Unset, each engine would take nearly all of the machine's memory.
        env |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1"}
    return env


def is_owned(flag: str) -> bool:
    """vLLM's parser also takes the beginning of a flag for the whole."""
    return len(flag) > 2 and any(owned.startswith(flag) for owned in OWNED_FLAGS)


def devices_named(args: Sequence[str]) -> int | None:
    """How many GPUs the flags spread one engine over, if they say."""
    given = [flag_value(args, *names) for names in _PARALLEL_FLAGS]
    if any(size is not None and not re.fullmatch(r"[1-9][0-9]{0,3}", size) for size in given):
        raise ValueError("should give each parallel size a whole number above 0")
    return math.prod(int(size) for size in given if size) if any(given) else None


def was_disturbed(log: str) -> bool:
    """Whether a start failed because another process freed memory while vLLM measured it."""
    return "Error in memory profiling" in log


def cache_size_in(log: str) -> int | None:
    """With the extensible cache, the first figure is only a bound, and a second one follows."""
    pattern = r"(?:Available KV cache memory: |KV cache blocks \()(\d+\.?\d*) GiB(?! physical)"
    sizes = [float(size) for size in re.findall(pattern, log)]
    return max(0, int((min(sizes) - 0.01) * 2**30)) if sizes else None  # It was rounded.


def command_line(spec: EngineSpec, host: str, port: int) -> list[str]:
    """Ours come after the user's, so that they win and the gate is the outermost middleware."""
    flags = [*spec.args, "--model", spec.model, "--served-model-name", *spec.names]
    flags += ["--host", host, "--port", str(port), "--disable-uvicorn-access-log"]
    flags += ["--middleware", f"{__name__}.{VllmGate.__name__}"]
    if spec.device_count > 1 and devices_named(spec.args) is None:
        flags += [_PARALLEL_FLAGS[0][0], str(spec.device_count)]
    if spec.memory_fraction is not None:
        wanted = float(flag_value(spec.args, MEMORY_FLAG) or 1)
        flags += ["--enable-sleep-mode", MEMORY_FLAG, f"{min(wanted, spec.memory_fraction):.4f}"]
    return flags


class VllmGate(Gate):
    """vLLM builds middleware from a class name alone, so the secrets wait on the class."""

    secrets: Secrets

    def __init__(self, app: asgi.App) -> None:
        super().__init__(partial(_end_with_the_core, app), self.secrets)


async def _end_with_the_core(
    app: asgi.App, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
) -> None:
    """Once its core has died, vLLM answers with errors. With no reply, the gateway tries anew."""
    if scope["type"] != "http":
        return await app(scope, receive, send)
    engine = scope["app"].state.engine_client

    async def send_unless_dead(message: asgi.Message) -> None:
        if engine.errored:
            print("The engine core has died.", flush=True)
            os._exit(1)
        await send(message)

    return await app(scope, receive, send_unless_dead)


class VllmEngine(Server):
    @classmethod
    def preload(cls) -> None:
        _require_vllm()
        import_module(ENTRY_MODULE)
        for name in _PRELOADS + (_CPU_PRELOADS if _on_cpu() else ()):
            with suppress(ImportError):  # Releases move modules; a miss only costs time.
                import_module(name)

    @classmethod
    def fetch(cls, model: str, args: Sequence[str], progress: Callable[[int, int], None]) -> str:
        _require_vllm()
        own_loader = {"--load-format", "--download-dir"} & set(map(flag_name, args))
        if own_loader or ":" in model:  # Such as s3://bucket/model, or a GGUF repo:quant.
            return model
        return super().fetch(model, args, progress)

    @classmethod
    def _serve(cls, spec: EngineSpec, listener: socket.socket, secrets: Secrets) -> None:
        VllmGate.secrets = secrets
        sys.argv = ["vllm", *command_line(spec, *listener.getsockname()[:2])]
        # For its sockets, which it has no chance to remove.
        os.environ.setdefault("VLLM_RPC_BASE_PATH", os.environ["FMA_SCRATCH"])
        if spec.forked:
            _fork_children()
        # The launcher bound the port, so no two engines can ever share one.
        _replace(
            "vllm.entrypoints.launchers.launcher:create_server_socket", lambda *_, **__: listener
        )
        import_module(ENTRY_MODULE).main()


def _fork_children() -> None:
    """Have the engine core and the workers forked too, or they would import everything again."""
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    # The first time it meets an architecture, vLLM inspects it in yet another new interpreter.
    _replace("vllm.model_executor.models.registry:_run_in_subprocess", _run_in_fork)
    if _on_cpu():
        # On a CPU vLLM always spawns. On a GPU this function holds real guards, and stays.
        _replace(
            "vllm.utils.system_utils:_maybe_force_spawn",
            lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork"),
        )
        os.register_at_fork(before=_pass_on_thread_count)


def _pass_on_thread_count() -> None:
    """vLLM sizes a CPU worker by a variable that only a new interpreter would read.

    With a thread on every core, a worker would stall each time its engine core polls for it.
    """
    if (count := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        import_module("torch").set_num_threads(int(count))


def _run_in_fork(function: Callable[[], object]) -> object:
    """Still a process of its own, because importing a model's class may initialise CUDA."""
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    with results:
        with sender:
            child.start()
        try:
            return results.recv()
        except EOFError:
            raise RuntimeError("The model's class could not be inspected; see above.") from None
        finally:
            child.join()


def _replace(path: str, replacement: Callable[..., object]) -> None:
    module, _, function = path.partition(":")
    owner = import_module(module)
    if not hasattr(owner, function):
        raise FmaError("engine_start_failed", f"This release of vLLM is not supported: no {path}.")
    setattr(owner, function, replacement)


def _on_cpu() -> bool:
    return os.environ.get("VLLM_TARGET_DEVICE") == "cpu"


def _require_vllm() -> None:
    if find_spec("vllm") is None:
        raise FmaError(
            "engine_start_failed",
            f"vLLM is not installed for {sys.executable}. Install the `vllm` extra, "
            "or point engines.vllm.python at an interpreter that has it.",
        )
