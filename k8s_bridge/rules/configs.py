"""Turns an InferenceServerConfig, together with its LauncherConfig, into a model.

Parsing never raises. Each problem becomes a line for the object's status, which names the field as
the user wrote it.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Any

from pydantic import ValidationError

from fma_ray.config.declared import DeclaredModel
from fma_ray.config.model_schema import OWNED_ENV, USER_INPUT
from fma_ray.config.names import check_unique, targets, unknown_parents
from fma_ray.config.problems import problems_in
from fma_ray.config.values import CrossKeyError
from fma_ray.config.yaml_document import dotted
from fma_ray.engines.driver_registry import VLLM
from k8s_bridge import names, roles
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object, at, list_at
from k8s_bridge.rules import model_keys, server_options

# Kubernetes' syntax for a label's value, and for the key of a label or an annotation.
_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_LABEL_VALUE = re.compile(f"({_NAME})?")
_METADATA_KEY = re.compile(rf"((?=.{{1,253}}/){_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_NAME}")
_RESERVED_PREFIX = re.compile(r"(.*\.)?(kubernetes\.io|k8s\.io|dual-pods\.llm-d\.ai)/|fma-ray/")

# The field of an InferenceServerConfig from which each field of a model comes.
_SOURCE_FIELDS = {
    "gpu": "options",
    "args": "options",
    "env": "env_vars",
    "aliases": "options",
    "model": "options",
}

# These parts of a LauncherConfig's Pod only run llm-d's launcher. A worker has its own, and would
# not start with most of these, so the status does not ask for them to be moved.
_LAUNCHERS_POD_FIELDS = {
    *("containers", "imagePullSecrets", "restartPolicy", "runtimeClassName", "securityContext"),
    *("serviceAccountName", "automountServiceAccountToken", "terminationGracePeriodSeconds"),
}
_LAUNCHERS_CONTAINER_FIELDS = {
    *("name", "env", "image", "imagePullPolicy", "command", "args", "workingDir", "ports"),
    *("startupProbe", "readinessProbe", "livenessProbe", "lifecycle", "securityContext"),
}
_LAUNCHERS_SIDECAR = "state-change-reflector"
# llm-d's examples point these at /tmp, only because its launcher has nowhere else to write.
_CACHE_VARIABLES = {
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"),
    *("VLLM_CACHE_ROOT", "XDG_CACHE_HOME"),
}


@dataclass(frozen=True, kw_only=True)
class ParsedLauncherConfig:
    """What fma-ray uses of a LauncherConfig.

    Launchers are Ray actors rather than Pods, so most of its Pod template does not apply.
    """

    env: dict[str, str] = field(default_factory=dict)  # For the engines.
    labels: dict[str, str] = field(default_factory=dict)  # For the providers.
    annotations: dict[str, str] = field(default_factory=dict)  # For the providers.
    max_instances: int | None = None
    errors: list[str] = field(default_factory=list)  # The config is used in spite of these.


@dataclass(frozen=True, kw_only=True)
class ParsedServerConfig:
    """An InferenceServerConfig as a model or, if it is invalid, as a list of errors."""

    model: DeclaredModel | None = None
    errors: list[str] = field(default_factory=list)
    launcher_config: ParsedLauncherConfig = field(default_factory=ParsedLauncherConfig)
    listed_targets: str = ""  # For its providers: the names that its engine cannot resolve itself.


def parse_launcher_config(config: Object) -> ParsedLauncherConfig:
    """Parse a LauncherConfig. No schema checks its Pod template, so that may have any shape."""
    template = at(config, "spec", "podTemplate")
    pod_spec = _as_mapping(at(template, "spec"))
    env = {
        str(entry.get("name")): str(entry.get("value", ""))
        for entry in _env_entries(pod_spec)
        if "valueFrom" not in entry and not _overrides_owned(entry.get("name"), entry.get("value"))
    }
    errors = []
    if ignored := _ignored_fields(pod_spec, literal_variables=env):
        errors.append(
            f"Not applied from podTemplate: {', '.join(ignored)}. "
            "Engines run in Ray's workers, so move these to the worker group, "
            "or delete them here if engines do not need them."
        )
    metadata = {}
    for section in ("labels", "annotations"):
        entries = _as_mapping(at(template, "metadata", section))
        problems = _metadata_problems(f"podTemplate.metadata.{section}", entries)
        metadata[section] = {key: value for key, value in entries.items() if key not in problems}
        errors += problems.values()
    return ParsedLauncherConfig(
        env=_without_owned(_without_scratch_caches(env)),
        labels=metadata["labels"],
        annotations=metadata["annotations"],
        max_instances=_max_instances(config.get("spec") or {}),
        errors=errors,
    )


def parse(
    config: Object,
    launcher_configs: Mapping[str, ParsedLauncherConfig],
    engine: str,
    taken_names: Collection[str],
) -> ParsedServerConfig:
    """Parse an InferenceServerConfig. `taken_names` are the model names in the config file."""
    name = objects.name(config)
    server = config["spec"]["modelServerConfig"]
    launcher_config_name = config["spec"].get("launcherConfigName", "")
    errors: list[str] = []
    for section in ("labels", "annotations"):
        errors += _metadata_problems(section, server.get(section) or {}).values()
    for variable, value in (server.get("env_vars") or {}).items():
        if _overrides_owned(variable, value):
            errors.append(f"env_vars.{variable}: is set by fma-ray, so remove it")
    if name in taken_names:
        errors.append(f"fma-ray's own config already has a model called {name}; rename one of them")
    if launcher_config_name and launcher_config_name not in launcher_configs:
        errors.append(f"launcherConfigName: there is no LauncherConfig {launcher_config_name!r}")
    launcher_config = launcher_configs.get(launcher_config_name) or ParsedLauncherConfig()
    try:
        keys = model_keys.parse(objects.annotations(config).get(names.MODEL_CONFIG, ""))
    except ValueError as error:
        return ParsedServerConfig(errors=[*errors, f"{names.MODEL_CONFIG}: {error}"])
    try:
        model = _declare_model(config, launcher_config, engine, keys)
        errors += _name_problems(name, model)
    except ValidationError as error:
        errors += [_name_source_field(problem.message, keys) for problem in problems_in(error)]
    except ValueError as error:
        errors.append(f"options: {error}")
    if errors:
        return ParsedServerConfig(errors=errors)
    return ParsedServerConfig(
        model=model, launcher_config=launcher_config, listed_targets=_list_targets(name, model)
    )


def _declare_model(
    config: Object, launcher_config: ParsedLauncherConfig, engine: str, keys: Mapping[str, Any]
) -> DeclaredModel:
    """Build the model. `keys` are from its annotation, and take precedence."""
    server = config["spec"]["modelServerConfig"]
    has_command = bool(keys.get("command"))
    engine = str(keys.get("engine", "auto" if has_command else engine))
    options = server_options.parse(
        server.get("options") or "", server["port"], engine=engine, has_command=has_command
    )
    fields = {
        "model": options.model,
        "engine": engine,
        "args": options.args,
        "gpu": options.gpu,
        "env": launcher_config.env | _without_owned(server.get("env_vars") or {}),
        "aliases": [name for name in options.served_names if name != objects.name(config)],
        "port": server["port"],
        "launcher_config": config["spec"].get("launcherConfigName", ""),
        "launcher_config_limit": launcher_config.max_instances,
        "labels": server.get("labels") or {},
        "annotations": server.get("annotations") or {},
    }
    return DeclaredModel.model_validate({**fields, **keys}, context=USER_INPUT)


def _list_targets(name: str, model: DeclaredModel) -> str:
    """Return the JSON of a model's adapters and presets, for its providers.

    Providers outlive an upgrade, and refuse a field that their release's `Target` lacks.
    """
    found = targets({name: model})
    return json.dumps({each: asdict(found[each]) for each in (*model.adapters, *model.presets)})


def _name_problems(name: str, model: DeclaredModel) -> list[str]:
    """Return the mistakes in the names of a model's adapters and presets."""
    problems = list(unknown_parents({name: model}))
    try:
        check_unique({name: model})
    except CrossKeyError as error:
        problems.append((error.path, str(error)))
    return [f"{names.MODEL_CONFIG}: {dotted(path[2:])}: {reason}" for path, reason in problems]


def _name_source_field(message: str, annotated_keys: Collection[str]) -> str:
    """Replace the model's field at the start of a message with the field that the user wrote."""
    key = re.split(r"[:.\[]", message)[0]
    if key in annotated_keys:
        return f"{names.MODEL_CONFIG}: {message}"
    return _SOURCE_FIELDS.get(key, key) + message.removeprefix(key)


def _max_instances(spec: Object) -> int | None:
    if spec.get("maxInstances"):
        return int(spec["maxInstances"])
    max_sleeping = spec.get("maxSleepingInstances")
    return None if max_sleeping is None else max_sleeping + 1


def _env_entries(pod_spec: Object) -> list[Object]:
    return [_as_mapping(entry) for entry in list_at(roles.main_container(pod_spec), "env")]


def _ignored_fields(pod_spec: Object, literal_variables: Collection[str]) -> list[str]:
    """Name what has no effect in a LauncherConfig's Pod spec, and engines may need."""
    main_container = roles.main_container(pod_spec) or {}
    ignored = [f"spec.{key}" for key in pod_spec if key not in _LAUNCHERS_POD_FIELDS]
    for container in list_at(pod_spec, "containers"):
        if container is not main_container and at(container, "name") != _LAUNCHERS_SIDECAR:
            ignored.append(f"the container {at(container, 'name')}")
    for key in main_container:
        if key not in _LAUNCHERS_CONTAINER_FIELDS and main_container[key]:
            ignored.append(f"{names.CONTAINER}'s {key}")
    for entry in _env_entries(pod_spec):
        if str(entry.get("name")) not in literal_variables:
            ignored.append(f"the variable {entry.get('name')}")
    return ignored


def _overrides_owned(variable: object, value: object) -> bool:
    """Return whether fma-ray sets this variable to something else. The same value is harmless."""
    return str(variable) in OWNED_ENV and VLLM.owned_env.get(str(variable)) != value


def _without_owned(env: Mapping[str, str]) -> dict[str, str]:
    return {variable: value for variable, value in env.items() if variable not in OWNED_ENV}


def _without_scratch_caches(env: Mapping[str, str]) -> dict[str, str]:
    """Drop the variables that would move a cache from the worker's volume to /tmp."""
    return {
        variable: value
        for variable, value in env.items()
        if not (variable in _CACHE_VARIABLES and PurePosixPath(value).is_relative_to("/tmp"))
    }


def _metadata_problems(section: str, entries: Mapping[str, object]) -> dict[str, str]:
    """Return an error for each label or annotation that a provider cannot have, by its key."""
    is_label = section.endswith("labels")
    problems = {}
    for key, value in entries.items():
        if not _METADATA_KEY.fullmatch(key):
            problems[key] = f"{section}: {key[:80]!r} is not a valid key"
        elif _RESERVED_PREFIX.match(key) and not key.startswith("app.kubernetes.io/"):
            problems[key] = f"{section}: the prefix of {key} is reserved"
        elif not isinstance(value, str) or (is_label and not _LABEL_VALUE.fullmatch(value)):
            problems[key] = f"{section}.{key}: {str(value)[:80]!r} is not a valid value"
    return problems


def _as_mapping(value: object) -> Object:
    return value if isinstance(value, dict) else {}
