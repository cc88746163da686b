"""Generates the config's JSON Schema, which editors use for completion.

`python -m fma_ray.config.json_schema` prints it, and configs/schema.json is a copy of that output.
The Helm chart's schema is built from it too.
"""

import json

from fma_ray.config.schema import Config

_SCALAR = {"type": ["string", "number", "boolean"]}
# These keys' validators accept more forms than their Python types show. By section and key, this
# table gives the forms that people may write.
_ACCEPTED_FORMS: dict[tuple[str, str], dict[str, object]] = {
    ("ModelConfig", "args"): {"type": ["string", "array"], "items": _SCALAR},
    ("ModelConfig", "command"): {"type": ["string", "array"], "items": _SCALAR},
    ("ModelConfig", "aliases"): {"type": ["string", "array"], "items": _SCALAR},
    ("ModelConfig", "env"): {"type": "object", "additionalProperties": _SCALAR},
    # A preset without defaults may be left empty.
    ("ModelConfig", "presets"): {
        "type": "object",
        "additionalProperties": {"type": ["object", "null"]},
    },
    ("ModelConfig", "gpu"): {"type": ["string", "number"], "default": "auto"},
    ("ModelConfig", "model"): {"type": "string", "minLength": 1},
    # YAML reads an unquoted `off` as false.
    ("Kubernetes", "fraction_annotations"): {"enum": ["off", "plain", "cdi", False]},
    ("Budgets", "sleeper_gpu_memory"): {"type": "string", "pattern": "^auto$|%$"},
}


def render() -> str:
    """Return the schema as JSON text."""
    schema = Config.model_json_schema()
    for (section, key), forms in _ACCEPTED_FORMS.items():
        schema["$defs"][section]["properties"][key] = forms
    # A single origin needs no list, and a model may be only its hub name or path.
    schema["properties"]["cors_origins"]["type"] = ["string", "array"]
    model = schema["$defs"]["ModelConfig"]
    model["type"] = ["object", "string"]
    # Only a command may do without `model`.
    model |= {"if": {"required": ["command"]}, "else": {"required": model.pop("required")}}
    return json.dumps(schema, indent=2)


if __name__ == "__main__":
    print(render())
