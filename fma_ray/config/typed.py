"""From a config as a user typed it to the plain values that the schema takes.

This runs once, in the command that reads the config: it expands variables, splits `args` and
resolves `model`. What it gives can go to the server and into a stored record as it is.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fma_ray.cli_flags import flag_value
from fma_ray.config import shell_words, sources, vllm_args
from fma_ray.config.variables import Variables, quoted
from fma_ray.config.yaml_document import KeyPath, dotted
from fma_ray.engines.vllm import flags

_SECTIONS = {
    "budgets",
    "launchers",
    "autoscaling",
    "engines",
    "vllm",
    "torch",
    "replicas",
    "env",
    "args",
    "aliases",
    "cors_origins",
}


class Reader:
    """Reads one config. `problems` then has each value that it could not read, by its key."""

    def __init__(self, variables: Variables, directory: Path | None) -> None:
        self._variables, self._directory = variables, directory
        self.problems: dict[KeyPath, str] = {}

    def read(self, data: object) -> object:
        return self._value({} if data is None else data, ())

    def _value(self, value: object, path: KeyPath) -> object:
        if len(path) == 2 and path[0] == "models" and isinstance(value, str | dict):
            return self._model({"model": value} if isinstance(value, str) else value, path)
        if isinstance(value, dict):
            return self._mapping(value, path)
        if isinstance(value, list):
            return [self._value(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            with self._blaming(path):
                return self._variables.expand(value)
        return value

    def _mapping(self, mapping: dict[Any, Any], path: KeyPath) -> dict[Any, Any]:
        found = {}
        for key, value in mapping.items():
            if value is None and key in _SECTIONS:  # All of its lines are commented out.
                continue
            name = key
            with self._blaming((*path, key)):
                name = self._variables.expand(key) if isinstance(key, str) else key
                if name in found:
                    raise ValueError("is the same as another key, once variables are expanded")
            found[name] = self._value(value, (*path, key))
        return found

    def _model(self, given: dict[Any, Any], path: KeyPath) -> dict[Any, Any]:
        model = self._mapping({key: given[key] for key in given if key != "args"}, path)
        args: list[str] = []
        with self._blaming((*path, "args")):
            args = self._args(given.get("args"))
        name = model.get("model")
        if model.get("engine", "auto") in vllm_args.ENGINES and isinstance(name, str):
            name = name.strip()
            args = flags.spelled_out(args[3:] if args[:3] == ["vllm", "serve", name] else args)
            with self._blaming((*path, "model"), f" (found {quoted(given['model'])})"):
                source = sources.resolve(name, self._directory)
                model["model"] = self._variables.note(source.model, given["model"])
                args += _revision_args(source, args)
        return model | {"args": args}

    def _args(self, value: object) -> list[str]:
        if value is None or isinstance(value, str):
            return shell_words.split(value or "", self._variables)
        if not isinstance(value, list | tuple) or None in value:
            raise ValueError("should be flags, in a string or a list: --max-model-len 8192")
        texts = [json.dumps(i) if isinstance(i, dict | list | bool) else str(i) for i in value]
        return shell_words.split_items(texts, self._variables)

    @contextmanager
    def _blaming(self, path: KeyPath, found: str = "") -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.problems.setdefault(path, f"{dotted(path)}: {error}{found}")


def _revision_args(source: sources.Source, args: list[str]) -> list[str]:
    flagged = flag_value(args, "--revision")
    if source.revision in (None, flagged):
        return []
    if flagged is not None:
        raise ValueError("names one revision, and --revision in args another. Keep one")
    return ["--revision", str(source.revision)]
