"""Turns a config as a user wrote it into the plain values that the schema validates.

It expands variables, splits `args` into words, resolves each `model` and adapter, and types the
values of presets. This happens only once, in the command that reads the config. The result goes to
the server and into stored state as it is.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fma_ray.cli_flags import flag_value
from fma_ray.config import presets, shell_words, vllm_args
from fma_ray.config.model_source import parse_adapter_source, parse_model_source
from fma_ray.config.variables import Variables, quoted
from fma_ray.config.yaml_document import KeyPath, Unquoted, dotted
from fma_ray.engines.driver_registry import BUILT_IN
from fma_ray.engines.vllm import flags

# YAML gives one of these keys the value None when all the lines below it are commented out. It
# then counts as absent. For any other key, None is an error.
_KEYS_THAT_MAY_BE_EMPTY = {
    "budgets",
    "launchers",
    "autoscaling",
    "engines",
    *BUILT_IN,
    "replicas",
    "env",
    "args",
    "aliases",
    "adapters",
    "presets",
    "cors_origins",
}


class Normalizer:
    """Normalizes one config. It collects its errors, so that all of them are reported at once.

    Relative paths start at `directory`. If that is None, no local file is looked at.
    """

    def __init__(self, variables: Variables, directory: Path | None) -> None:
        self._variables = variables
        self._directory = directory
        self.errors: dict[KeyPath, str] = {}

    def normalize(self, data: object) -> object:
        """Return a normalized copy of `data`. It is usable only if `errors` stays empty."""
        return self._value({} if data is None else data, ())

    def _value(self, value: object, path: KeyPath) -> object:
        is_model = len(path) == 2 and path[0] == "models"
        if is_model and isinstance(value, str):
            return self._model({"model": value}, path)
        if isinstance(value, dict):
            return self._model(value, path) if is_model else self._mapping(value, path)
        if isinstance(value, list):
            return [self._value(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            with self._collecting_errors(path):
                return self._text(value, path)
        is_empty_preset = value is None and len(path) == 4 and path[2] == "presets"
        return {} if is_empty_preset else value

    def _text(self, written: str, path: KeyPath) -> object:
        text = self._variables.expand(str(written))
        if isinstance(written, Unquoted) and path[4:] != ("model",):
            return presets.parse_unquoted(text)
        if len(path) == 4 and path[0] == "models" and path[2] == "adapters":
            with self._collecting_errors(path, found=written):
                return parse_adapter_source(text.strip(), self._directory)
        return text

    def _mapping(self, written: dict[Any, Any], path: KeyPath) -> dict[Any, Any]:
        mapping = {}
        in_presets = path[2:3] == ("presets",)
        for key, value in written.items():
            if value is None and key in _KEYS_THAT_MAY_BE_EMPTY and not in_presets:
                continue
            # A mapping that was built in Python may have numbers as keys, as in `logit_bias`.
            expanded_key = str(key) if in_presets else key
            with self._collecting_errors((*path, key)):
                if isinstance(key, str):
                    expanded_key = self._variables.expand(key)
                if expanded_key in mapping:
                    raise ValueError("is the same as another key, once variables are expanded")
            mapping[expanded_key] = self._value(value, (*path, key))
        return mapping

    def _model(self, written: dict[Any, Any], path: KeyPath) -> dict[Any, Any]:
        # In `args`, variables are expanded word by word, so it is kept out of the general case.
        model = self._mapping({key: written[key] for key in written if key != "args"}, path)
        args: list[str] = []
        with self._collecting_errors((*path, "args")):
            args = self._args(written.get("args"))
        has_built_in_engine = model.get("engine", "auto") in vllm_args.ENGINES
        if has_built_in_engine and isinstance(model.get("model"), str):
            name = model["model"].strip()
            args = flags.expand_abbreviations(_without_vllm_serve(args, name))
            with self._collecting_errors((*path, "model"), found=written["model"]):
                source = parse_model_source(name, self._directory)
                self._variables.remember(source.model, written=written["model"])
                model["model"] = source.model
                args = _with_revision(args, source.revision)
        return model | {"args": args}

    def _args(self, value: object) -> list[str]:
        if value is None or isinstance(value, str):
            return shell_words.split(value or "", self._variables)
        if not isinstance(value, list | tuple) or None in value:
            raise ValueError("should be flags, in a string or a list: --max-model-len 8192")
        # A mapping that was built in Python may hold numbers, and JSON as Python values.
        items = [
            json.dumps(item) if isinstance(item, dict | list | bool) else str(item)
            for item in value
        ]
        return shell_words.split_items(items, self._variables)

    @contextmanager
    def _collecting_errors(self, path: KeyPath, found: str | None = None) -> Iterator[None]:
        """Record a ValueError as the error of the key at `path`, and quote what was `found`."""
        try:
            yield
        except ValueError as error:
            message = f"{dotted(path)}: {error}"
            if found is not None:
                message += f" (found {quoted(found)})"
            self.errors.setdefault(path, message)


def _without_vllm_serve(args: list[str], model: str) -> list[str]:
    """Drop the `vllm serve MODEL` with which a pasted command line begins."""
    return args[3:] if args[:3] == ["vllm", "serve", model] else args


def _with_revision(args: list[str], revision: str | None) -> list[str]:
    """Add the hub revision that `model` named as a flag, unless it is there already."""
    given = flag_value(args, "--revision")
    if revision is None or revision == given:
        return args
    if given is not None:
        raise ValueError("names one revision, and --revision in args names another. Keep one")
    return [*args, "--revision", revision]
