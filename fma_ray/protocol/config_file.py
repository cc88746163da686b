"""What `fma serve` tells the controller about the config file that it was started with."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from fma_ray.config import Config


@dataclass(frozen=True, kw_only=True)
class ConfigFileReport:
    """The file as it was last saved. Only `fma serve` has its node and its variables."""

    path: str
    config: "Config | None"  # It is None if the file is not a valid config.
    problem: str = ""  # A note on why the file is not valid, or why its apply was refused.
    is_being_applied: bool = False


class ConfigFileApi(Protocol):
    """The calls with which `fma serve` reports its file."""

    async def report_config_file(self, report: ConfigFileReport) -> None: ...
    async def knows_config_file(self) -> bool: ...
