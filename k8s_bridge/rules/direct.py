"""Builds the Pod of a direct provider, which runs the user's own server.

The Pod is a copy of the requester with the requester's server patch applied. It requests no GPU,
because the requester already holds them. It is pinned to the requester's node, and reaches the
requester's GPUs through CUDA_VISIBLE_DEVICES.
"""

import copy
import json
import re
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache

import yaml

from fma_ray.config.yaml_document import Document, DocumentError
from k8s_bridge import names, roles
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object, at
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import DryRunPatch

# Admission or the scheduler sets these fields, or they would request the GPUs a second time.
_SPEC_FIELDS_NOT_COPIED = (
    "nodeName",
    "ephemeralContainers",
    "resourceClaims",
    "priority",
    "preemptionPolicy",
    "overhead",
    # KAI's admission can hide all GPUs from a Pod of its scheduler that requests none.
    "schedulerName",
)
# KAI's binder adds ConfigMaps and labels with such names to a Pod that shares a GPU.
_ADDED_BY_KAI = re.compile(r"shared-gpu|^runai-gpu-group")
# An action of a Go template, such as {{ .NodeName }}.
_TEMPLATE_ACTION = re.compile(r"\{\{-?(.{0,200}?)-?\}\}")
_HOSTNAME_LABEL = "kubernetes.io/hostname"


def dry_run_patch(requester: Object) -> DryRunPatch:
    """Return the step that applies a requester's server patch. Raise ValueError if unreadable."""
    patch = _parse_patch(objects.annotations(requester)[names.PATCH], objects.node_of(requester))
    return DryRunPatch(
        pod_uid=objects.uid(requester),
        owner=objects.reference(requester),
        template=_template_from(requester),
        patch=patch,
    )


def new_pod(
    view: ClusterView,
    requester: Object,
    patched: Object,
    gpus: tuple[str, ...],
    fraction: Fraction | None,
) -> Object:
    """Return the provider Pod for a patched template, or raise ValueError with what is wrong.

    The caller adds the engine's id and the binding.
    """
    node = objects.node_of(requester)
    spec = copy.deepcopy(patched["spec"])
    container = roles.main_container(spec)
    if not container:
        raise ValueError(f"the patched Pod has no container called {names.CONTAINER}")
    if control_port(container) is None:
        raise ValueError(
            f"{names.CONTAINER} needs an HTTP readiness probe, "
            "because the bridge puts it to sleep and wakes it on that probe's port"
        )
    _check_not_adoptable(requester, patched)

    hostname = objects.labels(view.nodes[node]).get(_HOSTNAME_LABEL, node)
    spec["nodeSelector"] = spec.get("nodeSelector", {}) | {_HOSTNAME_LABEL: hostname}
    _use_requesters_gpus(spec, container, _gpu_indices(view, node, gpus))
    labels = _without_bridge_keys(objects.labels(patched))
    annotations = _without_bridge_keys(objects.annotations(patched))
    nominal = objects.digest([labels, annotations, spec, gpus, node, str(fraction)], 32)
    # The name is fixed rather than generated, so that a repeated create cannot make a second Pod.
    prefix = objects.name(requester)[:240].rstrip(".")
    metadata = {
        "name": f"{prefix}-dual-{objects.digest(objects.uid(requester), 5)}",
        "labels": labels | {names.SLEEPING: "false"},
        "annotations": annotations | {names.NOMINAL: nominal, names.ACCELERATORS: ",".join(gpus)},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def model_name(provider: Object) -> str:
    """Return the scheduler's name for a direct provider's model.

    Interchangeable providers get the same name, so a new requester can wake one that is asleep.
    """
    return f"server-patch/{objects.annotations(provider)[names.NOMINAL][:12]}"


def control_port(container: Object) -> int | None:
    """Return the port of the server's sleep and wake routes, which is its readiness probe's."""
    port: int | str | None = at(container, "readinessProbe", "httpGet", "port")
    if isinstance(port, str):
        by_name = {each.get("name"): each["containerPort"] for each in container.get("ports", [])}
        return by_name.get(port)
    return port


@lru_cache(maxsize=256)
def _parse_patch(template: str, node: str) -> Object:
    """Fill in a server patch's template actions, and parse it as YAML."""
    values = {".NodeName": node, ".LocalVolume": ""}

    def fill_in(action: re.Match[str]) -> str:
        variable = action[1].strip()
        if variable not in values:
            raise ValueError(action[0][:60] + " is not {{ .NodeName }} or {{ .LocalVolume }}")
        return values[variable]

    text = _TEMPLATE_ACTION.sub(fill_in, template)
    try:
        Document.parse(text)  # This enforces the config's limits, and gives errors a line number.
        # The round trip leaves only what JSON can hold: a date, for example, becomes a string.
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


def _template_from(requester: Object) -> Object:
    """Return the requester as a Pod template, without what the cluster has added to it."""
    spec = {
        key: copy.deepcopy(value)
        for key, value in requester["spec"].items()
        if key not in _SPEC_FIELDS_NOT_COPIED
    }
    volumes = spec.get("volumes", [])
    dropped = {
        volume["name"]
        for volume in volumes
        if volume["name"].startswith("kube-api-access-") or _refers_to_kai(volume, "configMap")
    }
    spec["volumes"] = [volume for volume in volumes if volume["name"] not in dropped]
    for container in objects.all_containers(spec):
        container["volumeMounts"] = [
            mount for mount in container.get("volumeMounts", []) if mount["name"] not in dropped
        ]
        container["env"] = [
            entry
            for entry in container.get("env", [])
            if not _refers_to_kai(entry, "valueFrom", "configMapKeyRef")
            and not (container["name"] == names.CONTAINER and _hides_gpus(entry))
        ]
        container["envFrom"] = [
            entry
            for entry in container.get("envFrom", [])
            if not _refers_to_kai(entry, "configMapRef")
        ]
        container.get("resources", {}).pop("claims", None)
    return {"metadata": {"labels": _users_labels(requester)}, "spec": spec}


def _refers_to_kai(entry: Object, *path: str) -> bool:
    """Return whether the ConfigMap reference at `path` names one that KAI's binder made."""
    return bool(_ADDED_BY_KAI.search(at(entry, *path, "name") or ""))


def _hides_gpus(env_entry: Object) -> bool:
    """Return whether a variable hides some GPUs, so that the node's indices would not apply."""
    return env_entry["name"] == names.VISIBLE_GPUS and env_entry.get("value") != "all"


def _users_labels(requester: Object) -> dict[str, str]:
    labels = _without_bridge_keys(objects.labels(requester))
    return {key: value for key, value in labels.items() if not _ADDED_BY_KAI.search(key)}


def _without_bridge_keys(metadata: dict[str, str]) -> dict[str, str]:
    prefixes = (names.LLM_D_PREFIX, names.FMA_RAY_PREFIX)
    return {key: value for key, value in metadata.items() if not key.startswith(prefixes)}


def _check_not_adoptable(requester: Object, patched: Object) -> None:
    """Raise ValueError if the requester's ReplicaSet, or other owner, would select the provider."""
    has_owner = at(requester, "metadata", "ownerReferences")
    if has_owner and _users_labels(requester).items() <= objects.labels(patched).items():
        raise ValueError(
            "the patch should change a label, or the requester's owner would adopt the provider"
        )


def _use_requesters_gpus(spec: Object, main_container: Object, indices: list[int]) -> None:
    """Point the main container at the GPUs with these indices, and make the Pod request none."""
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, indices)),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # With this order, CUDA's indices are NVML's.
    }
    env = [entry for entry in main_container.get("env", []) if entry["name"] not in variables]
    env += [{"name": name, "value": value} for name, value in variables.items()]
    main_container["env"] = env
    for container in objects.all_containers(spec):
        for section in ("requests", "limits"):
            if container is main_container or at(container, "resources", section, names.GPU):
                container.setdefault("resources", {}).setdefault(section, {})[names.GPU] = "0"


def _gpu_indices(view: ClusterView, node: str, gpus: tuple[str, ...]) -> list[int]:
    """Look up each GPU's index, from the node's launcher or else from the gpu-map ConfigMap."""
    indices: dict[str, int] = {}
    with suppress(ValueError, AttributeError):  # An entry that is no JSON object counts as empty.
        mapped = json.loads(view.gpu_map.get(node, "{}"))
        indices = {uuid: index for uuid, index in mapped.items() if type(index) is int}
    for uuid in gpus:
        gpu = view.observed.gpus.get(uuid)
        if gpu and gpu.node == node:
            indices[uuid] = gpu.index
        elif uuid not in indices:
            raise ValueError(
                f"neither the ConfigMap {names.GPU_MAP} nor a launcher gives the index of {uuid} "
                f"on the node {node}; add it to the ConfigMap"
            )
    return [indices[uuid] for uuid in gpus]
