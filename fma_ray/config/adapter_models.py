"""Moves each adapter that a config gives as a model under the `adapters` of its base.

The base is the model that the adapter's adapter_config.json names. If the config lacks it, it is
added. The rest of fma-ray thus sees adapters in only one place.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from fma_ray.cli_flags import flag_value, without_flag
from fma_ray.config.model_schema import ModelConfig
from fma_ray.config.model_source import parse_model_source
from fma_ray.config.names import targets
from fma_ray.config.problems import ConfigProblem
from fma_ray.config.values import CrossKeyError, is_model_name
from fma_ray.config.yaml_document import dotted
from fma_ray.model_files import adapter, hub, locations
from fma_ray.model_files.adapter_shapes import AdapterError
from fma_ray.units import format_names

_SNAPSHOT = re.compile(r"/models--([\w.-]+)/snapshots/\w+/?$")
_ADVICE = "List it under the `adapters` of its base"
_MAX_NAMED = 4


def join_bases(
    models: Mapping[str, ModelConfig], adapters: Mapping[str, Path], directory: Path | None
) -> tuple[dict[str, ModelConfig], list[ConfigProblem]]:
    """Return the models with each of `adapters` under its base, and the mistakes that were found.

    `adapters` has the directory of each model that is an adapter.
    """
    joiner = _Joiner(models, adapters, directory)
    problems = []
    # A base that is added takes its settings from the first of its adapters that has any.
    for name in sorted(adapters, key=lambda name: not _engine_settings(models[name])):
        try:
            joiner.join(name, adapters[name])
        except CrossKeyError as error:
            path = ("models", name, *error.path)
            problems.append(ConfigProblem(path, f"{dotted(path)}: {error}"))
    return joiner.models, problems


class _Joiner:
    """Holds the whole models, while the adapters join them one by one."""

    def __init__(
        self, given: Mapping[str, ModelConfig], adapters: Mapping[str, Path], directory: Path | None
    ) -> None:
        self.models = {name: model for name, model in given.items() if name not in adapters}
        self._given = given
        self._taken_names = targets(given)
        self._directory = directory
        self._names_by_source = defaultdict[str, list[str]](list)
        for name, model in self.models.items():
            if model.has_built_in_engine:
                self._names_by_source[self._comparable(model.model)].append(name)

    def join(self, name: str, files: Path) -> None:
        given = self._given[name]
        if given.adapters:
            raise CrossKeyError(("adapters",), "cannot be set, because this is itself an adapter")
        base_name = self._find_or_add_base(_base_source(files), given)
        base = self.models[base_name]
        _require_same_settings(given, base, base_name)
        revision = flag_value(given.args, "--revision")
        is_pinned = revision and not hub.is_path(given.model)
        source = f"{given.model}@{revision}" if is_pinned else given.model
        # An alias becomes a preset without defaults. That way, the adapter is loaded only once.
        presets = {alias: dict[str, JsonValue]() for alias in given.aliases} | given.presets
        on_adapter = {preset: {"model": name, **body} for preset, body in presets.items()}
        update = {"adapters": base.adapters | {name: source}, "presets": base.presets | on_adapter}
        self.models[base_name] = base.model_copy(update=update)

    def _find_or_add_base(self, source: str, given: ModelConfig) -> str:
        """Return the name of the one model that has this source, which is added if none has."""
        matches = self._names_by_source[self._comparable(source)]
        if len(matches) > 1:
            names = format_names(matches, _MAX_NAMED)
            raise _error(f"of {source}, which is served as {names}. {_ADVICE}")
        if not matches:
            name = self._servable(source)
            if name in self._taken_names or not is_model_name(name):
                raise _error(f"of {name}, and that name cannot be given to its base. {_ADVICE}")
            self.models[name] = ModelConfig(model=name, **_engine_settings(given))
            matches.append(name)
        return matches[0]

    def _servable(self, source: str) -> str:
        """Return what to write as the `model` of a base that the config lacks."""
        path = self._existing_path(source)
        if repository := _repository_of_snapshot(source):
            return repository
        if path:
            return source
        if not hub.is_path(source):
            try:
                return parse_model_source(source, directory=None).model
            except ValueError:
                pass
        raise _error(f"of {source}, which is not on this machine. {_ADVICE}")

    def _comparable(self, source: str) -> str:
        """Return a text that is equal for all ways of naming one directory or one repository."""
        if path := self._existing_path(source):
            source = os.path.realpath(path)
        elif hub.is_path(source):
            source = os.path.normpath(locations.expand_path(source, self._directory or Path()))
        source = _repository_of_snapshot(source) or source
        return source if hub.is_path(source) else source.casefold()

    def _existing_path(self, source: str) -> Path | None:
        path = locations.expand_path(source, self._directory or Path())
        return path if path.is_absolute() and locations.exists(path) else None


def _base_source(files: Path) -> str:
    try:
        source = adapter.read_config(files).base.strip()
    except AdapterError as error:
        raise _error(f"that cannot be served: {error}") from None
    if not source or not source.isprintable():
        raise _error(f"whose {adapter.CONFIG_FILE} names no base. {_ADVICE}")
    return source


def _repository_of_snapshot(path: str) -> str | None:
    """Return the hub name for a directory in the hub's cache, of this machine or of a trainer's."""
    snapshot = _SNAPSHOT.search(path)
    return snapshot[1].replace("--", "/") if snapshot else None


def _engine_settings(model: ModelConfig) -> dict[str, Any]:
    """Return the keys that are not at their defaults, and are about neither names nor files."""
    without_revision = model.model_copy(update={"args": without_flag(model.args, "--revision")})
    not_settings = {"model", "aliases", "adapters", "presets"}
    changed = without_revision.model_dump(exclude_defaults=True, exclude=not_settings)
    return {key: getattr(without_revision, key) for key in changed}


def _require_same_settings(given: ModelConfig, base: ModelConfig, base_name: str) -> None:
    of_base = _engine_settings(base)
    for key, value in _engine_settings(given).items():
        if value != of_base.get(key):
            reason = f"differs from that of {base_name}, in whose engine this adapter runs"
            raise CrossKeyError((key,), f"{reason}. Set it only for the base")


def _error(rest: str) -> CrossKeyError:
    return CrossKeyError(("model",), f"holds a LoRA adapter {rest}")
