"""This module decides which kind of engine runs a model, under which Python and which variables."""

import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fma_ray.config.model_schema import ModelConfig
from fma_ray.config.schema import Engines, EngineSettings
from fma_ray.engines.command.driver import CommandDriver
from fma_ray.engines.command.settings import MODEL, uses
from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.driver_registry import TORCH, VLLM
from fma_ray.engines.llama_cpp.installation import PROGRAM as LLAMA_SERVER
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.engines.vllm import installation
from fma_ray.model_files import locations
from fma_ray.processes.zygote import InterpreterSpec
from fma_ray.protocol.shares import Device

_DEFAULT_ENV = {
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Without this, torch.cuda.is_available() initialises CUDA, after which no fork can use CUDA.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
# An engine may run a model's own code, which must not see Ray's settings or fma-ray's keys.
_WITHHELD_VARIABLE_PREFIXES = ("RAY_", "FMA_")


@dataclass(frozen=True, kw_only=True)
class RuntimeSpec:
    """How to run the processes of a model. Models with equal runtime specs share a zygote.

    The spec includes all the variables, because libraries read some of them during their import,
    and setting those after a fork has no effect.
    """

    engine: str  # The kind of engine, as the config names it.
    import_path: str  # The import path of the engine's `EngineServer` class.
    interpreter: InterpreterSpec
    may_fork: bool  # The config's `engines.NAME.fork`.
    on_gpu: bool  # Whether the engine's own process uses a GPU.
    is_small: bool = False  # Whether its zygote imports none of the large libraries.
    # Variables that are set after the fork, for a child process. They need no zygote of their own.
    child_env: Mapping[str, str] = field(default_factory=dict, compare=False)


class RuntimeResolver:
    """Gives each model its driver and its runtime spec on one launcher.

    Engines inherit `env`, and run in `directory` if it exists on this node.
    """

    def __init__(
        self,
        engines: Engines,
        devices: list[Device],
        hardware: NodeHardware,
        env: Mapping[str, str],
        directory: Path | None,
    ) -> None:
        self._engines = engines
        self._devices = devices
        self._hardware = hardware
        self._directory = directory if directory and directory.is_dir() else None
        self._vllm_version = installation.installed_version()
        self._inherited_env = {
            name: value
            for name, value in env.items()
            if not name.startswith(_WITHHELD_VARIABLE_PREFIXES)
        }
        # vLLM records the capabilities of the first visible GPU when it is imported, so only GPUs
        # of the same name can share a zygote. That zygote sees the first of them.
        self._first_device_by_name: dict[str, Device] = {}
        for device in devices:
            self._first_device_by_name.setdefault(device.name, device)

    def driver(self, model: ModelConfig) -> EngineDriver:
        """Return the driver of the kind of engine that runs `model` on this launcher."""
        return choose_driver(model, self._engines, self._vllm_version, gpu=self._hardware.on_gpu)

    def for_model(self, model: ModelConfig, device: Device) -> RuntimeSpec:
        """Return the runtime spec for an engine of `model` on `device`."""
        runtime = self._with_all_variables(model, device)
        if not isinstance(self.driver(model), CommandDriver):
            return runtime
        # Its server is another program, so all such models share one zygote, whatever their `env`.
        common_env = tuple(sorted((_DEFAULT_ENV | self._inherited_env).items()))
        return replace(
            runtime,
            interpreter=replace(runtime.interpreter, env=common_env),
            on_gpu=False,
            is_small=True,
            child_env=dict(runtime.interpreter.env),
        )

    def _with_all_variables(self, model: ModelConfig, device: Device) -> RuntimeSpec:
        driver = self.driver(model)
        settings = dict(self._engines).get(driver.name, EngineSettings())
        python = resolve_python(settings.python, self._directory)
        env = self._env_for(model, driver, python)
        env |= device_env([self._first_device_by_name[device.name]])
        interpreter = InterpreterSpec(
            python=python,
            env=tuple(sorted(env.items())),
            directory=str(self._directory) if self._directory else None,
        )
        return RuntimeSpec(
            engine=driver.name,
            import_path=driver.server,
            interpreter=interpreter,
            may_fork=settings.fork,
            on_gpu=self._hardware.on_gpu,
        )

    def for_any_device(self, model: ModelConfig) -> RuntimeSpec:
        """Return a runtime spec for work that uses no device, such as a download."""
        return self._with_all_variables(model, self._devices[0])

    def needed_by(self, models: Sequence[ModelConfig]) -> list[RuntimeSpec]:
        """Return the distinct runtime specs that `models` need on this launcher's devices."""
        runtimes = (
            self.for_model(model, device)
            for device in self._first_device_by_name.values()
            for model in models
        )
        return list(dict.fromkeys(runtimes))

    def _env_for(self, model: ModelConfig, driver: EngineDriver, python: str) -> dict[str, str]:
        env = _DEFAULT_ENV | self._inherited_env
        env["PATH"] = _search_path(python, env)
        env |= model.env
        return driver.default_env(self._hardware, model.args, env) | env | dict(driver.owned_env)


def choose_driver(
    model: ModelConfig, engines: Engines, vllm_version: str | None, *, gpu: bool
) -> EngineDriver:
    """Return the model's driver. `engine: auto` means vLLM where it can run, or else torch."""
    vllm_can_run = bool(engines.vllm.python) or installation.runs_on(vllm_version, gpu=gpu)
    if model.engine == "auto" and model.driver is VLLM and not vllm_can_run:
        return TORCH
    return model.driver


def find_program(model: ModelConfig, directory: Path, env: Mapping[str, str]) -> str | None:
    """Return the program that the model's server is, for a launcher that has `env`, or None.

    The model either has a command, or is served by llama-server. A program among the model's own
    files counts as found, because those may have to be downloaded first.
    """
    program = model.command[0] if model.command else LLAMA_SERVER
    if uses(MODEL, [program]):
        return program
    if "/" in program:
        return shutil.which(locations.expand_path(program, directory).absolute().as_posix())
    return shutil.which(program, path=model.env.get("PATH", _search_path(sys.executable, env)))


def _search_path(python: str, env: Mapping[str, str]) -> str:
    # The interpreter's directory comes first, as in an activated virtual environment, because vLLM
    # runs ninja from there. For a bare name like `python3`, that directory would be ".".
    return f"{Path(python).parent}:{env.get('PATH', '')}".removeprefix(".:")


def device_env(devices: Iterable[Device]) -> dict[str, str]:
    """Return the variables with which a process sees only these GPUs, or none for CPU slots."""
    # GPUs are named by index, because some releases of vLLM fail on UUIDs. In the PCI bus's order,
    # CUDA's indices are the same as NVML's.
    indices = ",".join(str(device.index) for device in devices if device.kind == "gpu")
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indices}


def resolve_python(setting: str | None, directory: Path | None) -> str:
    """Return the interpreter that `engines.NAME.python` names, or else this process's own.

    A relative path starts from `directory`, and a bare name is left for a search of PATH.
    """
    if not setting:
        return sys.executable
    if "/" not in setting:
        return setting
    # Links are not followed: a virtual environment's python works only through the link's own path.
    return str((directory or Path.cwd()) / Path(setting).expanduser())
