"""Compares the config that is being served with a new one, for `fma apply`."""

import shlex
from collections.abc import Mapping

from fma_ray import masking
from fma_ray.config.problems import ConfigError
from fma_ray.config.schema import Config, ModelConfig
from fma_ray.status import Change, ChangeKind

# Budgets are compared by what they allow on a node that is larger than any real one. That way
# `200G` and `200GiB` are the same budget.
_HUGE_NODE_BYTES = 2**50


def between(old: Config, new: Config, new_weights: Mapping[str, str] = {}) -> list[Change]:
    """List the changes to models. Raise ConfigError if anything but the models differs.

    `new_weights` names the models whose files have changed, each with a line that says how.
    """
    _require_same_server_settings(old, new)
    changes = []
    for name, model in new.models.items():
        if name not in old.models:
            changes.append(Change(model=name, kind=ChangeKind.ADD, details=[_format(model.model)]))
            continue
        details = _changed_settings(old.models[name], model)
        if name in new_weights:
            details.append(new_weights[name])
        if details:
            must_restart = (
                name in new_weights or old.models[name].settings_digest != model.settings_digest
            )
            kind = ChangeKind.REPLACE if must_restart else ChangeKind.UPDATE
            changes.append(Change(model=name, kind=kind, details=details))
    for name in old.models:
        if name not in new.models:
            changes.append(Change(model=name, kind=ChangeKind.REMOVE, details=[]))
    return changes


def _require_same_server_settings(old: Config, new: Config) -> None:
    before = _flatten(old.model_dump(exclude={"models"}))
    after = _flatten(new.model_dump(exclude={"models"}))
    # An absent section is one key whose value is None, and the other side lacks that key.
    absent_sections = [key for key in before.keys() ^ after.keys() if (before | after)[key] is None]
    if absent_sections:
        section = min(absent_sections)
        raise ConfigError(f"The section {section} cannot be added or removed without a restart.")
    ignored = _keys_with_the_same_effect(old, new)
    lines = [
        f"{key} is {before[key]}, and would be {after[key]}."
        for key in before
        if key not in ignored and before[key] != after[key]
    ]
    if lines:
        raise ConfigError("\n".join([*lines, "Only models can change without a restart."]))


def _keys_with_the_same_effect(old: Config, new: Config) -> set[str]:
    """Return the keys that may be written differently without being a change."""
    keys = set()
    if old.budgets.host_bytes(_HUGE_NODE_BYTES) == new.budgets.host_bytes(_HUGE_NODE_BYTES):
        keys.add("budgets.host_memory")
    if old.budgets.disk_bytes(_HUGE_NODE_BYTES) == new.budgets.disk_bytes(_HUGE_NODE_BYTES):
        keys.add("budgets.disk")
    if new.launchers.cpu_devices is None:  # The server's value may have come from --cpu-devices.
        keys.add("launchers.cpu_devices")
    return keys


def _changed_settings(old: ModelConfig, new: ModelConfig) -> list[str]:
    """Return a line such as `priority: 0 -> 1` for each setting that differs."""
    before = _flatten(old.model_dump())
    after = _flatten(new.model_dump())
    lines = []
    for key in before | after:
        if before.get(key) == after.get(key) or (key == "gpu" and old.share == new.share):
            continue
        if not key.startswith("env."):
            lines.append(f"{key}: {_format(before[key])} -> {_format(after[key])}")
        # A variable's value may be a secret, so it is not shown.
        elif key not in before:
            lines.append(f"{key}: added")
        elif key not in after:
            lines.append(f"{key}: removed")
        else:
            lines.append(f"{key}: changed")
    return lines


def _flatten(section: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Turn nested mappings into one, with keys such as `replicas.min`."""
    flat: dict[str, object] = {}
    for key, value in section.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _format(value: object) -> str:
    """Format a setting as a config would spell it, with any secret masked."""
    if isinstance(value, list):
        return shlex.join(masking.mask_args(value)).replace("'***'", "***") or "none"
    if isinstance(value, float):
        return f"{value:g}"
    if value is None:
        return "unset"
    if isinstance(value, bool):
        return str(value).lower()
    return masking.mask_value(str(value))
