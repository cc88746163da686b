"""Digests of a model's small files, which leave out the differences that change no answer.

A fine-tune is saved by another program than its base was, so its files differ in their layout, and
in settings that describe only the training or the saving.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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

# Parsing a tokenizer takes far longer than hashing it, and a base's fine-tunes mostly have the same
# bytes. This maps the digest of a JSON file's bytes to that of its meaning.
_json_digests: dict[tuple[str, str], str] = {}


def digest(value: object) -> str:
    """Return a digest of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def settings_digests(file_name: str, settings: Mapping[str, object]) -> dict[str, str]:
    """Return a digest for each key of a config file that may affect an answer."""
    ignored = _HARMLESS_TOKENIZER_KEYS if file_name == "tokenizer_config.json" else ()
    return {key: digest(value) for key, value in _normal(settings).items() if key not in ignored}


def file_digest(file: Path) -> str:
    """Return a digest of a file's bytes, or for JSON of what they mean."""
    with file.open("rb") as opened:
        of_bytes = hashlib.file_digest(opened, "sha256").hexdigest()
        if file.suffix != ".json":
            return of_bytes
        key = (file.name, of_bytes)
        if key not in _json_digests:
            # The file may have changed meanwhile, so the key has to come from the bytes parsed.
            opened.seek(0)
            contents = opened.read()
            key = (file.name, hashlib.sha256(contents).hexdigest())
            _json_digests[key] = _json_digest(file.name, contents) or key[1]
        return _json_digests[key]


def _json_digest(file_name: str, contents: bytes) -> str | None:
    try:
        value = json.loads(contents)
        return digest(_normal_tokenizer(value) if file_name == "tokenizer.json" else value)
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


def _normal_tokenizer(tokenizer: dict[str, Any]) -> dict[str, Any]:
    # A trainer leaves its last padding and truncation here. Each call to the tokenizer sets its
    # own, and takes only the direction of a truncation from the file.
    tokenizer["padding"] = None
    tokenizer["truncation"] = (tokenizer.get("truncation") or {}).get("direction", "Right")
    # Older releases of the library wrote each pair as one text, with a space between its tokens.
    merges = tokenizer["model"].get("merges") or []
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    tokenizer["model"]["merges"] = pairs
    return tokenizer
