"""A direct provider: the user's own server, in a Pod made from the requester and a patch."""

import copy
import json
import re
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache

import yaml

from fma_ray import ports
from fma_ray.config.yaml_document import Document, DocumentError
from fma_ray.protocol.bridge import ObservedEngine
from fma_ray.protocol.engine import DiscoveredEngine, EngineState
from fma_ray.protocol.shares import Share
from k8s_bridge import names, objects
from k8s_bridge.objects import Object, at
from k8s_bridge.rules import steps
from k8s_bridge.rules.facts import Facts
from k8s_bridge.rules.steps import Power, Render, Step

_GIVE_UP_S = 60.0  # On a server that fails to sleep or wake.
# Set by admission or the scheduler, or a second claim on the GPUs.
_NOT_COPIED = (
    "nodeName",
    "ephemeralContainers",
    "resourceClaims",
    "priority",
    "preemptionPolicy",
    "overhead",
)
_SHARING = re.compile(r"shared-gpu|^runai-gpu-group")  # What KAI's binder adds has these names.


def rendering(requester: Object) -> Render:
    """Raise ValueError for a patch that cannot be read."""
    patch = _patch(objects.annotations(requester)[names.PATCH], objects.node_of(requester))
    return Render(
        objects.uid(requester), "render", objects.name(requester), _base(requester), patch
    )


def new_pod(
    facts: Facts, requester: Object, patched: Object, gpus: tuple[str, ...], part: Fraction | None
) -> Object:
    """Raise ValueError if it cannot be made yet. Its engine's id is for the caller to add."""
    node, spec = objects.node_of(requester), copy.deepcopy(patched["spec"])
    if not (container := objects.main_container(spec)):
        raise ValueError(f"the patched Pod has no container called {names.CONTAINER}")
    if _control_port(container) is None:
        raise ValueError(f"{names.CONTAINER} needs an HTTP readiness probe, for its control port")
    own_labels = _base(requester)["metadata"]["labels"]
    if (
        at(requester, "metadata", "ownerReferences")
        and own_labels.items() <= objects.labels(patched).items()
    ):
        raise ValueError(
            "the patch should change a label, or the requester's owner would adopt the provider"
        )
    hostname = objects.labels(facts.nodes[node]).get("kubernetes.io/hostname", node)
    spec["nodeSelector"] = spec.get("nodeSelector", {}) | {"kubernetes.io/hostname": hostname}
    # This order makes CUDA's indices NVML's.
    own = {"CUDA_VISIBLE_DEVICES": _indices(facts, node, gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    env = [entry for entry in container.get("env", []) if entry["name"] not in own]
    container["env"] = env + [{"name": key, "value": value} for key, value in own.items()]
    for each in (*spec.get("initContainers", []), *spec["containers"]):
        for section in ("requests", "limits"):
            if each is container or at(each, "resources", section, names.GPU):
                each.setdefault("resources", {}).setdefault(section, {})[names.GPU] = "0"
    labels, annotations = (
        _theirs(given(patched)) for given in (objects.labels, objects.annotations)
    )
    nominal = objects.digest([labels, annotations, spec, gpus, node, str(part)], 32)
    # Not by generateName: a create that is repeated must not make a second Pod.
    prefix = f"{objects.name(requester)[:240].rstrip('.')}-dual-"
    metadata = {
        "name": prefix + objects.digest(objects.uid(requester), 5),
        "labels": labels | {names.SLEEPING: "false"},
        "annotations": annotations | {names.NOMINAL: nominal, names.ACCELERATORS: ",".join(gpus)},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def model_of(provider: Object) -> str:
    """The scheduler takes all the providers that are alike for engines of one model."""
    return f"server-patch/{objects.annotations(provider)[names.NOMINAL][:12]}"


def as_found(facts: Facts, provider: Object) -> DiscoveredEngine:
    last = facts.answers.get(objects.uid(provider), {}).get("power")
    if objects.is_going(provider):
        state = EngineState.STOPPING
    elif last and isinstance(last.question, Power):  # A call that failed has changed nothing.
        state = (
            EngineState.ASLEEP
            if last.question.asleep == (last.error is None)
            else EngineState.AWAKE
        )
    elif objects.labels(provider).get(names.SLEEPING) == "true":
        state = EngineState.ASLEEP
    else:
        state = EngineState.AWAKE if objects.is_ready(provider) else EngineState.STARTING
    gpus, engine = objects.gpus_of(provider), objects.labels(provider)[names.ENGINE]
    return DiscoveredEngine(
        engine=engine,
        model=model_of(provider),
        devices=gpus,
        state=state,
        share=Share(len(gpus), objects.part_of(provider)),
    )


def powering(provider: Object, *, asleep: bool) -> Power:
    port = _control_port(objects.main_container(provider["spec"]) or {}) or 0
    url = ports.http_url(objects.ip(provider), port)
    call = (objects.uid(provider), "power", objects.restarts(provider), "POST", url)
    return Power(*call, engine=objects.labels(provider)[names.ENGINE], asleep=asleep)


def is_broken(provider: Object) -> bool:
    return objects.restarts(provider) > 0 and not objects.is_ready(provider)


def drive(facts: Facts, provider: Object, engine: ObservedEngine | None) -> list[Step]:
    """Carry out what the scheduler has decided for it."""
    if engine is None:
        return []
    if engine.state is EngineState.STOPPING:
        return steps.delete(provider)
    asleep = engine.state in (EngineState.SLEEPING, EngineState.ASLEEP)
    if not objects.ip(provider):
        return steps.delete(provider) if asleep else []
    # The label comes off first, so that no crash leaves an awake server marked as asleep.
    marked = objects.labels(provider).get(names.SLEEPING) == "true"
    if not asleep and (
        marked or not (objects.is_ready(provider) or engine.state is EngineState.WAKING)
    ):
        return []
    call = powering(provider, asleep=asleep)
    answer = facts.answer(call)
    if answer and answer.failing_s >= _GIVE_UP_S:
        return steps.delete(provider)
    return [] if facts.done(call) else [call]


@lru_cache(maxsize=256)
def _patch(template: str, node: str) -> Object:
    def fill(action: re.Match[str]) -> str:
        fields = {".NodeName": node, ".LocalVolume": ""}
        if (field := action[1].strip()) not in fields:
            raise ValueError(
                f"{action[0][:60]} is not {{{{ .NodeName }}}} or {{{{ .LocalVolume }}}}"
            )
        return fields[field]

    text = re.sub(r"\{\{-?(.{0,200}?)-?\}\}", fill, template)
    try:
        Document.parse(text)  # For its limits, and its line numbers.
        patch = json.loads(json.dumps(yaml.safe_load(text), default=str, allow_nan=False))
    except DocumentError as error:
        raise ValueError(f"line {error.line}: {error}") from None
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ValueError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    except (LookupError, AttributeError):
        raise ValueError("not valid YAML: a value does not fit its !!tag") from None
    if not isinstance(patch, dict):
        raise ValueError("should be a mapping, with metadata or spec")
    return patch


def _base(requester: Object) -> Object:
    spec = {key: copy.deepcopy(v) for key, v in requester["spec"].items() if key not in _NOT_COPIED}
    dropped = {
        volume["name"]
        for volume in spec.get("volumes", [])
        if volume["name"].startswith("kube-api-access-") or _is_shared(volume, "configMap")
    }
    spec["volumes"] = [
        volume for volume in spec.get("volumes", []) if volume["name"] not in dropped
    ]
    for each in (*spec.get("initContainers", []), *spec["containers"]):
        each["volumeMounts"] = [m for m in each.get("volumeMounts", []) if m["name"] not in dropped]
        each["env"] = [
            e for e in each.get("env", []) if not _is_shared(e, "valueFrom", "configMapKeyRef")
        ]
        each["envFrom"] = [e for e in each.get("envFrom", []) if not _is_shared(e, "configMapRef")]
        each.get("resources", {}).pop("claims", None)
    labels = {k: v for k, v in _theirs(objects.labels(requester)).items() if not _SHARING.search(k)}
    return {"metadata": {"labels": labels}, "spec": spec}


def _is_shared(entry: Object, *path: str) -> bool:
    return bool(_SHARING.search(at(entry, *path, "name") or ""))


def _theirs(pairs: dict[str, str]) -> dict[str, str]:
    return {k: v for k, v in pairs.items() if not k.startswith((names.DUAL_PODS, names.OWN))}


def _control_port(container: Object) -> int | None:
    port = at(container, "readinessProbe", "httpGet", "port")
    named = {entry.get("name"): entry["containerPort"] for entry in container.get("ports", [])}
    return named.get(port) if isinstance(port, str) else port


def _indices(facts: Facts, node: str, gpus: tuple[str, ...]) -> str:
    known = {
        key: gpu.index for key in gpus if (gpu := facts.snapshot.gpus.get(key)) and gpu.node == node
    }
    with suppress(ValueError, AttributeError):
        mapped = json.loads(facts.gpu_map.get(node, "{}"))
        known = {key: index for key, index in mapped.items() if type(index) is int} | known
    if unknown := [key for key in gpus if key not in known]:
        source = f"the ConfigMap {names.GPU_MAP} nor a launcher"
        raise ValueError(f"neither {source} gives the index of {unknown[0]} on the node {node}")
    return ",".join(str(known[key]) for key in gpus)
