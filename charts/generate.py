"""Generates the chart's files that follow from fma-ray's code, so that the two cannot drift apart.

Run `python -m charts.generate` after changing the config's schema, the flags and variables that
fma-ray manages, or Serve's fast-path variables. A test fails while the files are out of date.
"""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

from fma_ray.cluster.serve_env import fast_path_env
from fma_ray.config import json_schema
from fma_ray.config.model_schema import OWNED_ENV
from fma_ray.config.presets import REFUSED_FIELDS
from fma_ray.engines.driver_registry import BUILT_IN
from fma_ray.engines.vllm.flags import OWNED_FLAGS

Schema = dict[str, Any]

CHART = Path(__file__).with_name("fma-ray")
GATEWAY_PORT = 8000

STRING: Schema = {"type": "string"}
BOOLEAN: Schema = {"type": "boolean"}
STRING_MAP = {"type": "object", "additionalProperties": STRING}
OBJECT_LIST = {"type": "array", "items": {"type": "object"}}
NUMBER = r"[0-9]+(\.[0-9]+)?"
SIZE = rf"{NUMBER} *[MGTmgt][iI]?[Bb]?"
PERCENT = r"[0-9]{1,2}(\.[0-9]+)? *%"


def string_matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^({pattern})$"}


def number_or_string(pattern: str, **bounds: object) -> Schema:
    """Accept a number within `bounds`, or a string that matches `pattern`."""
    return string_matching(pattern) | {"type": ["string", "number"], **bounds}


def count_from(minimum: int) -> Schema:
    return {"type": "integer", "minimum": minimum, "maximum": 10_000}


def section(**keys: object) -> Schema:
    """Accept a mapping that has no keys but these."""
    return {"type": "object", "additionalProperties": False, "properties": keys}


def required_section(**keys: object) -> Schema:
    """Require every key. Each has a default in values.yaml, which a user's null would remove."""
    return section(**keys) | {"required": list(keys)}


QUANTITY = rf"{NUMBER}[MGT]i?"
OBJECT_NAME = string_matching(r"([a-z0-9]([a-z0-9.-]*[a-z0-9])?)?")
MODEL_NAME = {"pattern": "^[^-]", "maxLength": 256}
ANY_DURATION = number_or_string(rf"{NUMBER}|({NUMBER} *(ms|s|m|h|d) *)+", minimum=0)
DURATION = ANY_DURATION | {"maximum": 7 * 24 * 3600}
ORIGIN = string_matching(r"\*|[A-Za-z][\w+.-]*://(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:[0-9]+)?/?")
ENGINE = string_matching("|".join(["auto", *BUILT_IN, r"[A-Za-z_]\w*([.:][A-Za-z_]\w*)+"]))
# The config checks these in validators, which its own JSON Schema does not show. With them here,
# Helm refuses a bad value before anything is installed.
EXTRA_CONSTRAINTS: dict[str, Schema] = {
    "ModelConfig": {
        "engine": ENGINE,
        "health": string_matching("none|/[!-~]*"),
        "gpu": number_or_string(
            rf"auto|{SIZE}|0?\.[0-9]+|[1-9][0-9]*(/[1-9][0-9]*)?|{NUMBER} *%",
            minimum=0.001,
            anyOf=[{"maximum": 1}, {"multipleOf": 1}],
        ),
        # Helm reads `no` as false and `1.10` as 1.1, so those have to be quoted.
        "env": {
            "type": "object",
            "propertyNames": string_matching(r"[A-Za-z_]\w*"),
            "additionalProperties": {"type": ["string", "integer"]},
        },
        "aliases": {"type": ["string", "array"], "items": STRING | MODEL_NAME, **MODEL_NAME},
        "adapters": {
            "type": "object",
            "propertyNames": MODEL_NAME,
            "additionalProperties": STRING | {"minLength": 1},
        },
        "presets": {
            "type": "object",
            "propertyNames": MODEL_NAME,
            "additionalProperties": {
                "type": ["object", "null"],
                "properties": dict.fromkeys(REFUSED_FIELDS, False),
            },
        },
        "max_wait": DURATION,
        "drain_timeout": {"anyOf": [DURATION, {"const": "never"}]},
        "hang_timeout": DURATION | {"minimum": 0.1},
        "start_timeout": DURATION | {"exclusiveMinimum": 0},
        "idle_sleep": {"anyOf": [DURATION | {"exclusiveMinimum": 0}, {"const": "never"}]},
    },
    "Budgets": {
        "sleeper_gpu_memory": string_matching(f"auto|{PERCENT}"),
        **dict.fromkeys(("host_memory", "disk"), string_matching(f"{PERCENT}|{SIZE}")),
    },
    "Launchers": {
        "gpus": number_or_string(
            r"all|[1-9][0-9]*|0?\.[0-9]{1,4}",
            minimum=0.0001,
            anyOf=[{"maximum": 1}, {"multipleOf": 1}],
        ),
        "cpu_devices": {"type": "integer", "minimum": 0, "maximum": 1024},
    },
    "Autoscaling": dict.fromkeys(("idle_time", "cooldown"), DURATION),
    "RequestLog": {
        "max_age": {"anyOf": [ANY_DURATION | {"exclusiveMinimum": 0}, {"const": "never"}]},
        **dict.fromkeys(("max_size", "json_lines_size"), string_matching(SIZE)),
    },
    "Kubernetes": {
        "lease_duration": DURATION | {"minimum": 5},
        "engine": ENGINE,
        "enabled": BOOLEAN,
        "admissionPolicy": BOOLEAN,
    },
}
POD_KEYS: Schema = {
    "cpu": {"type": "number", "exclusiveMinimum": 0},
    "memory": string_matching(QUANTITY),
    "labels": STRING_MAP,
    "annotations": STRING_MAP,
    # The chart fills the first two, and a merge would replace them. A readiness gate that nothing
    # sets would keep the Pod's gateway out of the Service.
    "podSpec": {
        "type": "object",
        "properties": dict.fromkeys(("containers", "volumes", "readinessGates"), False),
    },
}
WORKER_GROUP = section(
    **POD_KEYS,
    replicas=count_from(0),
    maxReplicas=count_from(1),
    gpus=number_or_string(r"0\.[0-9]+", minimum=0, maximum=64),  # `--set` makes 0.5 a string.
    borrowed=BOOLEAN,
    claimTemplate=OBJECT_NAME,
    sharedMemory=string_matching(QUANTITY),
    image=STRING,
    env=OBJECT_LIST,
    volumes=OBJECT_LIST,
    volumeMounts=OBJECT_LIST,
)
VOLUME_KEYS = {
    "existingClaim": OBJECT_NAME,
    "size": string_matching(f"({QUANTITY})?"),
    "storageClass": OBJECT_NAME,
    # Two heads use the volume during an upgrade, so ReadWriteOncePod would block it.
    "accessMode": {"enum": ["ReadWriteMany", "ReadWriteOnce"]},
}
# These keys belong to the chart alone, and are not in fma-ray's config.
CHART_KEYS = {
    "image": required_section(
        repository=string_matching(r"(([a-z0-9.-]+:[0-9]+/)?[a-z0-9][a-z0-9._/-]*)?"),
        tag=string_matching(r"(\w[\w.-]{0,120})?") | {"type": ["string", "integer"]},
        pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
        pullSecrets={"type": "array", "items": OBJECT_NAME},
    ),
    "workers": {
        "type": "object",
        "propertyNames": string_matching(r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?"),
        "additionalProperties": WORKER_GROUP | {"type": ["object", "null"]},
    },
    "head": required_section(**POD_KEYS),
    "gateway": required_section(**POD_KEYS, replicas=count_from(1)),
    "service": required_section(
        type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
        annotations=STRING_MAP,
        admissionPolicy=BOOLEAN,
    ),
    "keys": required_section(existingSecret=OBJECT_NAME, insecure=BOOLEAN),
    "huggingFace": required_section(existingSecret=OBJECT_NAME),
    "cache": required_section(**VOLUME_KEYS),
    "state": section(**VOLUME_KEYS),
    "redis": required_section(
        address=string_matching(r"((rediss?://)?([\w.-]+|\[[0-9a-f:]+\]):[0-9]+)?"),
        existingSecret=OBJECT_NAME,
    ),
    "autoscaler": section(cpu=POD_KEYS["cpu"], memory=POD_KEYS["memory"]),
    "serviceAccount": section(name=OBJECT_NAME),
    "upgrade": required_section(
        strategy={"enum": ["handOver", "overlap"]},
        drainSeconds={"anyOf": [count_from(0), {"const": "auto"}]},
        waitSeconds=count_from(0),
        attempt=count_from(0),
    ),
    "drain": section(graceSeconds={"type": "integer", "minimum": 10, "maximum": 24 * 3600}),
    # A budget that allows no eviction would make every drain hang.
    "disruptionBudget": section(enabled=BOOLEAN, maxUnavailable=count_from(1)),
    "networkPolicy": required_section(
        enabled=BOOLEAN,
        clients=OBJECT_LIST,
        providerClients=OBJECT_LIST,
        operator={"type": "object"},
    ),
    "monitoring": required_section(
        podMonitor=BOOLEAN, keyNames=BOOLEAN, alerts=BOOLEAN, dashboard=BOOLEAN, labels=STRING_MAP
    ),
}
# Release 0.1.0 lacks these keys, and `helm upgrade --reuse-values` keeps the old chart's defaults.
NEWER_KEYS = (
    "cors_origins",
    "request_log",
    "state",
    "autoscaler",
    "serviceAccount",
    "drain",
    "disruptionBudget",
    "service.admissionPolicy",
    "upgrade.waitSeconds",
    "upgrade.attempt",
    "networkPolicy.providerClients",
    "monitoring.keyNames",
)


def values_schema() -> str:
    """Return values.schema.json, which has the config's keys and the chart's own."""
    config = json.loads(json_schema.render())
    sections = config["$defs"]
    keys = config["properties"]
    for name, constraints in EXTRA_CONSTRAINTS.items():
        sections[name]["properties"] |= constraints
    sections["ModelConfig"]["type"].append("null")  # A null removes a model.
    bridge = sections["Kubernetes"]
    # Under the chart, the bridge always uses the release's namespace and service account.
    del bridge["properties"]["namespace"]
    del bridge["properties"]["kubeconfig"]
    bridge["required"] = ["enabled", "admissionPolicy"]
    keys["kubernetes"] = {"$ref": "#/$defs/Kubernetes"}
    keys["models"]["propertyNames"] = MODEL_NAME
    keys["cors_origins"] = ORIGIN | {"type": ["string", "array"], "items": ORIGIN}
    schema = required_section(**keys, **deepcopy(CHART_KEYS))
    for path in NEWER_KEYS:
        parent, _, key = path.rpartition(".")
        (schema["properties"][parent] if parent else schema)["required"].remove(key)
    schema["properties"]["global"] = {"type": "object"}  # Helm adds it to a subchart's values.
    return json.dumps(schema | {"$defs": sections}, indent=1) + "\n"


def named_templates() -> str:
    """Return the named templates that hold what the chart has to know about fma-ray's code."""
    serve_env = [
        f'- {{name: {variable}, value: "{value}"}}'
        for variable, value in fast_path_env(GATEWAY_PORT).items()
    ]
    templates = {
        "fma.ownedFlags": " ".join(sorted(OWNED_FLAGS)),
        "fma.ownedVariables": " ".join(sorted(OWNED_ENV)),
        "fma.serveEnv": "\n".join(serve_env),
    }
    lines = ["{{/* Do not edit this file. `python -m charts.generate` writes it. */}}"]
    for name, body in templates.items():
        lines += ["", '{{- define "' + name + '" -}}', body, "{{- end }}"]
    return "\n".join(lines) + "\n"


FILES = {
    CHART / "values.schema.json": values_schema,
    CHART / "templates/_generated.tpl": named_templates,
}

if __name__ == "__main__":
    for path, generate in FILES.items():
        path.write_text(generate())
