"""vLLM's server half: it runs vLLM's own API server, with fma-ray's gate and worker class."""

import difflib
import io
import os
import re
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fma_ray.cli_flags import flag_value
from fma_ray.engines.base import EngineServer, EngineSpec
from fma_ray.engines.gate import GateSecrets
from fma_ray.engines.vllm import flags, lora_flags, lora_support, patches
from fma_ray.engines.vllm.middleware import VllmGate
from fma_ray.errors import FmaError
from fma_ray.model_files import hub, validation

ENTRY_MODULE = "vllm.entrypoints.launchers.api_server.entry"
# The import path of fma-ray's worker class for each kind of device, as --worker-cls takes it.
WORKER_CLASSES = {
    "cpu": "fma_ray.engines.vllm.cpu_worker.CpuImageWorker",
    "cuda": "fma_ray.engines.vllm.gpu_worker.GpuImageWorker",
}
_NO_LIMIT = 10**9
# Without a size for its KV cache, an engine on a CPU would take nearly all of the node's memory.
_CPU_CACHE_BYTES = 2**30
# The modules that the API server, the engine core and a worker would import only as they start.
_PRELOADED_MODULES = (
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


class VllmServer(EngineServer):
    """The server that checks flags with vLLM's own parser, and runs vLLM in this process."""

    _needs_config = True

    @classmethod
    def preload(cls) -> None:
        _require_vllm()
        import_module(ENTRY_MODULE)
        on_cpu = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
        for module in (*_PRELOADED_MODULES, _worker_module("cpu" if on_cpu else "cuda")):
            # Releases of vLLM move modules. One that is not preloaded only costs time at a start.
            with suppress(ImportError):
                import_module(module)
        if on_cpu:
            patches.register_cpu_kernels_once()

    @classmethod
    def fetch(cls, model: str, args: Sequence[str], progress: Callable[[int, int], None]) -> str:
        """Download the model from the hub, unless vLLM has to get it itself during the start."""
        _require_vllm()
        own_loader = flags.is_given(args, "--load-format") or flags.is_given(args, "--download-dir")
        if own_loader or _is_vllm_specific(model):
            return model
        return validation.require_whole_model(super().fetch(model, args, progress))

    @classmethod
    def _uses_hub(cls, model: str) -> bool:
        return not _is_vllm_specific(model) and hub.is_name(model)

    @classmethod
    def _check_args(cls, args: Sequence[str]) -> None:
        _require_vllm()
        try:
            parser = _build_parser()
        except Exception:  # A GPU build of vLLM may fail here on a machine that has no GPU.
            return
        stderr = io.StringIO()
        try:
            with redirect_stderr(stderr):
                parser.parse_args([*args, "--model", "any"])
        except SystemExit:
            known_flags = [flag for action in parser._actions for flag in action.option_strings]
            message = _explain_parser_error(stderr.getvalue(), known_flags)
            raise FmaError("engine_start_failed", message) from None

    @classmethod
    def _serve(cls, spec: EngineSpec, listener: socket.socket, secrets: GateSecrets) -> None:
        VllmGate.secrets = secrets
        VllmGate.why_stock_worker = _why_stock_worker(spec)
        VllmGate.max_loaded_adapters = lora_flags.loaded_limit(spec.args)
        host, port = listener.getsockname()[:2]
        sys.argv = ["vllm", *command_line(spec, host, port)]
        if not VllmGate.why_stock_worker:
            sys.argv += [flags.WORKER_FLAG, WORKER_CLASSES[spec.device]]
        # An engine is ended with SIGKILL, so vLLM cannot remove its socket files. They go in the
        # scratch directory, which the engine's supervisor removes.
        os.environ.setdefault("VLLM_RPC_BASE_PATH", os.environ["FMA_SCRATCH"])
        if spec.forked:
            patches.fork_children(on_gpu=spec.device == "cuda")
        if spec.device == "cpu":  # A GPU has the V2 model runner, which does not need this.
            patches.give_workers_all_media()
        if lora_flags.is_enabled(spec.args):
            lora_support.disable_lora_where_unsupported()
        patches.listen_on(listener)
        import_module(ENTRY_MODULE).main()


def command_line(spec: EngineSpec, host: str, port: int) -> list[str]:
    """Return the arguments for vLLM's API server: the model's `args`, and then fma-ray's flags.

    fma-ray's come last, so that they override the user's and the gate is the outermost middleware.
    """
    words = [_expand_home(word) for word in spec.args]
    words += ["--model", spec.model, "--served-model-name", *spec.names]
    words += ["--host", host, "--port", str(port), "--disable-uvicorn-access-log"]
    words += ["--middleware", f"{VllmGate.__module__}.{VllmGate.__name__}"]
    if lora_flags.is_enabled(spec.args):  # The gate applies the limit, and unloads only idle ones.
        words += [lora_flags.LOADED_LIMIT_FLAG, str(_NO_LIMIT)]
    if spec.device_count > 1 and flags.parallel_device_count(spec.args) is None:
        words += [flags.TENSOR_PARALLEL_FLAG, str(spec.device_count)]
    if spec.device == "cpu" and not flags.is_given(spec.args, flags.CACHE_SIZE_FLAG):
        words += [flags.CACHE_SIZE_FLAG, str(_CPU_CACHE_BYTES)]
    if spec.memory_fraction is not None:
        requested_fraction = float(flag_value(spec.args, flags.MEMORY_FLAG) or 1)
        fraction = min(requested_fraction, spec.memory_fraction)
        words += ["--enable-sleep-mode", flags.MEMORY_FLAG, f"{fraction:.4f}"]
    return words


def _expand_home(word: str) -> str:
    """Expand `~/` at the beginning of a word or of a NAME=VALUE's value, as a shell would."""
    return re.sub(r"^([\w.-]+=)?~(?=/)", lambda match: f"{match[1] or ''}{Path.home()}", word)


def _is_vllm_specific(model: str) -> bool:
    """Return whether only vLLM can resolve `model`, as with s3://bucket/model or repo:quant."""
    return ":" in model


def _worker_module(device: str) -> str:
    return WORKER_CLASSES[device].rpartition(".")[0]


def _why_stock_worker(spec: EngineSpec) -> str | None:
    """Return why this engine has to use a worker class that is not fma-ray's, or else None."""
    if flags.is_given(spec.args, flags.WORKER_FLAG):
        return f"its args choose another worker class with {flags.WORKER_FLAG}"
    if flags.uses_data_parallelism(spec.args):
        return "with data parallelism, only the first rank reports on its weights"
    try:
        import_module(_worker_module(spec.device))
    except ImportError as error:
        return f"this release of vLLM lacks something that fma-ray's worker class needs ({error})"
    return None


@cache
def _build_parser() -> Any:
    """Build the same argument parser as the `main` of vLLM's entry module does."""
    parser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    return import_module("vllm.entrypoints.launchers.cli_args").make_arg_parser(parser)


def _explain_parser_error(stderr: str, known_flags: Sequence[str]) -> str:
    """Turn the output of vLLM's parser into a message, with a suggestion for a misspelt flag."""
    cause = stderr.rpartition("error: ")[2].strip().rstrip(".")
    message = f"vLLM refuses the model's args: {cause}."
    unknown = re.match(r"unrecognized arguments: (--[^\s=]+)", cause)
    similar = difflib.get_close_matches(unknown[1], known_flags, n=1) if unknown else []
    return f"{message} Did you mean {similar[0]}?" if similar else message


def _require_vllm() -> None:
    if find_spec("vllm") is None:
        raise FmaError(
            "engine_start_failed",
            "vLLM is not installed. Install the `vllm` extra, "
            "or point engines.vllm.python at an interpreter that has it.",
            detail=f"fma-ray looked for it under {sys.executable}.",
        )
