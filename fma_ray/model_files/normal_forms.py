"""Digests of a model's small files, which leave out the differences that change no answer.

A fine-tune is saved by another program than its base was, so its files differ in their layout, and
in settings that describe only the training or the saving.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fma_ray.model_files import config_forms, tokenizer_forms

# These are left out of every config, at any depth.
_HARMLESS_KEYS = frozenset(
    {
        "_attn_implementation_autoset",
        "_commit_hash",
        "_from_model_config",
        "_name_or_path",
        "attention_dropout",
        "gradient_checkpointing",
        "initializer_range",
        "transformers.js_config",
        "transformers_version",
        "unsloth_fixed",
        "unsloth_version",
        "use_cache",
    }
)
# These say where a tokenizer was loaded from.
_HARMLESS_TOKENIZER_KEYS = frozenset(
    {"is_local", "local_files_only", "name_or_path", "special_tokens_map_file", "tokenizer_file"}
)
_FORMS_BY_FILE = {
    "config.json": config_forms.model_config,
    "generation_config.json": config_forms.generation_config,
}


class _Meaning(NamedTuple):
    digest: str
    added_tokens: tokenizer_forms.AddedTokens | None = None  # Only a tokenizer.json has them.


# Parsing a tokenizer takes far longer than hashing it, and a base's fine-tunes mostly have the same
# bytes. This maps the digest of a JSON file's bytes to its meaning.
_meanings: dict[tuple[str, str], _Meaning] = {}


def digest(value: object) -> str:
    """Return a digest of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def settings_digests(file_name: str, settings: Mapping[str, object]) -> dict[str, str]:
    """Return a digest for each key of a config file that may affect an answer."""
    ignored = _HARMLESS_TOKENIZER_KEYS if file_name == "tokenizer_config.json" else ()
    normal = _FORMS_BY_FILE.get(file_name, dict)(_normal(settings))
    return {key: digest(value) for key, value in normal.items() if key not in ignored}


def file_digest(file: Path) -> str:
    """Return a digest of a file's bytes, or for JSON of what they mean."""
    return _read(file).digest


def added_tokens(tokenizer_file: Path) -> tokenizer_forms.AddedTokens | None:
    """Return the added tokens of a tokenizer.json, or None if it is not a valid one."""
    return _read(tokenizer_file).added_tokens


def _read(file: Path) -> _Meaning:
    with file.open("rb") as opened:
        of_bytes = hashlib.file_digest(opened, "sha256").hexdigest()
        if file.suffix != ".json":
            return _Meaning(of_bytes)
        key = (file.name, of_bytes)
        if key not in _meanings:
            # The file may have changed meanwhile, so the key has to come from the bytes parsed.
            opened.seek(0)
            contents = opened.read()
            key = (file.name, hashlib.sha256(contents).hexdigest())
            _meanings[key] = _parse(file.name, contents) or _Meaning(key[1])
        return _meanings[key]


def _parse(file_name: str, contents: bytes) -> _Meaning | None:
    try:
        value = json.loads(contents)
        if file_name != "tokenizer.json":
            return _Meaning(digest(value))
        return _Meaning(digest(tokenizer_forms.tokenizer(value)), value.get("added_tokens") or [])
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _normal(value: Any) -> Any:
    """Return a config's value without its harmless keys, and with one spelling for the rest."""
    if isinstance(value, Mapping):
        kept = {key: _normal(item) for key, item in value.items() if key not in _HARMLESS_KEYS}
        # transformers has renamed this key, and prefers the new name.
        old_dtype, dtype = kept.pop("torch_dtype", None), kept.pop("dtype", None)
        return {**kept, "dtype": dtype or old_dtype} if dtype or old_dtype else kept
    if isinstance(value, list):
        return [_normal(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
