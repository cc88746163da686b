"""Replacements for private functions of vLLM, where no setting of vLLM has the same effect.

Most of them let vLLM fork its child processes, so that these inherit the zygote's imports. Check
each one when you add support for a release of vLLM.
"""

import copy
import ctypes
import gc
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

_START_METHOD_VARIABLE = "VLLM_WORKER_MULTIPROC_METHOD"
_OMP_PAUSE_HARD = 2  # The value of omp_pause_hard in omp.h.

_CREATE_SERVER_SOCKET = "vllm.entrypoints.launchers.launcher:create_server_socket"
_RUN_IN_SUBPROCESS = "vllm.model_executor.models.registry:_run_in_subprocess"
# vLLM calls this before it starts a child process, to switch from fork to spawn if it has to.
_MAYBE_FORCE_SPAWN = "vllm.utils.system_utils:_maybe_force_spawn"
_STRIP_MEDIA = "vllm.v1.core.sched.output:strip_covered_mm_data"
# The `shutdown` method of each is the last thing that its process runs.
_ENDING_CLASSES = ("vllm.v1.engine.core:EngineCore", "vllm.v1.worker.gpu_worker:Worker")


def listen_on(listener: socket.socket) -> None:
    """Make vLLM serve on the socket that the launcher bound, so no two engines can share a port."""
    _replace(_CREATE_SERVER_SOCKET, lambda *_, **__: listener)


def fork_children(*, on_gpu: bool) -> None:
    """Make vLLM fork its engine core and workers, so that they need not import vLLM again."""
    os.environ.setdefault(_START_METHOD_VARIABLE, "fork")
    # The first time that vLLM meets an architecture, it inspects it in yet another new interpreter.
    _replace(_RUN_IN_SUBPROCESS, run_in_fork)
    os.register_at_fork(before=_end_openmp_threads)
    _keep_heap_frozen_at_shutdown()
    if on_gpu:
        stock_check = _find(_MAYBE_FORCE_SPAWN)
        _replace(_MAYBE_FORCE_SPAWN, partial(_spawn_if_cuda_is_initialised, stock_check))
        _look_up_fusion_sizes_in_a_fork()
    else:
        # On a CPU, vLLM would always switch to spawn.
        _replace(_MAYBE_FORCE_SPAWN, lambda: os.environ.update({_START_METHOD_VARIABLE: "fork"}))
        os.register_at_fork(before=_apply_thread_count)


def children_were_forked() -> bool:
    """Return whether vLLM forks its child processes, and has not fallen back to spawning them."""
    return os.environ.get(_START_METHOD_VARIABLE) == "fork"


def give_workers_all_media() -> None:
    """Make vLLM's scheduler send the workers a request's media even if the prefix cache covers it.

    A sleep clears the prefix cache, and the V1 model runner gets the media only once. So a resumed
    request would end the engine with "Encoder cache miss". Only a forked core inherits this patch.
    """
    with suppress(FmaError, ImportError):  # Requests with media are then drained.
        _replace(_STRIP_MEDIA, _keep_media)


def workers_get_all_media() -> bool:
    """Return whether `give_workers_all_media` has taken effect in the engine core."""
    with suppress(FmaError, ImportError):
        return children_were_forked() and _find(_STRIP_MEDIA) is _keep_media
    return False


def register_cpu_kernels_once() -> None:
    """Register vLLM's CPU kernels in the zygote, and keep the workers from doing it again.

    Each worker would otherwise spend half a second on a pass over every imported module.
    """
    platform = type(import_module("vllm.platforms").current_platform)
    if hasattr(platform, "register_triton_kernel_overrides"):
        platform.register_triton_kernel_overrides()
        platform.register_triton_kernel_overrides = lambda *_: None


def share_compile_cache() -> None:
    """Leave the model's path out of the compile cache's key, so fine-tunes of a model compile once.

    This is safe because the key still covers the whole of config.json, and the weights are inputs
    of the compiled graph. Two kinds of model keep their path in the key: a quantised one, whose
    scales are not inputs, and one with its own code, which may differ between directories.
    """
    config_class = import_module("vllm.config").ModelConfig

    def key_without_path(config: Any, make_key: Callable[[Any], object]) -> object:
        if config.quantization is None and not config.trust_remote_code:
            config = copy.copy(config)
            config.model = ""
            config.revision = None
        return make_key(config)

    for name in ("compute_hash", "compile_factors"):  # Its names in releases 0.32 and 0.35.
        if make_key := vars(config_class).get(name):
            setattr(config_class, name, partialmethod(key_without_path, make_key))


def _keep_media(media: object, *_: object, **__: object) -> object:
    return media


def _spawn_if_cuda_is_initialised(stock_check: Callable[[], None]) -> None:
    """Switch to spawn if CUDA would not work in a fork of this process.

    vLLM's own check only asks torch, so it misses a library that calls CUDA's driver directly.
    """
    stock_check()
    if children_were_forked() and cuda_status_after_fork():
        print(
            "CUDA does not initialise in a fork of this process, so vLLM starts its children as "
            "fresh processes, which is slower.",
            flush=True,
        )
        os.environ[_START_METHOD_VARIABLE] = "spawn"


def _look_up_fusion_sizes_in_a_fork() -> None:
    """Keep the API server from initialising CUDA when it looks up its all-reduce fusion sizes.

    With tensor parallelism, that lookup imports FlashInfer, which initialises CUDA.
    """
    # If a release has no such lookup, an engine that needed this patch only starts more slowly.
    with suppress(AttributeError):
        config_class = import_module("vllm.config.compilation").PassConfig
        stock_lookup = config_class.default_fi_allreduce_fusion_max_size_mb
        api_server_pid = os.getpid()

        @cache
        def look_up_sizes() -> object:
            return run_in_fork(stock_lookup) if os.getpid() == api_server_pid else stock_lookup()

        config_class.default_fi_allreduce_fusion_max_size_mb = staticmethod(look_up_sizes)


def _keep_heap_frozen_at_shutdown() -> None:
    """Keep vLLM's children from searching all of the zygote's objects for garbage as they end.

    That would take most of the time of a stop, and copy the pages that they share with the zygote.
    """

    def shut_down(instance: object, stock_shutdown: Callable[[object], None]) -> None:
        gc.unfreeze = lambda: None
        stock_shutdown(instance)

    for path in _ENDING_CLASSES:
        # In a release without this method, an engine only stops more slowly.
        with suppress(FmaError, ImportError, AttributeError):
            owner = _find(path)
            owner.shutdown = partialmethod(shut_down, owner.shutdown)


def _end_openmp_threads() -> None:
    """End this process's OpenMP threads before it forks.

    A fork does not copy threads, so the child would wait for them for ever. The API server has such
    threads once it has set up the processor of a speech or vision model.
    """
    with suppress(OSError, AttributeError):  # Other OpenMP libraries handle a fork themselves.
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)


def _apply_thread_count() -> None:
    """Set torch's thread count from OMP_NUM_THREADS before a fork, so that the child inherits it.

    vLLM sets that variable for a CPU worker, but only a new interpreter would read it. With a
    thread on every core, the worker would stall each time that its engine core polls it.
    """
    thread_count = os.environ.get("OMP_NUM_THREADS", "")
    if thread_count.isdigit():
        import_module("torch").set_num_threads(int(thread_count))


def run_in_fork(function: Callable[[], object]) -> object:
    """Call `function` in a forked child and return its result, because it may initialise CUDA."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    with receiver:
        with sender:
            child.start()
        try:
            return receiver.recv()
        except EOFError:
            message = "A step of vLLM's start failed in a forked process. Its traceback is above."
            raise RuntimeError(message) from None
        finally:
            child.join()


def _find(path: str) -> Any:
    """Return vLLM's function at "module:name". Raise FmaError if this release does not have it."""
    module_name, _, name = path.partition(":")
    module = import_module(module_name)
    if not hasattr(module, name):
        message = (
            f"This release of vLLM is not supported, because it has no {path}. "
            "Run `fma doctor` to compare it with the supported releases."
        )
        raise FmaError("engine_start_failed", message)
    return getattr(module, name)


def _replace(path: str, replacement: Callable[..., object]) -> None:
    """Replace vLLM's function at "module:name". Raise FmaError if this release does not have it."""
    _find(path)
    module_name, _, name = path.partition(":")
    setattr(import_module(module_name), name, replacement)
