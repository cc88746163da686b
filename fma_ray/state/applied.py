"""Keeps the models of the last `fma apply`, and decides which models a restart serves.

The more recent of the two wins. If only the config file's comments have changed since the last
apply, or nothing, a restart resumes the applied models. Otherwise the file is served, and the
applied models are exported to a YAML file so that they are not lost.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from fma_ray.cli_flags import flag_value
from fma_ray.config import Config, ModelConfig, load
from fma_ray.config.loader import read_document
from fma_ray.config.normalize import TEMPLATE_KEYS
from fma_ray.errors import FmaError
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.protocol.adapters import AdapterPin, PinsByModel
from fma_ray.protocol.revision import Revision, WeightsId
from fma_ray.state.database import AppliedState, transaction
from fma_ray.state.directory import private_opener


@dataclass(frozen=True, kw_only=True)
class ResumedConfig:
    """What a starting server is to serve."""

    config: Config
    weights: dict[str, WeightsId]  # The exact weights that models keep from the last run.
    adapters: PinsByModel  # Likewise for adapters.
    notes: list[str]  # What to tell the person who starts the server.


def resume(state_directory: Path, given: Config, config_file: Path | None) -> ResumedConfig:
    """Choose between the models that `fma serve` was `given` and the applied ones. Store those."""
    state = AppliedState(
        source=config_file,
        source_digest=_file_digest(config_file),
        served_digest=_models_digest(given.models),
        models=given.models,
    )
    notes = []
    with transaction(state_directory) as database:
        last = database.read() or state
        if last.differs_from_source and _has_same_source(last, state):
            # A model that is as in the file is taken from there, to get its variables' new values.
            reread = {
                name: given.models[name] for name in last.as_in_source if name in given.models
            }
            _set_models(state, last.models | reread, in_file=given.models)
            if state.differs_from_source:
                notes.append(_resumed_note(config_file))
        elif last.differs_from_source and _models_digest(last.models) != state.served_digest:
            exported = _export(state_directory, given.model_copy(update={"models": last.models}))
            notes.append(_exported_note(config_file, exported))
        files = LocalFiles(config_file.parent if config_file else Path.cwd(), os.environ)
        notes += _carry_weights_over(last, state, files)
        state.adapters = _carried_adapters(last, state.models, files)
        database.write(state)
    config = given.model_copy(update={"models": state.models})
    return ResumedConfig(config=config, weights=state.weights, adapters=state.adapters, notes=notes)


def save(
    state_directory: Path,
    models: dict[str, ModelConfig],
    weights: dict[str, WeightsId],
    adapters: PinsByModel | None = None,
) -> None:
    """Store the models that a running server has, and their and their adapters' exact weights."""
    with transaction(state_directory) as database:
        # The row is missing if the directory was emptied while the server ran. The next start then
        # sees a changed config file, and exports these models.
        blank = AppliedState(source=None, source_digest="", served_digest="", models={})
        state = database.read() or blank
        if _models_digest(models) != _models_digest(state.models):
            state.source_digest = _file_digest(state.source)
            _set_models(state, models, in_file=_read_models(state.source))
        state.weights = weights
        state.adapters = adapters or {}
        database.write(state)


def mark_as_from_file(state_directory: Path, models: Mapping[str, ModelConfig]) -> None:
    """Record that `--watch` has applied `models`, so that a restart serves the file.

    `save` cannot tell: by then the file may have a later edit, or variables that it does not have.
    """
    with transaction(state_directory) as database:
        state = database.read()
        if state and _models_digest(state.models) == _models_digest(models):
            _set_models(state, state.models, in_file=state.models)
            database.write(state)


def _set_models(
    state: AppliedState, models: dict[str, ModelConfig], *, in_file: Mapping[str, ModelConfig]
) -> None:
    state.models = models
    state.differs_from_source = models != in_file
    state.as_in_source = [name for name, model in models.items() if model == in_file.get(name)]


def _read_models(config_file: Path | None) -> dict[str, ModelConfig]:
    """Return the file's models. If it cannot be read, return none, so that all count as applied."""
    with suppress(FmaError):
        if config_file and config_file.is_file():
            return load(config_file).with_absolute_paths(config_file.parent).models
    return {}


def _has_same_source(last: AppliedState, current: AppliedState) -> bool:
    """Compare the config files. For a pipe or the command line, compare the models."""
    if current.source_digest:
        # A `state.db` of format 1 has a digest of the file's bytes.
        return last.source_digest in (current.source_digest, _bytes_digest(current.source))
    return last.served_digest == current.served_digest


def _carry_weights_over(last: AppliedState, state: AppliedState, files: LocalFiles) -> list[str]:
    """Give `state` the last run's weights, where they are still wanted and can still be loaded.

    Return a note for each model whose files on disk are not those of the last run.
    """
    notes = []
    for name, previous in last.weights.items():
        model = state.models.get(name)
        if model is None or _file_settings(model) != _file_settings(last.models[name]):
            continue
        current = WeightsId()
        with suppress(OSError):
            current = files.identify(model)
        try:
            found = files.find(Revision(name=name, config=model), previous)
        except FmaError:
            if current.contents:
                notes.append(f"The files of {name} have changed. The new ones are served.")
            continue
        # No engine is left, so the next ones may start for whichever adapters there are now.
        state.weights[name] = replace(previous.with_copies_of(found), lora_rank=None)
        if current.copies != found.copies:
            notes.append(
                f"The link to {name} has a new target. The model keeps its earlier weights until "
                "you run `fma apply`."
            )
    return notes


def _carried_adapters(
    last: AppliedState, models: Mapping[str, ModelConfig], files: LocalFiles
) -> PinsByModel:
    """Return the last run's pins for the adapters that could otherwise get other weights.

    Those are the adapters from the hub, and those behind a link that has a new target. Any other
    is pinned again to the files that it has, so none of those is read before the server starts.
    """

    def is_kept(pin: AdapterPin) -> bool:
        if pin.weights is None or pin.weights.commit:
            return True
        copy = pin.weights.copies.get(files.node)
        if copy is None or copy.path == files.resolve(pin.source):
            return False
        return files.find_copy(pin.source, pin.weights) == copy

    return {
        model: {
            name: pin
            for name, pin in pins.items()
            if models[model].adapters.get(name) == pin.source and is_kept(pin)
        }
        for model, pins in last.adapters.items()
        if model in models
    }


def _file_settings(model: ModelConfig) -> tuple[object, ...]:
    """Return the settings that decide which files a model loads."""
    named_in_args = model.driver.input_paths(model.args)
    return model.model, flag_value(model.args, "--revision"), named_in_args


def _models_digest(models: Mapping[str, ModelConfig]) -> str:
    settings = {
        name: model.model_dump(mode="json", exclude_defaults=True) for name, model in models.items()
    }
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path | None) -> str:
    """Return a digest of what a regular file says, whatever its comments and its layout."""
    with suppress(FmaError, OSError):
        if path and path.is_file():
            data = json.dumps(read_document(path).data, sort_keys=True)
            return hashlib.sha256(data.encode()).hexdigest()
    return _bytes_digest(path)


def _bytes_digest(path: Path | None) -> str:
    """Return a digest of a regular file, or an empty string.

    A pipe, as in `fma serve <(...)`, cannot be read a second time.
    """
    with suppress(OSError):
        if path and path.is_file():
            return hashlib.sha256(path.read_bytes()).hexdigest()
    return ""


class _ConfigDumper(yaml.SafeDumper):
    """Also quotes the text, such as 1e3, that a preset would read as a number or a boolean."""


_ConfigDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"(?i)[-+.0-9]|(true|false|null|yes|no|on|off)$"), None
)


def _export(state_directory: Path, config: Config) -> Path:
    """Write `config` to a file that `fma apply` can read, and return its path."""
    settings = config.model_dump(exclude_defaults=True)
    data = _escape_variables(settings)
    for name, model in settings.get("models", {}).items():
        if "command" in model:  # These keys are stored as a config spells them.
            data["models"][name] |= {key: model[key] for key in TEMPLATE_KEYS if key in model}
    text = yaml.dump(data, Dumper=_ConfigDumper, sort_keys=False)
    digest = hashlib.sha256(text.encode()).hexdigest()[:6]
    path = state_directory / f"applied-{time.strftime('%Y%m%d')}-{digest}.yaml"
    with open(path, "w", opener=private_opener) as file:
        file.write(text)
    return path


def _escape_variables(value: Any) -> Any:
    """Escape each `${`, so that it is not expanded when the exported file is read."""
    if isinstance(value, dict):
        return {key: _escape_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_variables(item) for item in value]
    return value.replace("${", "$${") if isinstance(value, str) else value


def _resumed_note(config_file: Path | None) -> str:
    note = "Resuming the models of the last `fma apply`."
    if config_file:
        note += f" To go back to the models in the file, run: fma apply {config_file}"
    return note


def _exported_note(config_file: Path | None, exported: Path) -> str:
    return (
        f"{config_file or 'The list of models'} has changed since the last `fma apply`, so it is "
        f"served instead. The applied config is saved in {exported}"
    )
