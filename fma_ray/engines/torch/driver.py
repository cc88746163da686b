"""The launcher's side of the built-in engine."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fma_ray.cli_flags import flag_value
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import INFO_PATH, EngineClient, EngineDriver, EngineInfo
from fma_ray.engines.machine import NodeHardware, dtype_args, thread_env
from fma_ray.model_files import checkpoint


class TorchDriver(EngineDriver):
    spans_devices = False

    def __init__(self) -> None:
        super().__init__("torch", "fma_ray.engines.torch:TorchServer")

    def weight_bytes(self, folder: Path, args: Sequence[str]) -> int:
        return checkpoint.read(folder).bytes_in(flag_value(args, "--dtype"))

    def default_env(
        self, machine: NodeHardware, args: Sequence[str], env: Mapping[str, str]
    ) -> dict[str, str]:
        return thread_env(machine, env)

    def default_args(self, machine: NodeHardware, folder: Path, args: Sequence[str]) -> list[str]:
        return dtype_args(machine, checkpoint.read(folder), args)

    async def describe(
        self, client: EngineClient, spec: EngineSpec, weight_bytes: int
    ) -> EngineInfo:
        return EngineInfo(**await client.command(INFO_PATH))
