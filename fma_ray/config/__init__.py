"""The config file: its schema, and reading it with errors that say where and why."""

from fma_ray.config.loader import (
    ConfigError,
    file_among,
    from_arguments,
    from_data,
    from_mapping,
    load,
)
from fma_ray.config.schema import Config, ModelConfig

__all__ = [
    "Config",
    "ConfigError",
    "ModelConfig",
    "file_among",
    "from_arguments",
    "from_data",
    "from_mapping",
    "load",
]
