"""Which engine runs a model, under which interpreter and with which variables."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fma_ray.config.schema import Engines, EngineSettings, ModelConfig
from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.machine import NodeHardware
from fma_ray.engines.registry import TORCH, driver_for
from fma_ray.engines.vllm import installation
from fma_ray.processes.zygote import Interpreter
from fma_ray.protocol.shares import Device

_DEFAULT_ENV = {
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Otherwise torch.cuda.is_available() initialises CUDA, and no fork can use it.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


@dataclass(frozen=True)
class RuntimeSpec:
    """Models with equal recipes share a zygote.

    The variables are part of it because those that are read at import do not follow a fork.
    """

    engine: str
    import_path: str
    interpreter: Interpreter
    fork: bool
    on_gpu: bool


def choose_driver(
    model: ModelConfig, engines: Engines, vllm_version: str | None, *, gpu: bool
) -> EngineDriver:
    usable = bool(engines.vllm.python) or installation.runs_on(vllm_version, gpu=gpu)
    return TORCH if model.engine == "auto" and not usable else driver_for(model.engine)


def device_env(devices: list[Device]) -> dict[str, str]:
    # Indices, because some releases of vLLM fail on UUIDs. This order makes them NVML's.
    visible = ",".join(str(device.index) for device in devices if device.kind == "gpu")
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}


def resolve_python(setting: str | None, directory: Path | None) -> str:
    if setting is None or "/" not in setting:
        return setting or sys.executable
    # Not resolved: a virtual environment's python is a link that only works by its own name.
    return str((directory or Path.cwd()) / Path(setting).expanduser())


class RuntimeResolver:
    def __init__(
        self,
        engines: Engines,
        devices: list[Device],
        machine: NodeHardware,
        env: Mapping[str, str],
        directory: Path | None,
    ) -> None:
        self._engines = engines
        self._devices = devices
        self._machine = machine
        self._directory = directory if directory and directory.is_dir() else None
        self._vllm_version = installation.installed_version()
        # An engine may run a model's own code, and has no business with Ray or with our key.
        self._env = {k: v for k, v in env.items() if not k.startswith(("RAY_", "FMA_"))}

    def driver(self, model: ModelConfig) -> EngineDriver:
        return choose_driver(model, self._engines, self._vllm_version, gpu=self._machine.on_gpu)

    def for_model(self, model: ModelConfig, device: Device) -> RuntimeSpec:
        driver = self.driver(model)
        settings = dict(self._engines).get(driver.name, EngineSettings())
        python = resolve_python(settings.python, self._directory)
        env = _DEFAULT_ENV | self._env
        # As if its environment were activated: vLLM runs ninja from there.
        env["PATH"] = f"{Path(python).parent}:{env.get('PATH', '')}".removeprefix(".:")
        env |= model.env
        env = driver.default_env(self._machine, model.args, env) | env | dict(driver.owned_env)
        # vLLM notes the first visible GPU's abilities at import, so unlike cards cannot share.
        alike = next(other for other in self._devices if other.name == device.name)
        env |= device_env([alike])
        directory = str(self._directory) if self._directory else None
        interpreter = Interpreter(python, tuple(sorted(env.items())), directory)
        return RuntimeSpec(
            driver.name, driver.server, interpreter, settings.fork, self._machine.on_gpu
        )
