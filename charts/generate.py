"""The chart's files that follow from fma-ray's config. `python -m charts.generate` writes them."""

import json
from pathlib import Path

from fma_ray.config import json_schema
from fma_ray.config.schema import OWNED_ENV
from fma_ray.engines.vllm.flags import OWNED_FLAGS

CHART = Path(__file__).with_name("fma-ray")

TEXT, SWITCH = {"type": "string"}, {"type": "boolean"}
TEXTS = {"type": "object", "additionalProperties": TEXT}
OBJECTS = {"type": "array", "items": {"type": "object"}}
_NUMBER = r"[0-9]+(\.[0-9]+)?"
_SIZE = rf"{_NUMBER} *[MGTmgt][iI]?[Bb]?"
_PERCENT = r"[0-9]{1,2}(\.[0-9]+)? *%"


def text(pattern):
    return {"type": "string", "pattern": f"^({pattern})$"}


def amount(pattern, **bounds):
    return text(pattern) | {"type": ["string", "number"], **bounds}


def count(least):
    return {"type": "integer", "minimum": least, "maximum": 10_000}


def section(**keys):
    return {"type": "object", "additionalProperties": False, "properties": keys}


def whole(**keys):
    """A section whose keys all have defaults, which a null would take away."""
    return section(**keys) | {"required": list(keys)}


QUANTITY = rf"{_NUMBER}[MGT]i?"
OBJECT_NAME = text(r"([a-z0-9]([a-z0-9.-]*[a-z0-9])?)?")
MODEL_NAME = {"pattern": "^[^-]", "maxLength": 256}
DURATION = amount(rf"{_NUMBER}|({_NUMBER} *(ms|s|m|h) *)+", minimum=0, maximum=7 * 24 * 3600)
ORIGIN = text(r"\*|[A-Za-z][\w+.-]*://(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:[0-9]+)?/?")
ENGINE = text(r"auto|vllm|torch|[A-Za-z_]\w*([.:][A-Za-z_]\w*)+")
# What the config's own validators check, and its JSON Schema leaves open.
STRICTER = {
    "ModelConfig": {
        "engine": ENGINE,
        "gpu": amount(
            rf"{_SIZE}|0?\.[0-9]+|[1-9][0-9]*(/[1-9][0-9]*)?|{_NUMBER} *%",
            minimum=0.001,
            anyOf=[{"maximum": 1}, {"multipleOf": 1}],
        ),
        # Helm reads `no` as false and `1.10` as 1.1, so those have to be quoted.
        "env": {
            "type": "object",
            "propertyNames": text(r"[A-Za-z_]\w*"),
            "additionalProperties": {"type": ["string", "integer"]},
        },
        "aliases": {"type": ["string", "array"], "items": TEXT | MODEL_NAME, **MODEL_NAME},
        **dict.fromkeys(("max_wait", "drain_timeout"), DURATION),
        "hang_timeout": DURATION | {"minimum": 0.1},
        "start_timeout": DURATION | {"exclusiveMinimum": 0},
        "idle_sleep": {"anyOf": [DURATION | {"exclusiveMinimum": 0}, {"const": "never"}]},
    },
    "Budgets": {
        "sleeper_gpu_memory": text(f"auto|{_PERCENT}"),
        **dict.fromkeys(("host_memory", "disk"), text(f"{_PERCENT}|{_SIZE}")),
    },
    "Launchers": {
        "gpus": amount(
            r"all|[1-9][0-9]*|0?\.[0-9]{1,4}",
            minimum=0.0001,
            anyOf=[{"maximum": 1}, {"multipleOf": 1}],
        ),
        "cpu_devices": {"type": "integer", "minimum": 0, "maximum": 1024},
    },
    "Autoscaling": dict.fromkeys(("idle_time", "cooldown"), DURATION),
    "Kubernetes": {"engine": ENGINE, "enabled": SWITCH, "admissionPolicy": SWITCH},
}
POD = {
    "cpu": {"type": "number", "exclusiveMinimum": 0},
    "memory": text(QUANTITY),
    "labels": TEXTS,
    "annotations": TEXTS,
    # The lists that the chart fills cannot be merged.
    "podSpec": {
        "type": "object",
        "properties": dict.fromkeys(("containers", "volumes", "readinessGates"), False),
    },
}
WORKERS = section(
    **POD,
    replicas=count(0),
    maxReplicas=count(1),
    gpus={"type": "number", "minimum": 0, "maximum": 64},
    borrowed=SWITCH,
    claimTemplate=OBJECT_NAME,
    sharedMemory=text(QUANTITY),
    image=TEXT,
    env=OBJECTS,
    volumes=OBJECTS,
    volumeMounts=OBJECTS,
)
OWN = {
    "image": whole(
        repository=text(r"(([a-z0-9.-]+:[0-9]+/)?[a-z0-9][a-z0-9._/-]*)?"),
        tag=text(r"(\w[\w.-]{0,120})?") | {"type": ["string", "integer"]},
        pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
        pullSecrets={"type": "array", "items": OBJECT_NAME},
    ),
    "workers": {
        "type": "object",
        "propertyNames": text(r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?"),
        "additionalProperties": WORKERS | {"type": ["object", "null"]},
    },
    "head": whole(**POD),
    "gateway": whole(**POD, replicas=count(1)),
    "service": whole(type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]}, annotations=TEXTS),
    "keys": whole(existingSecret=OBJECT_NAME, insecure=SWITCH),
    "huggingFace": whole(existingSecret=OBJECT_NAME),
    "cache": whole(
        existingClaim=OBJECT_NAME,
        size=text(f"({QUANTITY})?"),
        storageClass=OBJECT_NAME,
        accessMode={"enum": ["ReadWriteMany", "ReadWriteOnce"]},
    ),
    "redis": whole(
        address=text(r"((rediss?://)?([\w.-]+|\[[0-9a-f:]+\]):[0-9]+)?"), existingSecret=OBJECT_NAME
    ),
    "upgrade": whole(strategy={"enum": ["handOver", "overlap"]}, drainSeconds=count(0)),
    "networkPolicy": whole(enabled=SWITCH, clients=OBJECTS, operator={"type": "object"}),
    "monitoring": whole(podMonitor=SWITCH, alerts=SWITCH, dashboard=SWITCH, labels=TEXTS),
}


def values_schema():
    config = json.loads(json_schema.render())
    sections, keys = config["$defs"], config["properties"]
    for name, stricter in STRICTER.items():
        sections[name]["properties"] |= stricter
    sections["ModelConfig"]["type"].append("null")
    bridge = sections["Kubernetes"]
    del bridge["properties"]["namespace"], bridge["properties"]["kubeconfig"]
    bridge["required"] = ["enabled", "admissionPolicy"]
    keys["kubernetes"] = {"$ref": "#/$defs/Kubernetes"}
    keys["models"]["propertyNames"] = MODEL_NAME
    keys["cors_origins"] = ORIGIN | {"type": ["string", "array"], "items": ORIGIN}
    schema = whole(**keys, **OWN)
    # `helm upgrade --reuse-values` keeps the defaults of the old chart, which may lack it.
    schema["required"].remove("cors_origins")
    schema["properties"]["global"] = {"type": "object"}  # Helm adds it to a subchart's values.
    return json.dumps(schema | {"$defs": sections}, indent=1) + "\n"


def owned_names():
    lists = {"Flags": OWNED_FLAGS, "Variables": OWNED_ENV}
    return "{{/* Written by charts/generate.py. */}}\n" + "".join(
        '{{- define "fma.owned' + kind + '" }}' + " ".join(sorted(names)) + "{{ end }}\n"
        for kind, names in lists.items()
    )


FILES = {CHART / "values.schema.json": values_schema, CHART / "templates/_owned.tpl": owned_names}

if __name__ == "__main__":
    for path, render in FILES.items():
        path.write_text(render())
