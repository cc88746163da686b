"""An InferenceServerConfig, with its LauncherConfig, as a model."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pydantic import ValidationError

from fma_ray.cli_flags import flag_name, flag_value
from fma_ray.config import shell_words, vllm_args
from fma_ray.config.declared import DeclaredModel
from fma_ray.config.loader import explain
from fma_ray.config.schema import OWNED_ENV
from fma_ray.engines.registry import VLLM
from fma_ray.engines.vllm import flags as vllm_flags
from k8s_bridge import names, objects
from k8s_bridge.objects import Object, at

_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_PART = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_KEY = re.compile(rf"((?=.{{1,253}}/){_PART}(\.{_PART})*/)?{_WORD}")
_RESERVED = re.compile(r"(.*\.)?(kubernetes\.io|k8s\.io|dual-pods\.llm-d\.ai)/|fma-ray/")
_AS_WRITTEN = {
    "gpu": "options",
    "args": "options",
    "env": "env_vars",
    "aliases": "options",
    "model": "options",
}


@dataclass(frozen=True)
class Launcher:
    """The parts of a LauncherConfig that apply here."""

    env: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    max_instances: int | None = None
    errors: list[str] = field(default_factory=list)  # None of them keeps it from being used.


@dataclass(frozen=True)
class Parsed:
    model: DeclaredModel | None
    errors: list[str]
    launcher: Launcher = field(default_factory=Launcher)


def launcher(config: Object) -> Launcher:
    spec, template = config.get("spec") or {}, at(config, "spec", "podTemplate")
    pod = _mapping(at(template, "spec"))
    container = objects.main_container(pod) or {}
    given = [_mapping(entry) for entry in objects.each(container, "env")]
    env = {
        str(entry.get("name")): str(entry.get("value", ""))
        for entry in given
        if "valueFrom" not in entry and not _overrides(entry.get("name"), entry.get("value"))
    }
    unused = [f"spec.{key}" for key in pod if key != "containers"]
    unused += [
        f"the container {at(c, 'name')}"
        for c in objects.each(pod, "containers")
        if c is not container
    ]
    unused += [f"{names.CONTAINER}'s {key}" for key in container if key not in ("name", "env")]
    unused += [
        f"the variable {entry.get('name')}" for entry in given if str(entry.get("name")) not in env
    ]
    errors = []
    if unused:
        remedy = "Engines run in Ray's workers, so set these on the worker group"
        errors.append(f"Not applied from podTemplate: {', '.join(unused)}. {remedy}.")
    kept = []
    for section in ("labels", "annotations"):
        pairs = _mapping(at(template, "metadata", section))
        bad = _bad_metadata(f"podTemplate.metadata.{section}", pairs)
        kept.append({key: value for key, value in pairs.items() if key not in bad})
        errors += bad.values()
    sleeping = spec.get("maxSleepingInstances")
    most = spec.get("maxInstances") or (None if sleeping is None else sleeping + 1)
    return Launcher(
        {k: v for k, v in env.items() if k not in OWNED_ENV}, kept[0], kept[1], most, errors
    )


def parse(
    config: Object, launchers: Mapping[str, Launcher], engine: str, taken: Collection[str]
) -> Parsed:
    """`taken` are the names of the models in fma-ray's own config."""
    name, server = objects.name(config), config["spec"]["modelServerConfig"]
    launcher_config, env = (
        config["spec"].get("launcherConfigName", ""),
        server.get("env_vars") or {},
    )
    served = {section: server.get(section) or {} for section in ("labels", "annotations")}
    errors = [why for key, pairs in served.items() for why in _bad_metadata(key, pairs).values()]
    errors += [f"env_vars.{key}: is set by fma-ray" for key in env if _overrides(key, env[key])]
    if name in taken:
        errors.append(f"fma-ray's own config already has a model called {name}")
    if launcher_config and launcher_config not in launchers:
        errors.append(f"launcherConfigName: there is no LauncherConfig {launcher_config!r}")
    shared = launchers.get(launcher_config) or Launcher()
    try:
        model, aliases, args = _options(server.get("options") or "", server["port"])
        if engine in vllm_args.ENGINES:
            vllm_args.check(args)
        declared = DeclaredModel(
            model=model,
            engine=engine,
            args=args,
            gpu=_gpu(args),
            env=shared.env | {key: value for key, value in env.items() if key not in OWNED_ENV},
            aliases=[alias for alias in dict.fromkeys(aliases) if alias != name],
            port=server["port"],
            launcher_config=launcher_config,
            launcher_config_limit=shared.max_instances,
            labels=served["labels"],
            annotations=served["annotations"],
        )
    except ValidationError as error:
        for problem in error.errors():
            key, _, rest = re.split(r"([:.\[])", (why := explain(problem)[1]), maxsplit=1)
            errors.append(_AS_WRITTEN.get(key, key) + why[-len(rest) - 1 :])
    except ValueError as error:
        errors.append(f"options: {error}")
    return Parsed(None, errors) if errors else Parsed(declared, [], shared)


def _options(options: str, port: int) -> tuple[str, list[str], list[str]]:
    """No shell sees them. Return the model, its names, and the rest."""
    groups: list[list[str]] = [["--model"]]  # As with `vllm serve`, it may come first and bare.
    # llm-d splits at spaces alone, so its manifests have bare JSON, whose quotes must stay.
    split = shell_words.split(options, quoting=bool(re.search(r"""(^|[\s=])['"]""", options)))
    for word in vllm_flags.spelled_out(split[2:] if split[:2] == ["vllm", "serve"] else split):
        if flag_name(word) or re.match("-[a-zA-Z]", word):
            groups.append([word])
        else:
            groups[-1].append(word)
    # These ask for what happens anyway.
    harmless = {"--enable-sleep-mode": [], "--port": [str(port)], "--host": ["0.0.0.0"]}
    found: dict[str, list[str]] = {"--model": [], "--served-model-name": []}
    rest = []
    for word, *values in groups:
        flag, given = flag_name(word), [*word.split("=", 1)[1:], *values]
        if flag in found:
            found[flag] += given
        elif harmless.get(flag) == given:
            continue
        elif vllm_flags.is_owned(flag):
            raise ValueError(vllm_flags.why_owned([flag]))
        else:
            rest += [word, *values]
    if len(found["--model"]) != 1:
        raise ValueError("should name one model, with --model")
    return found["--model"][0], found["--served-model-name"] or found["--model"], rest


def _gpu(args: list[str]) -> str | None:
    """Options are vLLM's flags, whichever engine is to read them."""
    count = vllm_flags.devices_named(args) or 1
    return str(count) if count > 1 else flag_value(args, vllm_flags.MEMORY_FLAG)


def _overrides(variable: object, value: object) -> bool:
    return str(variable) in OWNED_ENV and VLLM.owned_env.get(str(variable)) != value


def _bad_metadata(section: str, pairs: Mapping[str, object]) -> dict[str, str]:
    problems = {}
    for key, value in pairs.items():
        if not _KEY.fullmatch(key):
            problems[key] = f"{section}: {key[:80]!r} is not a valid key"
        elif _RESERVED.match(key) and not key.startswith("app.kubernetes.io/"):
            problems[key] = f"{section}: the prefix of {key} is reserved"
        elif not isinstance(value, str) or (
            "labels" in section and not re.fullmatch(f"({_WORD})?", value)
        ):
            problems[key] = f"{section}.{key}: {str(value)[:80]!r} is not a valid value"
    return problems


def _mapping(value: object) -> Object:
    return value if isinstance(value, dict) else {}
