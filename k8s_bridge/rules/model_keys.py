"""Reads the annotation in which an InferenceServerConfig has keys of a config file's model.

llm-d's schema has no field for adapters, presets or a command, and the API server drops unknown
fields. An annotation works under llm-d's CRDs as well as ours.
"""

import json
import re
from textwrap import indent
from typing import Any

from fma_ray.config.model_schema import ModelConfig
from fma_ray.config.normalize import Normalizer
from fma_ray.config.variables import Variables, quoted
from fma_ray.config.yaml_document import Document, DocumentError

# The keys that the annotation may not have, each with what to do instead.
_REFUSED = {
    "model": "Write --model in options",
    "args": "Write the flags in options",
    "env": "Write the variables in env_vars",
    "aliases": "Write --served-model-name in options",
    "replicas": "Create a requester for each engine",
    "preload": "Create a requester, and delete it once it is ready",
    "share_engine": "A provider stands for one engine of one model",
}
KEYS = tuple(key for key in ModelConfig.model_fields if key not in _REFUSED)

# The text is read as a model in a config file, because the parser types values by their place.
_PARENTS = "models:\n model:\n"
_PARENT_PATH = "models.model."
_DOCUMENT_START = re.compile(r"^---(?!\S)", re.MULTILINE)


def parse(text: str) -> dict[str, Any]:
    """Return the keys, ready for the schema to validate. Raise ValueError for a mistake."""
    text = _DOCUMENT_START.sub("", text, count=1)  # Under a key, it would be a syntax error.
    try:
        document: Any = Document.parse(_PARENTS + indent(text, "  ")).data
    except DocumentError as error:
        line = error.line - _PARENTS.count("\n")
        raise ValueError(f"line {line}: {str(error).removeprefix(_PARENT_PATH)}") from None
    written = document["models"]["model"] or {}
    if not isinstance(written, dict):
        raise ValueError("should be a mapping of `key: value` lines")
    # The controller could not store such text, and it stores all the bridge's models together.
    if re.search(r"[\ud800-\udfff]", json.dumps(written, ensure_ascii=False)):
        raise ValueError("has an escape for half of a surrogate pair. Write the character itself")
    for key in written:
        if key in _REFUSED:
            raise ValueError(f"cannot hold {key}. {_REFUSED[key]}")
        if key not in KEYS:
            raise ValueError(f"{quoted(key)} is an unknown key. Valid keys: {', '.join(KEYS)}")
    # It gets no variables, because the bridge runs on Ray's head, which has the server's keys.
    variables = Variables({}, advice_if_unset="An annotation has no variables. Write the value")
    normalizer = Normalizer(variables, directory=None)
    normalized: Any = normalizer.normalize({"models": {"model": written}})
    if normalizer.errors:
        raise ValueError(next(iter(normalizer.errors.values())).removeprefix(_PARENT_PATH))
    keys = {key: value for key, value in normalized["models"]["model"].items() if key in written}
    if keys.get("gpu") == "auto":  # Its options and its requester decide, as without the key.
        del keys["gpu"]
    return keys
