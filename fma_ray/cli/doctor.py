"""`fma doctor`: what this machine has, and what to mend. It calls no network."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from fma_ray import devices, ports
from fma_ray.config import Config, sources
from fma_ray.engines.vllm import installation
from fma_ray.errors import FmaError
from fma_ray.launcher.runtime import resolve_python
from fma_ray.model_files import hub
from fma_ray.protocol.shares import Device
from fma_ray.units import format_bytes

_CUDA_RUNTIME = "nvidia-cuda-runtime"  # The wheel that torch brings, perhaps with a suffix.


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warn", "fail"]
    text: str


def examine(config: Config | None = None, directory: Path | None = None) -> Iterator[Finding]:
    if sys.platform != "linux":
        yield Finding("fail", f"This is {sys.platform}. Serving needs Linux; clients run anywhere.")
        return
    versions = (f"{name} {metadata.version(name)}" for name in ("ray", "torch", "transformers"))
    yield Finding("ok", f"Python {sys.version.split()[0]}, {', '.join(versions)}")
    yield from _gpus()
    yield _vllm(config.engines.vllm.python if config else None, directory)
    yield from _room()
    yield _port()
    yield from _shadowing()
    if config and directory:
        yield from config_paths(config, directory)
        yield from (Finding("fail", text) for text in unusable_paths(config, directory))


def unusable_paths(config: Config, directory: Path) -> Iterator[str]:
    """Say which models name a file or a folder of this machine that holds no model."""
    for name, model in config.models.items():
        path = sources.locate(model.model, directory)
        if why := sources.why_not_a_model(path, model.engine, model.args):
            yield f"models.{name}: {why}"


def config_paths(config: Config, directory: Path) -> Iterator[Finding]:
    """Only warnings: the config may be meant for other machines."""
    for name, model in config.models.items():
        path = sources.locate(model.model, directory)
        if hub.is_path(model.model) and not os.access(path, os.F_OK):
            yield Finding("warn", f"models.{name}: there is no folder {path} on this machine.")
    for name, settings in config.engines:
        if settings.python and not shutil.which(resolve_python(settings.python, directory)):
            yield Finding("warn", f"engines.{name}.python: {settings.python} does not run here.")


def _gpus() -> Iterator[Finding]:
    try:
        survey = devices.discover_gpus()
        gpus = survey.gpus
        free = [devices.read_memory(gpu).free_bytes for gpu in gpus]
    except FmaError as error:
        advice = "Models will run on CPU slots. If there is a GPU, install NVIDIA's driver."
        yield Finding("warn", f"{error}. {advice}")
        return
    yield from (Finding("fail", problem) for problem in survey.problems)
    if not (gpus or survey.problems):
        yield Finding("warn", "NVML lists no GPU. Models will run on CPU slots.")
    elif metadata.version("torch").endswith("+cpu"):
        yield Finding("fail", "torch is a CPU build, but there is a GPU. Install a CUDA build.")
    for gpu, free_bytes in zip(gpus, free, strict=True):
        text = f"GPU {gpu.index}: {gpu.name}, {format_bytes(free_bytes)} free"
        text += f" of {format_bytes(gpu.memory_bytes)}"
        if free_bytes < 0.9 * gpu.memory_bytes:
            yield Finding("warn", f"{text}. Engines get less unless the other programs end.")
        else:
            yield Finding("ok", text)
        yield from _gpu_modes(gpu)
    if gpus:
        yield from _cuda_tools()


def _gpu_modes(gpu: Device) -> Iterator[Finding]:
    modes = devices.read_modes(gpu)
    if modes.is_exclusive:
        yield Finding(
            "fail",
            f"GPU {gpu.index} allows one process or none, so a sleeper would block every other "
            f"engine. Run `nvidia-smi -i {gpu.index} -c DEFAULT`.",
        )
    if modes.has_mig:
        yield Finding("fail", f"GPU {gpu.index} has MIG on, which fma-ray does not support.")


def _cuda_tools() -> Iterator[Finding]:
    runtimes = (d for d in metadata.distributions() if str(d.name).startswith(_CUDA_RUNTIME))
    needed = max((int(runtime.version.split(".")[0]) for runtime in runtimes), default=0)
    if needed > (newest := devices.newest_cuda()):
        yield Finding(
            "fail",
            f"torch is built for CUDA {needed}, and NVIDIA's driver supports only CUDA {newest}. "
            "Update the driver, or install builds of torch and vLLM for that CUDA.",
        )
    if not any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang"))):
        yield Finding("warn", "There is no C compiler, which vLLM needs on a GPU. Install gcc.")


def _vllm(python: str | None, directory: Path | None) -> Finding:
    version = installation.installed_version()
    if python:
        try:
            version = installation.version_under(resolve_python(python, directory))
        except (OSError, subprocess.SubprocessError) as error:
            return Finding("fail", f"engines.vllm.python does not run: {error}")
        if not version:
            return Finding("fail", f"{python} has no vLLM. Install it there.")
    if not version:
        return Finding("warn", "No vLLM, so the slower torch engine serves. Add the `vllm` extra.")
    if installation.is_supported(version):
        return Finding("ok", f"vLLM {version}")
    supported = " to ".join(
        ".".join(map(str, release)) for release in installation.SUPPORTED_RELEASES
    )
    return Finding("warn", f"vLLM {version} may not work. Install one from {supported}.")


def _room() -> Iterator[Finding]:
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE).absolute()
    existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
    if not os.access(existing, os.W_OK):
        yield Finding("warn", f"The model cache {cache} is read-only. To download, set HF_HOME.")
    memory_kib = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
    amounts = [
        (
            f"Model cache {cache}",
            shutil.disk_usage(existing).free,
            10,
            "Free some, or set HF_HOME.",
        ),
        ("Memory", int(memory_kib) * 1024, 4, "Every sleeper's weights need room there."),
    ]
    if Path("/dev/shm").is_dir():
        amounts.append(("/dev/shm", shutil.disk_usage("/dev/shm").free, 1, "vLLM needs more."))
    for what, free_bytes, wanted_gib, advice in amounts:
        text = f"{what}: {format_bytes(free_bytes)} free"
        enough = free_bytes >= wanted_gib * 2**30
        yield Finding("ok", text) if enough else Finding("warn", f"{text}. {advice}")


def _port() -> Finding:
    try:
        return Finding("ok", f"Port {ports.free_port('127.0.0.1', 8000)} is free")
    except FmaError as error:
        return Finding("warn", error.message)


def _shadowing() -> Iterator[Finding]:
    spec = find_spec("actors")
    ours = Path(__file__).parents[2] / "actors" / "__init__.py"
    if spec and spec.origin and not Path(spec.origin).samefile(ours):
        yield Finding("fail", f"{spec.origin} hides fma-ray's `actors`. Take it off PYTHONPATH.")
