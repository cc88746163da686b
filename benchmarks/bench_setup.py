"""The models, the devices and the vLLM that the benchmarks of real vLLM use on this machine."""

import asyncio
import os
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fma_ray import FmaError, devices, ports
from fma_ray.engines.driver_registry import VLLM
from fma_ray.engines.vllm.driver import CPU_CACHE_VARIABLE, CPU_ENV, LOCAL_ENV
from fma_ray.engines.vllm.server import ENTRY_MODULE
from fma_ray.launcher import node
from fma_ray.launcher.runtime import device_env
from fma_ray.model_files import hub
from fma_ray.protocol.shares import Device
from testkit.processes import (
    ROOT,
    SMOL,
    VLLM_PYTHON,
    Program,
    alive,
    environment,
    running,
    serving,
    unused_port,
)

_MODELS = f"{SMOL} HuggingFaceTB/SmolLM2-360M-Instruct openai-community/gpt2"
_START_TIMEOUT_S = 1200


@dataclass(frozen=True)
class BenchSetup:
    """What to measure with, from the FMA_BENCH_* variables and this machine's GPUs."""

    directory: Path
    weights: dict[str, str]  # Directories, by the name that requests use.
    gpus: list[Device]  # All that may be used. Without any, there is one CPU slot.
    python: str
    args: list[str]

    @classmethod
    def from_environment(cls, directory: Path) -> "BenchSetup":
        gpus = _visible_gpus()
        names = os.environ.get("FMA_BENCH_MODELS", _MODELS).split()
        weights = {name: hub.fetch(name, [], lambda *_: None) for name in names}
        python = ROOT / ".venv-vllm-gpu/bin/python" if gpus else VLLM_PYTHON
        args = shlex.split(os.environ.get("FMA_BENCH_VLLM_ARGS", ""))
        return cls(directory=directory, weights=weights, gpus=gpus, python=str(python), args=args)

    def config(self, models: Sequence[str], engine: str, **keys: object) -> dict[str, object]:
        """Return fma-ray's defaults, with the models preloaded. `keys` go to every model.

        Each model takes the whole device, so that a request for another one is a switch.
        """
        args = self.args if engine == "vllm" else []
        each = {"engine": engine, "args": args, "gpu": 1, "preload": True, **keys}
        return {
            "models": {name: {"model": self.weights[name], **each} for name in models},
            "engines": {"vllm": {"python": self.python}},
        }

    @property
    def serve_options(self) -> list[str]:
        return [] if self.gpus else ["--cpu-devices", "1"]

    @property
    def serve_env(self) -> dict[str, str]:
        return environment(**device_env(self.gpus[:1]))

    def platform(
        self, models: Sequence[str], engine: str = "vllm", **keys: object
    ) -> AbstractContextManager[Program]:
        """Run `fma serve` with these models."""
        return self._serve(self.config(models, engine, **keys))

    def serve_vllm(
        self, models: Mapping[str, Mapping[str, object]]
    ) -> AbstractContextManager[Program]:
        """Run `fma serve` with models on vLLM that each have their own keys."""
        each = {"engine": "vllm", "args": self.args, "gpu": 1}
        entries = {name: each | dict(keys) for name, keys in models.items()}
        return self._serve(self.config([], "vllm") | {"models": entries})

    def _serve(self, config: Mapping[str, object]) -> AbstractContextManager[Program]:
        return serving(self.directory, config, *self.serve_options, env=self.serve_env)

    def chosen_settings(self, model: str) -> tuple[list[str], dict[str, str]]:
        """Return the flags and the variables that fma-ray would choose for the model's vLLM."""
        machine = node.describe(self.gpus[:1] or devices.cpu_slots(1, "bench"))
        flags = VLLM.default_args(machine, Path(self.weights[model]), self.args)
        return flags, VLLM.default_env(machine, self.args, os.environ)

    @asynccontextmanager
    async def plain_vllm(
        self, model: str, slot: int, *more: str, env: Mapping[str, str] | None = None
    ) -> AsyncIterator[str]:
        """Run vLLM as its users start it, and yield its URL. It is ended with SIGKILL."""
        port = unused_port()
        command = [self.python, "-m", ENTRY_MODULE, "--model", self.weights[model]]
        command += [*self.args, *more, "--served-model-name", model]
        command += ["--host", "127.0.0.1", "--port", str(port), "--disable-uvicorn-access-log"]
        cpu_env = {} if self.gpus else CPU_ENV | {CPU_CACHE_VARIABLE: "1"}
        env = environment(**LOCAL_ENV | cpu_env | dict(env or {}))
        env |= device_env(self.gpus[slot : slot + 1])
        env |= {"PATH": f"{Path(self.python).parent}:{env['PATH']}"}
        with running(command, self.directory / f"vllm-{port}.log", env) as server:
            try:
                await _listening(server, port)
                yield ports.http_url("127.0.0.1", port)
            finally:
                await _kill(server)


def _visible_gpus() -> list[Device]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    with suppress(FmaError):
        return devices.find_gpus(None if named is None else named.split(","))
    return []


async def _listening(server: Program, port: int) -> None:
    async with asyncio.timeout(_START_TIMEOUT_S):
        while server.process.poll() is None:
            with suppress(ConnectionRefusedError):
                (await asyncio.open_connection("127.0.0.1", port))[1].close()
                return
            await asyncio.sleep(0.05)
    raise RuntimeError(f"vLLM did not start:\n{server.output[-4000:]}")


async def _kill(server: Program) -> None:
    """Kill vLLM's processes, and remove the shared memory that they leave behind."""
    tree, shared = server.tree(), set[str]()
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            shared |= {file.path for file in process.open_files() if "/dev/shm/psm" in file.path}
            process.kill()
    while any(map(alive, tree)):
        await asyncio.sleep(0.01)
    for path in shared:
        Path(path).unlink(missing_ok=True)
