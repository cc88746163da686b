"""Turns a config as a user wrote it into the plain values that the schema validates.

It expands variables, splits `args` and `command` into words, resolves each `model` and adapter, and
types the values of presets. This happens only once, in the command that reads the config. The
result goes to the server and into stored state as it is.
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
from fma_ray.engines.command import settings
from fma_ray.engines.driver_registry import BUILT_IN, LLAMA_CPP, driver_of
from fma_ray.engines.vllm import flags
from fma_ray.model_files import gguf_names, locations

# YAML gives one of these keys the value None when all the lines below it are commented out. It
# then counts as absent. For any other key, None is an error.
_KEYS_THAT_MAY_BE_EMPTY = {
    "budgets",
    "launchers",
    "autoscaling",
    "request_log",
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
# If a model has a command, these of its keys may hold ${PORT} and ${MODEL}.
TEMPLATE_KEYS = ("command", "args", "use_model_name")
_ARGS_FORM = "flags, in a string or a list: --max-model-len 8192"
_COMMAND_FORM = "a command line, in a string or a list: my-server --port ${PORT}"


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
        if written.get("command") not in (None, []):
            return self._command_model(written, path)
        # In `args`, variables are expanded word by word, so it is kept out of the general case.
        model = self._mapping({key: written[key] for key in written if key != "args"}, path)
        model["args"] = []
        with self._collecting_errors((*path, "args")):
            model["args"] = self._words(written.get("args"), self._variables, _ARGS_FORM)
        engine = model.get("engine", "auto")
        if engine in ("auto", *BUILT_IN) and isinstance(model.get("model"), str):
            name = model["model"].strip()
            if driver_of(engine=engine, model=name, has_command=False).name in vllm_args.ENGINES:
                model["args"] = flags.expand_abbreviations(_without_vllm_serve(model["args"], name))
            self._resolve_source(model, written, path)
        return model

    def _command_model(self, written: dict[Any, Any], path: KeyPath) -> dict[Any, Any]:
        variables = self._variables.keeping(settings.PLACEHOLDERS)
        others = {key: written[key] for key in written if key not in TEMPLATE_KEYS}
        # A command that cannot be read stays None, so that the keys which depend on it are spared.
        model = self._mapping(others, path)
        model.update(command=None, args=[])
        with self._collecting_errors((*path, "command")):
            if not (words := self._words(written["command"], variables, _COMMAND_FORM)):
                raise ValueError(f"should be {_COMMAND_FORM}")
            model["command"] = words
        with self._collecting_errors((*path, "args")):
            model["args"] = self._words(written.get("args"), variables, _ARGS_FORM)
        with self._collecting_errors((*path, "use_model_name")):
            name = written.get("use_model_name", "")
            model["use_model_name"] = variables.expand(name) if isinstance(name, str) else name
        source = model.get("model")
        templates = [*(model["command"] or ()), *model["args"], str(model.get("use_model_name"))]
        uses_model = settings.uses(settings.MODEL, templates)
        # A server may want one file of a directory, so a path that exists stays as it is.
        if uses_model and isinstance(source, str) and not self._exists(source):
            self._resolve_source(model, written, path)
        return model

    def _exists(self, name: str) -> bool:
        directory = self._directory
        return directory is not None and locations.exists(locations.expand_path(name, directory))

    def _resolve_source(
        self, model: dict[Any, Any], written: dict[Any, Any], path: KeyPath
    ) -> None:
        """Turn `model` into a plain hub name or a path, and move its hub revision to `args`."""
        with self._collecting_errors((*path, "model"), found=written["model"]):
            source = parse_model_source(model["model"].strip(), self._directory)
            name = source.model
            if model.get("engine") == LLAMA_CPP.name and not self._exists(name):
                name = gguf_names.as_gguf(name)
            self._variables.remember(name, written=written["model"])
            model["model"] = name
            model["args"] = _with_revision(model["args"], source.revision)

    def _words(self, value: object, variables: Variables, form: str) -> list[str]:
        if value is None or isinstance(value, str):
            return shell_words.split(value or "", variables)
        if not isinstance(value, list | tuple) or None in value:
            raise ValueError(f"should be {form}")
        # A mapping that was built in Python may hold numbers, and JSON as Python values.
        items = [
            json.dumps(item) if isinstance(item, dict | list | bool) else str(item)
            for item in value
        ]
        return shell_words.split_items(items, variables)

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
