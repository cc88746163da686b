"""The private functions of vLLM that fma-ray replaces, because no setting does the same."""

import copy
import ctypes
import multiprocessing
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, partialmethod
from importlib import import_module
from typing import Any

from fma_ray.errors import FmaError
from fma_ray.processes.forkserver import cuda_status_after_fork

_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_OMP_PAUSE_HARD = 2
_SPAWN_GUARD = "vllm.utils.system_utils:_maybe_force_spawn"


def listen_on(listener: socket.socket) -> None:
    """Use the port that the launcher bound, so that no two engines can ever share one."""
    _replace("vllm.entrypoints.launchers.launcher:create_server_socket", lambda *_, **__: listener)


def fork_children(*, on_gpu: bool) -> None:
    """Have the engine core and the workers forked too, or they would import everything again."""
    os.environ.setdefault(_START_METHOD, "fork")
    # The first time it meets an architecture, vLLM inspects it in yet another new interpreter.
    _replace("vllm.model_executor.models.registry:_run_in_subprocess", _run_in_fork)
    os.register_at_fork(before=_end_openmp_threads)
    if on_gpu:
        _replace(_SPAWN_GUARD, partial(_spawn_if_cuda_is_initialised, _find(_SPAWN_GUARD)))
        _look_up_fusion_sizes_in_a_fork()
    else:  # On a CPU vLLM always spawns.
        _replace(_SPAWN_GUARD, lambda: os.environ.update({_START_METHOD: "fork"}))
        os.register_at_fork(before=_pass_on_thread_count)


def children_were_forked() -> bool:
    return os.environ.get(_START_METHOD) == "fork"


def register_cpu_kernels_once() -> None:
    """Do in the zygote what each CPU worker would: a pass over every module, of half a second."""
    platform = type(import_module("vllm.platforms").current_platform)
    if hasattr(platform, "register_triton_kernel_overrides"):
        platform.register_triton_kernel_overrides()
        platform.register_triton_kernel_overrides = lambda *_: None


def share_compile_cache() -> None:
    """Leave the model's path out of the compile cache's key, so that fine-tunes compile once.

    The key still holds the whole of config.json. The weights are inputs of the compiled graph,
    except for a quantised model's scales; and a model's own code may differ between folders.
    """
    config_class = import_module("vllm.config").ModelConfig

    def without_path(config: Any, make_key: Callable[[Any], object]) -> object:
        if config.quantization is None and not config.trust_remote_code:
            config = copy.copy(config)
            config.model, config.revision = "", None
        return make_key(config)

    for name in ("compute_hash", "compile_factors"):  # In releases 0.32 and 0.35.
        if make_key := vars(config_class).get(name):
            setattr(config_class, name, partialmethod(without_path, make_key))


def _spawn_if_cuda_is_initialised(guard: Callable[[], None]) -> None:
    """vLLM's own guard asks torch, and so misses a library that calls the driver itself."""
    guard()
    if children_were_forked() and cuda_status_after_fork():
        print("CUDA does not initialise in a fork of this process, so vLLM spawns.", flush=True)
        os.environ[_START_METHOD] = "spawn"


def _look_up_fusion_sizes_in_a_fork() -> None:
    """With tensor parallelism, this lookup imports FlashInfer, which initialises CUDA."""
    with suppress(AttributeError):  # Without this, such an engine only starts more slowly.
        config_class = import_module("vllm.config.compilation").PassConfig
        look_up, server_pid = config_class.default_fi_allreduce_fusion_max_size_mb, os.getpid()

        @cache
        def sizes() -> object:
            return _run_in_fork(look_up) if os.getpid() == server_pid else look_up()

        config_class.default_fi_allreduce_fusion_max_size_mb = staticmethod(sizes)


def _end_openmp_threads() -> None:
    """A child would wait for ever for its parent's OpenMP threads, which a fork does not copy.

    The API server has some once it has set up a speech or vision model's processor.
    """
    with suppress(OSError, AttributeError):  # Other OpenMP libraries see to this themselves.
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)


def _pass_on_thread_count() -> None:
    """vLLM sizes a CPU worker by a variable that only a new interpreter would read.

    With a thread on every core, a worker would stall each time its engine core polls for it.
    """
    if (count := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        import_module("torch").set_num_threads(int(count))


def _run_in_fork(function: Callable[[], object]) -> object:
    """Return what `function` does, from a process of its own, since it may initialise CUDA."""
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    with results:
        with sender:
            child.start()
        try:
            return results.recv()
        except EOFError:
            raise RuntimeError("A step that ran in a fork has failed; see above.") from None
        finally:
            child.join()


def _find(path: str) -> Any:
    module, _, function = path.partition(":")
    if not hasattr(owner := import_module(module), function):
        raise FmaError("engine_start_failed", f"This release of vLLM is not supported: no {path}.")
    return getattr(owner, function)


def _replace(path: str, replacement: Callable[..., object]) -> None:
    _find(path)
    module, _, function = path.partition(":")
    setattr(import_module(module), function, replacement)
