"""The config's JSON Schema, for editors. `python -m fma_ray.config.json_schema` prints it."""

import json

from fma_ray.config.schema import Config

_SCALAR = {"type": ["string", "number", "boolean"]}
# What people may write, where the schema's validators take more forms than its types show.
_AS_WRITTEN: dict[tuple[str, str], dict[str, object]] = {
    ("ModelConfig", "args"): {"type": ["string", "array"], "items": _SCALAR},
    ("ModelConfig", "aliases"): {"type": ["string", "array"], "items": _SCALAR},
    ("ModelConfig", "env"): {"type": "object", "additionalProperties": _SCALAR},
    ("ModelConfig", "gpu"): {"type": ["string", "number"]},
    # YAML reads a bare `off` as false.
    ("Kubernetes", "fraction_annotations"): {"enum": ["off", "plain", "cdi", False]},
    ("Budgets", "sleeper_gpu_memory"): {"type": "string", "pattern": "^auto$|%$"},
}


def render() -> str:
    schema = Config.model_json_schema()
    for (section, key), forms in _AS_WRITTEN.items():
        schema["$defs"][section]["properties"][key] = forms
    schema["properties"]["cors_origins"]["type"] = ["string", "array"]
    schema["$defs"]["ModelConfig"]["type"] = ["object", "string"]
    return json.dumps(schema, indent=2)


if __name__ == "__main__":
    print(render())
