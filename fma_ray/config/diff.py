"""Compares the config that is being served with a new one, for `fma apply`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from fma_ray import masking
from fma_ray.config.model_schema import ModelConfig
from fma_ray.config.problems import ConfigError
from fma_ray.config.schema import Config
from fma_ray.status import Change, ChangeKind

# Budgets are compared by what they allow on a node that is larger than any real one. That way
# `200G` and `200GiB` are the same budget.
_HUGE_NODE_BYTES = 2**50
_MAX_LINES = 20  # For one model's adapters, and again for its presets.


@dataclass(frozen=True, kw_only=True)
class Found:
    """What was found in files or on the hub, and the configs do not show. Keys are models."""

    restarts: Mapping[str, str] = field(default_factory=dict)  # A line that says why it restarts.
    # For some of a model's adapters, how their weights have changed, and warnings about them.
    adapter_weights: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    adapter_notes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)


def between(old: Config, new: Config, found: Found | None = None) -> list[Change]:
    """List the changes to models. Raise ConfigError if anything but the models differs."""
    _require_same_server_settings(old, new)
    found = found or Found()
    changes = []
    for name, model in new.models.items():
        before = old.models.get(name)
        live = [
            *abridged(_changed_adapters(name, before, model, found), "adapter"),
            *abridged(_changed_presets(before, model), "preset"),
        ]
        if before is None:
            details = [_format(model.model or model.command), *live]
            changes.append(Change(model=name, kind=ChangeKind.ADD, details=details))
            continue
        details = [*_changed_settings(before, model), *live]
        if name in found.restarts:
            details.append(found.restarts[name])
        if details:
            must_restart = name in found.restarts or before.settings_digest != model.settings_digest
            kind = ChangeKind.REPLACE if must_restart else ChangeKind.UPDATE
            changes.append(Change(model=name, kind=kind, details=details))
    for name in old.models:
        if name not in new.models:
            changes.append(Change(model=name, kind=ChangeKind.REMOVE, details=[]))
    return changes


def abridged(lines: list[str], noun: str) -> list[str]:
    """Return the first of many lines, each about one `noun`, and a count of the others."""
    if len(lines) <= _MAX_LINES:
        return lines
    return [*lines[: _MAX_LINES - 1], f"and {len(lines) - _MAX_LINES + 1} more {noun}s"]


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
    before, after = _settings(old), _settings(new)
    is_share_same = (old.share, old.has_auto_share) == (new.share, new.has_auto_share)
    lines = []
    for key in before | after:
        if before.get(key) == after.get(key) or (key == "gpu" and is_share_same):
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


def _settings(model: ModelConfig) -> dict[str, object]:
    settings = model.model_dump(exclude={"adapters", "presets"})
    return _flatten(settings | {"gpu": "auto"} if model.has_auto_share else settings)


def _changed_adapters(
    model: str, old: ModelConfig | None, new: ModelConfig, found: Found
) -> list[str]:
    """Return a line for each adapter that differs. Removals come first, as they break clients."""
    before = old.adapters if old else {}
    weights = found.adapter_weights.get(model, {})
    notes = found.adapter_notes.get(model, {})
    lines = [f"adapters.{name}: removed" for name in before if name not in new.adapters]
    for name, source in new.adapters.items():
        if name not in before:
            change = f"added, from {_format(source)}"
        elif source != before[name]:
            change = f"{_format(before[name])} -> {_format(source)}"
        elif name in weights:
            change = weights[name]
        else:
            continue
        lines.append(f"adapters.{name}: {change}" + (f" ({notes[name]})" if name in notes else ""))
    return lines


def _changed_presets(old: ModelConfig | None, new: ModelConfig) -> list[str]:
    """Return a line for each preset that differs. Values may be long, so only keys are shown."""
    before = old.presets if old else {}
    lines = [f"presets.{name}: removed" for name in before if name not in new.presets]
    for name, defaults in new.presets.items():
        if name not in before:
            lines.append(f"presets.{name}: added")
        elif keys := _changed_keys(before[name], defaults):
            lines.append(f"presets.{name}: changed {', '.join(keys)}")
    return lines


def _changed_keys(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Compare values as JSON, in which 1 and true differ."""
    before, after = (
        {key: json.dumps(value, sort_keys=True) for key, value in each.items()}
        for each in (old, new)
    )
    return [key for key in before | after if before.get(key) != after.get(key)]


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
        return masking.mask_command(value) or "none"
    if isinstance(value, float):
        return f"{value:g}"
    if value in (None, ""):
        return "unset"
    if isinstance(value, bool):
        return str(value).lower()
    return masking.mask_value(str(value))
