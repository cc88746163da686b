"""What differs between the config that is served and a new one."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from fma_ray import masking
from fma_ray.config.loader import ConfigError
from fma_ray.config.schema import Config, ModelConfig
from fma_ray.status import Change


def with_absolute_paths(config: Config, directory: Path) -> Config:
    """With models' folders as absolute paths, so that configs from any two folders compare."""
    models = dict(config.models)
    for name, model in models.items():
        path = os.path.normpath(directory / model.model)
        if model.model.startswith(".") or os.path.exists(path):  # noqa: PTH110 (that one can raise)
            models[name] = model.model_copy(update={"model": path})
    return config.model_copy(update={"models": models})


def between(old: Config, new: Config, new_weights: Mapping[str, str] = {}) -> list[Change]:
    """Refuse what a running server cannot change. `new_weights` says how they differ, by model."""
    was, now = (_flat(config.model_dump(exclude={"models"})) for config in (old, new))
    if old.budgets.host_bytes(2**50) == new.budgets.host_bytes(2**50):  # However it is spelled.
        del was["budgets.host_memory"]
    if old.budgets.disk_bytes(2**50) == new.budgets.disk_bytes(2**50):
        del was["budgets.disk"]
    # Left out, `cpu_devices` may have come from the command line.
    if new.launchers.cpu_devices is None:
        now["launchers.cpu_devices"] = old.launchers.cpu_devices
    fixed = [key for key in was if key in now and now[key] != was[key]]
    if sections := sorted(key for key in was.keys() ^ now.keys() if (was | now)[key] is None):
        raise ConfigError(f"The section {sections[0]} cannot come or go without a restart.")
    if fixed:
        lines = (f"{key} is {was[key]}, and would be {now[key]}." for key in fixed)
        raise ConfigError("\n".join([*lines, "Only models can change without a restart."]))
    changes = []
    for name, model in new.models.items():
        if name not in old.models:
            changes.append(Change(model=name, kind="add", details=[_shown(model.model)]))
        elif name in new_weights:
            details = [*_details(old.models[name], model), new_weights[name]]
            changes.append(Change(model=name, kind="replace", details=details))
        elif details := _details(old.models[name], model):
            kind = "update" if old.models[name].revision == model.revision else "replace"
            changes.append(Change(model=name, kind=kind, details=details))
    gone = (name for name in old.models if name not in new.models)
    return changes + [Change(model=name, kind="remove", details=[]) for name in gone]


def _details(old: ModelConfig, new: ModelConfig) -> list[str]:
    was, now = (_flat(model.model_dump()) for model in (old, new))
    details = []
    for key in dict.fromkeys([*was, *now]):
        if was.get(key) == now.get(key) or (key == "gpu" and old.share == new.share):
            continue
        if key.startswith("env."):  # Its values may be secrets.
            verb = "added" if key not in was else "changed" if key in now else "removed"
            details.append(f"{key}: {verb}")
        else:
            details.append(f"{key}: {_shown(was[key])} -> {_shown(now[key])}")
    return details


def _flat(section: dict[str, object], prefix: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in section.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _shown(value: object) -> str:
    if isinstance(value, list):
        return shlex.join(masking.mask_args(value)).replace("'***'", "***") or "none"
    if isinstance(value, float):
        return f"{value:g}"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return masking.mask_value(str(value))
