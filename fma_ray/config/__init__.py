"""The config file: its schema, and how it is read.

`loader` reads a file in four steps, and reports every mistake with its line and its key:

1. `yaml_document` parses the YAML, and remembers the line of each key.
2. `normalize` expands `${VARIABLES}`, splits `args` into words, and resolves each `model`.
3. `schema` and `model_schema` validate the result, and `problems` words their errors.
4. `adapter_lookup` finds the models that are adapters, and `adapter_models` moves them under their
   bases.

docs/contributing.md says how to add a config key.
"""

from fma_ray.config.loader import LoadedConfig, from_arguments, from_data, from_mapping, load
from fma_ray.config.model_schema import ModelConfig
from fma_ray.config.problems import ConfigError
from fma_ray.config.schema import Config

__all__ = [
    "Config",
    "ConfigError",
    "LoadedConfig",
    "ModelConfig",
    "from_arguments",
    "from_data",
    "from_mapping",
    "load",
]
