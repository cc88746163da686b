"""`fma doctor`, which checks that this machine can serve models. It does not use the network."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from fma_ray import devices, ports
from fma_ray.cli.check_paths import missing_llama_server, missing_paths, unusable_paths
from fma_ray.cli.terminal import out, printable
from fma_ray.config import LoadedConfig, ModelConfig, from_arguments
from fma_ray.engines.driver_registry import LLAMA_CPP
from fma_ray.engines.llama_cpp import installation as llama_cpp
from fma_ray.engines.vllm import installation
from fma_ray.errors import FmaError
from fma_ray.launcher.runtime import find_program, resolve_python
from fma_ray.protocol.shares import Device
from fma_ray.units import format_bytes

_CUDA_RUNTIME_WHEEL = "nvidia-cuda-runtime"  # Torch installs it. Its name may have a suffix.
_IDLE_GPU_FREE_FRACTION = 0.9  # With less free memory than this, another program uses the GPU.


class Severity(StrEnum):
    """How serious a finding is. Only a failure makes the command exit with 1."""

    OK = auto()
    WARN = auto()
    FAIL = auto()


_COLOURS = {Severity.OK: "green", Severity.WARN: "yellow", Severity.FAIL: "red"}


@dataclass(frozen=True)
class Finding:
    """One line of the report. Unless it is OK, its text says what to do."""

    severity: Severity
    text: str


def doctor(
    source: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="Also check what this config needs.")
    ] = None,
) -> None:
    """Check that this machine can serve models, and say what to fix."""
    has_failed = False
    for finding in examine(from_arguments([source]) if source else None):
        out.print(f"{finding.severity:<5}", style=_COLOURS[finding.severity], end="")
        out.print(printable(finding.text))
        has_failed |= finding.severity is Severity.FAIL
    if has_failed:
        raise typer.Exit(1)


def examine(loaded: LoadedConfig | None = None) -> Iterator[Finding]:
    """Run every check of the machine. Given a config, also check the paths that it names."""
    if sys.platform != "linux":
        text = f"This is {sys.platform}. Run `fma serve` on Linux. Clients can run anywhere."
        yield Finding(Severity.FAIL, text)
        return
    versions = (f"{name} {metadata.version(name)}" for name in ("ray", "torch", "transformers"))
    yield Finding(Severity.OK, f"Python {sys.version.split()[0]}, {', '.join(versions)}")
    yield from _check_gpus()
    yield _check_vllm(loaded)
    yield from _check_llama_server(loaded)
    yield from _check_model_cache()
    yield from _check_memory()
    yield _check_default_port()
    yield from _check_actors_package()
    if loaded:
        for warning in missing_paths(loaded.config, loaded.directory):
            yield Finding(Severity.WARN, warning)
        for error in unusable_paths(loaded.config, loaded.directory):
            yield Finding(Severity.FAIL, error)


def _check_gpus() -> Iterator[Finding]:
    try:
        discovered = devices.discover_gpus()
        free_bytes = {gpu: devices.read_memory(gpu).free_bytes for gpu in discovered.gpus}
    except FmaError as error:
        advice = "Models will run on the CPU. If there is a GPU, install NVIDIA's driver."
        yield Finding(Severity.WARN, f"{error}. {advice}")
        return
    for problem in discovered.problems:
        yield Finding(Severity.FAIL, problem)
    if not discovered.gpus and not discovered.problems:
        yield Finding(Severity.WARN, "NVIDIA's driver lists no GPU. Models will run on the CPU.")
    elif metadata.version("torch").endswith("+cpu"):
        text = "torch is a CPU build, but there is a GPU. Install a CUDA build."
        yield Finding(Severity.FAIL, text)
    for gpu in discovered.gpus:
        yield _check_gpu_memory(gpu, free_bytes[gpu])
        yield from _check_gpu_modes(gpu)
    if discovered.gpus:
        yield from _check_cuda_tools()


def _check_gpu_memory(gpu: Device, free_bytes: int) -> Finding:
    amount = f"{format_bytes(free_bytes)} free of {format_bytes(gpu.memory_bytes)}"
    text = f"GPU {gpu.index}: {gpu.name}, {amount}"
    if free_bytes < _IDLE_GPU_FREE_FRACTION * gpu.memory_bytes:
        advice = "Other programs use the rest. Stop them to give engines the whole GPU."
        return Finding(Severity.WARN, f"{text}. {advice}")
    return Finding(Severity.OK, text)


def _check_gpu_modes(gpu: Device) -> Iterator[Finding]:
    modes = devices.read_modes(gpu)
    if modes.is_exclusive:
        yield Finding(
            Severity.FAIL,
            f"GPU {gpu.index} allows at most one process, so a sleeping engine would block every "
            f"other engine. Run `nvidia-smi -i {gpu.index} -c DEFAULT`.",
        )
    if modes.has_mig:
        yield Finding(
            Severity.FAIL,
            f"GPU {gpu.index} has MIG on, which fma-ray does not support. Turn MIG off.",
        )


def _check_cuda_tools() -> Iterator[Finding]:
    runtime_majors = [
        int(wheel.version.split(".")[0])
        for wheel in metadata.distributions()
        if str(wheel.name).startswith(_CUDA_RUNTIME_WHEEL)
    ]
    needed = max(runtime_majors, default=0)
    supported = devices.newest_cuda()
    if needed > supported:
        yield Finding(
            Severity.FAIL,
            f"torch is built for CUDA {needed}, but NVIDIA's driver supports only CUDA "
            f"{supported}. Update the driver, or install builds of torch and vLLM for that CUDA.",
        )
    compilers = (os.environ.get("CC", "cc"), "gcc", "clang")
    if not any(shutil.which(compiler) for compiler in compilers):
        text = "There is no C compiler, which vLLM needs on a GPU. Install gcc."
        yield Finding(Severity.WARN, text)


def _check_vllm(loaded: LoadedConfig | None) -> Finding:
    """Check the vLLM of the config's `engines.vllm.python`, or else that of this interpreter."""
    if loaded and (python := loaded.config.engines.vllm.python):
        try:
            version = installation.version_under(resolve_python(python, loaded.directory))
        except (OSError, subprocess.SubprocessError) as error:
            return Finding(Severity.FAIL, f"engines.vllm.python does not run: {error}")
        if not version:
            return Finding(Severity.FAIL, f"{python} has no vLLM. Install it there.")
    else:
        version = installation.installed_version()
    if not version:
        return Finding(
            Severity.WARN,
            "vLLM is not installed, so models will use the slower torch engine. Install "
            "fma-ray's `vllm` extra.",
        )
    if installation.is_supported(version):
        return Finding(Severity.OK, f"vLLM {version}")
    oldest, newest = (f"{major}.{minor}" for major, minor in installation.SUPPORTED_RELEASES)
    text = f"vLLM {version} may not work. Install a release from {oldest} to {newest}."
    return Finding(Severity.WARN, text)


def _check_llama_server(loaded: LoadedConfig | None) -> Iterator[Finding]:
    """Check llama-server. Its absence is a failure only for a config that has a GGUF model."""
    if loaded and (problem := missing_llama_server(loaded.config, loaded.directory)):
        yield Finding(Severity.FAIL, problem)
        return
    models = loaded.config.models.values() if loaded else [ModelConfig(model="any.gguf")]
    found = (find_program(m, Path.cwd(), os.environ) for m in models if m.driver is LLAMA_CPP)
    for program in dict.fromkeys(found):
        yield (
            _check_llama_build(program)
            if program
            else Finding(Severity.WARN, llama_cpp.NOT_INSTALLED)
        )


def _check_llama_build(program: str) -> Finding:
    try:
        has_cuda = bool(llama_cpp.cuda_devices(program))
    except FmaError as error:
        return Finding(Severity.FAIL, f"{error.message} {error.detail}")
    with suppress(FmaError):
        if not has_cuda and devices.discover_gpus().gpus:
            text = f"{program} finds no GPU through CUDA. Install a CUDA build of llama.cpp."
            return Finding(Severity.WARN, text)
    return Finding(Severity.OK, f"{llama_cpp.PROGRAM} is {program}")


def _check_model_cache() -> Iterator[Finding]:
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE).absolute()
    nearest_existing = next(path for path in (cache, *cache.parents) if path.exists())
    if not os.access(nearest_existing, os.W_OK):
        text = f"The model cache {cache} is read-only. To download models, set HF_HOME."
        yield Finding(Severity.WARN, text)
    yield _check_free_space(
        f"Model cache {cache}",
        shutil.disk_usage(nearest_existing).free,
        wanted_gib=10,
        advice="Free some space, or point HF_HOME at a larger disk.",
    )


def _check_memory() -> Iterator[Finding]:
    available_kib = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
    yield _check_free_space(
        "Host memory",
        int(available_kib) * 1024,
        wanted_gib=4,
        advice="Sleeping models keep their weights there, so few will fit.",
    )
    if Path("/dev/shm").is_dir():
        yield _check_free_space(
            "/dev/shm",
            shutil.disk_usage("/dev/shm").free,
            wanted_gib=1,
            advice="vLLM needs more shared memory. In Docker, pass --shm-size.",
        )


def _check_free_space(what: str, free_bytes: int, *, wanted_gib: int, advice: str) -> Finding:
    text = f"{what}: {format_bytes(free_bytes)} free"
    if free_bytes < wanted_gib * 2**30:
        return Finding(Severity.WARN, f"{text}. {advice}")
    return Finding(Severity.OK, text)


def _check_default_port() -> Finding:
    try:
        port = ports.free_port("127.0.0.1", 8000)
    except FmaError as error:
        return Finding(Severity.WARN, error.message)
    return Finding(Severity.OK, f"Port {port} is free")


def _check_actors_package() -> Iterator[Finding]:
    """Report another package called `actors`, which Ray would import in place of fma-ray's."""
    spec = find_spec("actors")
    expected = Path(__file__).parents[2] / "actors" / "__init__.py"
    if spec and spec.origin and not Path(spec.origin).samefile(expected):
        text = f"{spec.origin} hides fma-ray's `actors` package. Take it off PYTHONPATH."
        yield Finding(Severity.FAIL, text)
