"""Turns a llama-swap config into one for fma-ray, which runs the same commands.

    python recipes/llama_swap.py llama-swap.yaml > models.yaml

Whatever is changed or left out is noted on standard error. docs/from-llama-swap.md has the rules.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

Section = dict[str, Any]
Note = Callable[[str], None]

LOOPBACK = "127.0.0.1"
CONVERTED_AT_TOP = {"models", "macros", "groups", "hooks", "healthCheckTimeout", "globalTTL"}
CONVERTED_IN_MODEL = {"cmd", "macros", "proxy", "env", "aliases", "ttl", "filters"}
RENAMED = {"checkEndpoint": "health", "useModelName": "use_model_name"}
ADVICE = {
    "apiKeys": "Set FMA_API_KEY in the environment of `fma serve`.",
    "cmdStop": "The command gets SIGTERM, and SIGKILL 3 seconds later.",
    "concurrencyLimit": "The server gets every request.",
    "matrix": "Give a `gpu` share to each model that may run beside another.",
    "peers": "fma-ray serves only the models that it starts.",
    "setParams": "A preset can give these as defaults, under a name of its own.",
}


def convert(theirs: Section, note: Note) -> Section:
    """Return fma-ray's config for llama-swap's, and call `note` for each difference.

    Raise ValueError for a config that llama-swap would refuse too.
    """
    check_shape(theirs)
    for key in theirs:
        if key not in CONVERTED_AT_TOP:
            note(left_out(key))
    models = {}
    for name, written in theirs["models"].items():
        macros = {"MODEL_ID": name, **(theirs.get("macros") or {}), **(written.get("macros") or {})}
        # Comments go first, because a macro in one may have several lines.
        model = expand(written | {"cmd": without_comments(written["cmd"])}, macros)
        model = {key: value for key, value in model.items() if value is not None}
        notes: list[str] = []
        models[str(name)] = convert_model(str(name), model, theirs, notes.append)
        for line in notes:
            note(f"{name}: {line}")
    if groups := theirs.get("groups"):
        note("groups became `gpu` shares. Replace them with the sizes that the servers take.")
        for name, settings in settings_of_groups(groups, set(models)):
            models[name] = settings | models[name]
    on_startup = (theirs.get("hooks") or {}).get("on_startup") or {}
    preloaded = {str(name).strip() for name in on_startup.get("preload") or ()}
    for name, model in models.items():
        if preloaded & {name, *model.get("aliases", ())}:
            model["preload"] = True
        models[name] = {"command": model["command"]} | model
    return {"models": models}


def convert_model(name: str, model: Section, theirs: Section, note: Note) -> Section:
    for key in model:
        if key not in CONVERTED_IN_MODEL | RENAMED.keys():
            note(left_out(key))
    env = dict(variable.partition("=")[::2] for variable in model.get("env", ()))
    # fma-ray fills in the port only in a command.
    with_port = [f'{key}="{env.pop(key)}"' for key in list(env) if "${PORT}" in env[key]]
    prefix = f"env {' '.join(with_port)} " if with_port else ""
    ours: Section = {
        "command": convert_command(prefix + model["cmd"], model.get("proxy", ""), note)
    }
    ours |= {our_key: model.get(key) for key, our_key in RENAMED.items()}
    ours["env"] = env
    env.pop("CUDA_DEVICE_ORDER", None)
    if (devices := env.pop("CUDA_VISIBLE_DEVICES", None)) is not None:
        note("CUDA_VISIBLE_DEVICES was left out. fma-ray chooses the GPUs.")
        if "," in devices:
            ours["gpu"] = len(devices.split(","))
    ours["presets"] = convert_filters(name, model.get("filters", {}), note)
    aliases = (each["id"] if isinstance(each, dict) else each for each in model.get("aliases", ()))
    ours["aliases"] = [str(alias) for alias in aliases if alias not in ours["presets"]]
    ttl = int(model.get("ttl", -1))
    ours["idle_sleep"] = int(theirs.get("globalTTL") or 0) if ttl < 0 else ttl  # 0 means never.
    if timeout_s := theirs.get("healthCheckTimeout"):
        ours["start_timeout"] = max(int(timeout_s), 15)  # llama-swap has this minimum.
    return {key: value for key, value in ours.items() if value}


def convert_command(cmd: str, proxy: str, note: Note) -> str:
    """Return the command without its comments, and listening on loopback at ${PORT}."""
    command = without_comments(cmd)
    if "${PORT}" not in command and proxy and (port := urlsplit(proxy).port):
        flag = rf"((?:^|\s)(?:--?[\w-]*port|-p|--publish|--listen)[=\s]+(?:[\w.]*:)??){port}\b"
        command = re.sub(flag, r"\1${PORT}", command, count=1)
    if "${PORT}" not in command:
        note("its command has no ${PORT}. Write that where the server's port goes.")
    # A server in a container has to listen on all interfaces. Only its published port is changed.
    published = r"(\s(?:-p|--publish)[=\s]+)(?:0\.0\.0\.0:)?(?=\$\{PORT\}:)"
    private = re.sub(published, rf"\g<1>{LOOPBACK}:", command)
    if f"{LOOPBACK}:${{PORT}}:" not in private:
        private = re.sub(r"(--host[=\s]+)(0\.0\.0\.0|::)(?!\S)", rf"\g<1>{LOOPBACK}", command)
    if private != command:
        note(f"its server now listens on {LOOPBACK} only.")
    return private + "\n" if "\n" in private else private


def without_comments(cmd: str) -> str:
    lines = (line.strip() for line in cmd.splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("#"))


def convert_filters(name: str, filters: Section, note: Note) -> Section:
    """Return a preset for each further name that the filters give the model."""
    for key in filters:
        if key != "setParamsByID":
            note(left_out(key))
    presets = dict(filters.get("setParamsByID") or {})
    if presets.pop(name, None):
        note(f"setParamsByID was left out for the model's own name. {ADVICE['setParams']}")
    return {preset: (filters.get("setParams") or {}) | body for preset, body in presets.items()}


def settings_of_groups(groups: Section, names: set[str]) -> Iterator[tuple[str, Section]]:
    """Yield settings for each model, with which all that could run together fit one device.

    A device is divided into equal parts. A group that runs beside others has a part for each member
    that may run at once. The exclusive groups take turns in the rest.
    """
    members = {key: list(map(str, group.get("members") or ())) for key, group in groups.items()}
    members[""] = sorted(names.difference(*members.values()))  # llama-swap's default group.
    groups = {key: groups.get(key, {}) for key in members if members[key]}
    at_once = {key: 1 if groups[key].get("swap", True) else len(members[key]) for key in groups}
    beside = {
        key
        for key, group in groups.items()
        if group.get("persistent") or not group.get("exclusive", True)
    }
    exclusive_parts = max((at_once[key] for key in groups.keys() - beside), default=0)
    parts = exclusive_parts + sum(at_once[key] for key in beside)
    for key, group in groups.items():
        share = Fraction(1 if key in beside else Fraction(exclusive_parts, at_once[key]), parts)
        is_pinned = group.get("persistent") and at_once[key] == len(members[key])
        for name in names.intersection(members[key]):
            pin = {"replicas": {"min": 1}} if is_pinned else {}
            yield name, {"gpu": str(share) if share < 1 else 1, **pin}


def expand(value: Any, macros: Mapping[str, Any]) -> Any:
    """Replace the macros in all the text of a value, and write ${env.NAME} as ${NAME}."""
    if isinstance(value, dict):
        return {expand(key, macros): expand(item, macros) for key, item in value.items()}
    if isinstance(value, list):
        return [expand(item, macros) for item in value]
    if not isinstance(value, str):
        return value
    for name, macro in reversed(list(macros.items())):  # A macro may use the ones before it.
        if macro is None:
            continue
        if value == f"${{{name}}}" and not isinstance(macro, str):
            return macro
        text = str(macro).lower() if isinstance(macro, bool) else str(macro)
        value = value.replace(f"${{{name}}}", text)
    if unknown := re.search(r"\$\{(?!PORT\}|PID\})([\w-]+)\}", value):
        raise ValueError(f"the macro {unknown[1]} has no value")
    return value.replace("${env.", "${")


def left_out(key: str) -> str:
    return f"{key} was left out. {ADVICE.get(key, '')}".strip()


def check_shape(theirs: object) -> None:
    if not (isinstance(theirs, dict) and isinstance(theirs.get("models"), dict)):
        raise ValueError("it has no `models`")
    for name, model in theirs["models"].items():
        if not (isinstance(model, dict) and isinstance(model.get("cmd"), str)):
            raise ValueError(f"the model {name} has no `cmd`")


class Dumper(yaml.SafeDumper):
    """Writes a command of several lines as a block, as it was in llama-swap's config."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print fma-ray's config for one of llama-swap.")
    parser.add_argument("config", type=Path)
    path = parser.parse_args().config
    try:
        with path.open("rb") as file:
            ours = convert(yaml.safe_load(file), note=lambda line: print(line, file=sys.stderr))
    except (OSError, ValueError, yaml.YAMLError) as error:
        sys.exit(f"{path} cannot be converted: {error}")
    yaml.dump(
        ours,
        sys.stdout.buffer,
        Dumper,
        sort_keys=False,
        allow_unicode=True,
        encoding="utf-8",
        width=sys.maxsize,
    )


if __name__ == "__main__":
    main()
