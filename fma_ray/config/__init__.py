"""The config file: its schema, and how it is read.

`loader` reads a file in three steps, and reports every mistake with its line and its key:

1. `yaml_document` parses the YAML, and remembers the line of each key.
2. `normalize` expands `${VARIABLES}`, splits `args` into words, and resolves each `model`.
3. `schema` validates the result, and `problems` words its errors.

To add a config key:

1. Add a field, with a default and a comment, to its section in `schema.py`. `values.py` has types
   for durations, sizes and names.
2. Use it. A key that the scheduler needs goes through `fma_ray/capacity/policies.py` into the
   scheduler's `ModelPolicy` or `SleeperLimits`.
3. If a model's running engine cannot follow a change of the key, include the key in
   `ModelConfig.revision`, but only when it is not at its default. Otherwise an upgrade would
   restart every engine.
4. Describe it in docs/configuration.md.
5. Run `make format`, which regenerates configs/schema.json and the Helm chart's schema.
"""

from fma_ray.config.loader import LoadedConfig, from_arguments, from_data, from_mapping, load
from fma_ray.config.problems import ConfigError
from fma_ray.config.schema import Config, ModelConfig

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
