"""The torch engine's driver half, which runs in the launcher."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fma_ray.cli_flags import flag_value
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.cpu_defaults import dtype_args, thread_env
from fma_ray.engines.driver import INFO_PATH, EngineClient, EngineDriver, EngineInfo
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.model_files import checkpoint


class TorchDriver(EngineDriver):
    """The driver for `engine: torch`, which runs on one device and always has a weight image."""

    spans_devices = False

    def __init__(self) -> None:
        super().__init__(name="torch", server="fma_ray.engines.torch.server:TorchServer")

    def weight_bytes(self, directory: Path, args: Sequence[str]) -> int:
        return checkpoint.read(directory).bytes_in(flag_value(args, "--dtype"))

    def default_env(
        self, hardware: NodeHardware, args: Sequence[str], env: Mapping[str, str]
    ) -> dict[str, str]:
        return thread_env(hardware, env)

    def default_args(
        self, hardware: NodeHardware, directory: Path, args: Sequence[str]
    ) -> list[str]:
        return dtype_args(hardware, checkpoint.read(directory), args)

    def has_profiled(self, spec: EngineSpec, log: str) -> bool:
        return True  # The engine keeps to its fraction of the GPU, and never measures free memory.

    async def describe(
        self, client: EngineClient, spec: EngineSpec, weight_bytes: int
    ) -> EngineInfo:
        return EngineInfo(**await client.command(INFO_PATH))
