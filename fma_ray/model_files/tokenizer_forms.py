"""Gives a tokenizer's files one form, whichever release of transformers has saved them.

Older releases repeat parts of tokenizer.json in other files, and newer ones write out defaults.
A repetition is left out only if it agrees with the original.
"""

from collections.abc import Mapping, Sequence
from typing import Any

Settings = dict[str, Any]
AddedTokens = Sequence[Settings]  # As tokenizer.json lists them.

_UNUSED_KEYS = (
    # These are for a trainer's batches.
    *("max_length", "model_input_names", "pad_to_multiple_of", "pad_token_type_id"),
    *("padding_side", "stride", "truncation_strategy"),
    # Beside a tokenizer.json, transformers ignores these.
    *("add_bos_token", "add_eos_token"),
)
_CONFIG_DEFAULTS = {"backend": "tokenizers", "errors": "replace", "split_special_tokens": False}
_BPE_DEFAULTS = {"byte_fallback": False, "fuse_unk": False, "ignore_merges": False}
_PLAIN_TEMPLATE = [{"Sequence": {"id": "A", "type_id": 0}}]


def tokenizer(settings: Settings) -> Settings:
    """Return the contents of a tokenizer.json, without what changes neither tokens nor text."""
    # A trainer leaves its last padding and truncation here. Each call to the tokenizer sets its
    # own, and takes only the direction of a truncation from the file.
    truncation = (settings.get("truncation") or {}).get("direction", "Right")
    model = _BPE_DEFAULTS | settings["model"]
    # Older releases of the library wrote each pair as one text, with a space between its tokens.
    merges = model.get("merges") or []
    model["merges"] = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    for affix in ("continuing_subword_prefix", "end_of_word_suffix"):
        model[affix] = model.get(affix) or ""
    decoder = settings.get("decoder") or {}
    return settings | {
        "padding": None,
        "truncation": truncation,
        "model": model,
        "pre_tokenizer": _splitter(settings.get("pre_tokenizer") or {}),
        "post_processor": _post_processor(settings.get("post_processor") or {}),
        # This decoder uses none of its options.
        "decoder": "ByteLevel" if decoder.get("type") == "ByteLevel" else decoder,
    }


def config(settings: Settings, added: AddedTokens, template: object) -> Settings:
    """Return the settings of a tokenizer_config.json that matter beside a tokenizer.json."""
    kept = _CONFIG_DEFAULTS | {key: settings[key] for key in settings.keys() - _UNUSED_KEYS}
    by_id = {str(token["id"]): _without_id(token) for token in added}
    if kept.get("added_tokens_decoder") == by_id:
        del kept["added_tokens_decoder"]
    if not kept.get("extra_special_tokens"):
        kept["extra_special_tokens"] = kept.pop("additional_special_tokens", None) or []
    # Naming a token for padding makes it a special token, which matters unless it is one already.
    special = [token["content"] for token in added if token.get("special")]
    if kept.get("pad_token") in (None, *special) and "pad_token" not in str(template):
        kept.pop("pad_token", None)
    name = str(kept.get("tokenizer_class")).replace("PreTrainedTokenizerFast", "TokenizersBackend")
    return kept | {"tokenizer_class": name.removesuffix("Fast")}


def is_repetition(name: str, contents: Settings, settings: Settings, added: AddedTokens) -> bool:
    """Return whether a file says only what the tokenizer's `settings` and added tokens do."""
    if name == "added_tokens.json":
        return contents.items() <= {token["content"]: token["id"] for token in added}.items()
    by_text = {token["content"]: token for token in added}
    return all(_text(token, by_text) == settings.get(key) for key, token in contents.items())


def _text(token: Any, added: Mapping[str, Settings]) -> object:
    """Return the text of a token or of each in a list, unless it has options of its own."""
    if isinstance(token, list):
        return [_text(each, added) for each in token]
    if isinstance(token, dict) and token.items() <= added.get(token["content"], {}).items():
        return token["content"]
    return token


def _without_id(token: Settings) -> Settings:
    return {key: value for key, value in token.items() if key != "id"}


def _splitter(step: Settings) -> Settings:
    if step.get("type") == "Sequence":
        return step | {"pretokenizers": list(map(_splitter, step["pretokenizers"]))}
    if step.get("type") == "ByteLevel":
        return {"use_regex": True} | step | {"trim_offsets": None}
    return step


def _post_processor(step: Settings) -> Settings:
    """Return an empty step in place of one that adds no token to a text."""
    adds_nothing = step.get("type") == "ByteLevel" or step.get("single") == _PLAIN_TEMPLATE
    return {} if adds_nothing else step
