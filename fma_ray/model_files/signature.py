"""Describes everything about a model but the values of its weights.

Models with equal signatures can use one engine, which keeps its config, its tokenizer and its flags
when it swaps their weights. So any difference counts, unless normal_forms.py knows it as harmless.
Of the weights, only the headers are read, and a few samples of a tied output layer.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fma_ray.cli_flags import flag_name, flag_value
from fma_ray.model_files import checkpoint, normal_forms, tokenizer_forms
from fma_ray.model_files.identity import files_in

_SHAPES = "the tensors' names or shapes"
_TYPES = "the tensors' types"
_CHAT_TEMPLATE = "the chat template"
_CHAT_TEMPLATE_FILE = "chat_template.jinja"
_TOKENIZER_CONFIG = "tokenizer_config.json"
# A tokenizer.json holds all that these do. Only a slow tokenizer reads them beside it.
_VOCABULARY_FILES = ("vocab.json", "vocab.txt", "merges.txt")
_TOKEN_FILES = ("added_tokens.json", "special_tokens_map.json")  # These mostly repeat others.
_WHOLE = ""  # The name of the only item in a part that has no keys worth naming.
_ITEMS_NAMED = 3
_HEAD = "lm_head.weight"
_EMBEDDING = "model.embed_tokens.weight"
_SAMPLES = 16
_SAMPLE_BYTES = 4096
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=|$)")

Part = Mapping[str, str]  # Text that stands for each of a part's items, by the item's name.


class NoSignatureError(Exception):
    """A model's files cannot be described in full. The text is a clause that says why."""


@dataclass(frozen=True)
class Signature:
    """A model's files and settings, in parts whose names are meant for people."""

    parts: Mapping[str, Part]

    @cached_property
    def key(self) -> str:
        """A digest, which is equal exactly for the models that can use one engine."""
        return normal_forms.digest(self.parts)[:32]

    def differences(self, other: "Signature") -> list[str]:
        """Name each part that differs, with its first few items that do. No value is quoted."""
        phrases = []
        for name in {**self.parts, **other.parts}:
            own, others = self.parts.get(name, {}), other.parts.get(name, {})
            if name == _TYPES:  # A tensor that only one of them has is named under its shape.
                items = [item for item in own if others.get(item, own[item]) != own[item]]
            else:
                items = [item for item in {**own, **others} if own.get(item) != others.get(item)]
            if items:
                phrases.append(_phrase(name, sorted(filter(None, items))))
        return phrases

    def has_same_tensors(self, other: "Signature") -> bool:
        """Return whether the tensors have the same names and shapes, whatever their types."""
        return self.parts[_SHAPES] == other.parts[_SHAPES]


def read(
    directory: Path,
    *,
    engine: str,
    args: Sequence[str],
    env: Mapping[str, str],
    share: str,
    inputs: Sequence[Path] = (),
) -> Signature:
    """Return the signature of the model in `directory`, or raise NoSignatureError.

    `inputs` are the files and directories that `args` name.
    """
    try:
        tensors = _tensors(directory)
        parts = {
            _SHAPES: {name: str(tensor.shape) for name, tensor in tensors.items()},
            _TYPES: {name: tensor.dtype for name, tensor in tensors.items()},
            **_small_files(directory, args),
            "the files that args name": _input_files(inputs),
            "args": _flags(args),
            "env": {name: normal_forms.digest(value) for name, value in env.items()},
            "the share of a device": {_WHOLE: share},
            "the engine": {_WHOLE: engine},
        }
    except OSError as error:
        file = Path(error.filename or directory).name
        raise NoSignatureError(f"{file} cannot be read ({error.strerror})") from error
    return Signature({name: part for name, part in parts.items() if part})


def _phrase(part: str, items: Sequence[str]) -> str:
    more = f" and {len(items) - _ITEMS_NAMED} more" if len(items) > _ITEMS_NAMED else ""
    return f"{part} ({', '.join(items[:_ITEMS_NAMED])}{more})" if items else part


def _tensors(directory: Path) -> dict[str, checkpoint.TensorRange]:
    """Return the tensors by name, if the checkpoint is complete and all engines read it alike."""
    files = checkpoint.weight_files(directory)
    if not files:
        raise NoSignatureError("its weights are not in .safetensors files")
    if (directory / "adapter_config.json").exists():
        raise NoSignatureError("its directory also holds an adapter")
    tensors: dict[str, checkpoint.TensorRange] = {}
    for file in files:
        for tensor in _complete_tensors(file):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise NoSignatureError(f"two of its files hold the tensor {tensor.name}")
    _check_index(directory, {file.name for file in files}, set(tensors))
    if _has_redundant_head(directory, tensors):
        del tensors[_HEAD]
    # vLLM may load Mistral's second copy of the weights, whose tensors have other names.
    for file in directory.glob("consolidated*.safetensors"):
        tensors |= {f"{file.name}:{tensor.name}": tensor for tensor in _complete_tensors(file)}
    return tensors


def _complete_tensors(file: Path) -> list[checkpoint.TensorRange]:
    size = file.stat().st_size
    tensors = checkpoint.tensor_ranges(file)
    if max((tensor.end for tensor in tensors), default=None) != size:
        raise NoSignatureError(f"its file {file.name} is incomplete or damaged")
    return tensors


def _has_redundant_head(directory: Path, tensors: Mapping[str, checkpoint.TensorRange]) -> bool:
    """Return whether the output layer is tied to the embedding, and is stored as a copy of it.

    Some bases store such a copy, and their fine-tunes do not. If its values differ, transformers
    does not tie the two, so that model cannot use the engine of one for which it does.
    """
    if not (_HEAD in tensors and _EMBEDDING in tensors):
        return False
    if _json_object(directory / "config.json").get("tie_word_embeddings") is not True:
        return False
    return _samples(tensors[_HEAD]) == _samples(tensors[_EMBEDDING])


def _samples(tensor: checkpoint.TensorRange) -> list[bytes]:
    """Read some of a tensor's bytes, including its last ones, which added tokens would have."""
    size = tensor.end - tensor.start
    length = min(size, _SAMPLE_BYTES)
    starts = [tensor.start + (size - length) * step // _SAMPLES for step in range(_SAMPLES + 1)]
    with tensor.file.open("rb") as file:
        return [os.pread(file.fileno(), length, start) for start in starts]


def _check_index(directory: Path, files: set[str], tensors: set[str]) -> None:
    """Raise NoSignatureError unless the index, or its absence, fits the files and their tensors."""
    index = directory / "model.safetensors.index.json"
    if not index.exists():
        if files != {"model.safetensors"}:
            raise NoSignatureError(f"it has {min(files - {'model.safetensors'})}, but no index")
        return
    weight_map = _json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise NoSignatureError(f"its file {index.name} lists no tensors")
    indexed_files = set(map(str, weight_map.values()))
    if missing := (indexed_files - files) or (weight_map.keys() - tensors):
        raise NoSignatureError(f"it lacks {min(missing)}, which is a part of its weights")
    if unlisted := files - indexed_files:
        raise NoSignatureError(f"it has {min(unlisted)}, which its index does not list")


def _small_files(directory: Path, args: Sequence[str]) -> dict[str, Part]:
    """Return a part for each file that an engine may read, apart from the checkpoint's own."""
    files = {str(file.relative_to(directory)): file for file in files_in(directory)}
    if "config.json" not in files:
        raise NoSignatureError("it has no config.json")
    parts = _tokenizer_parts(files, args)
    for name, file in sorted(files.items()):
        if file.parent == directory and ".safetensors" in name:
            continue
        if name.endswith("config.json"):
            parts[name] = _settings_part(name, _json_object(file))
        else:
            parts[name] = {_WHOLE: normal_forms.file_digest(file)}
    return parts


def _tokenizer_parts(files: dict[str, Path], args: Sequence[str]) -> dict[str, Part]:
    """Describe the tokenizer's config and the chat template.

    Their files are removed from `files`, and so are those that add nothing to a tokenizer.json.
    """
    parts: dict[str, Part] = {}
    config_file = files.pop(_TOKENIZER_CONFIG, None)
    settings = _json_object(config_file) if config_file else {}
    template = settings.pop("chat_template", None)
    if file := files.pop(_CHAT_TEMPLATE_FILE, None):  # It takes precedence.
        template = file.read_text(encoding="utf-8", errors="surrogateescape")
    if template is not None:
        parts[_CHAT_TEMPLATE] = {_WHOLE: normal_forms.digest(template)}
    is_fast = "tokenizer.json" in files and flag_value(args, "--tokenizer-mode") is None
    if is_fast and (added := normal_forms.added_tokens(files["tokenizer.json"])) is not None:
        for name in files.keys() & _VOCABULARY_FILES:
            del files[name]
        with suppress(LookupError, TypeError, AttributeError):  # Odd files are compared whole.
            for name in files.keys() & _TOKEN_FILES:
                if tokenizer_forms.is_repetition(name, _json_object(files[name]), settings, added):
                    del files[name]
            settings = tokenizer_forms.config(settings, added, template)
    if config_file:
        parts[_TOKENIZER_CONFIG] = _settings_part(_TOKENIZER_CONFIG, settings)
    return parts


def _settings_part(file_name: str, settings: Mapping[str, object]) -> Part:
    # The whole has an item too, because an empty file may mean something else than none.
    return {_WHOLE: "", **normal_forms.settings_digests(file_name, settings)}


def _input_files(inputs: Sequence[Path]) -> Part:
    digests = [
        [(file.relative_to(path).parts, _input_digest(file)) for file in sorted(files_in(path))]
        for path in inputs
    ]
    return {_WHOLE: normal_forms.digest(digests)} if inputs else {}


def _input_digest(file: Path) -> str:
    """Return a digest of a file. Weights, such as a draft model's, are too large to be read."""
    if file.suffix in (".safetensors", ".bin"):
        status = file.stat()
        return f"{file.resolve()} {status.st_size} {status.st_mtime_ns}"
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _flags(args: Sequence[str]) -> Part:
    """Return each flag's values, whatever the order of the flags and however they are spelled."""
    values: dict[str, list[str]] = {}
    flag = _WHOLE
    for word in args:
        words = [word]
        if _FLAG.match(word):
            written, equals, attached = word.partition("=")
            # What follows a dot is a key within the flag's value, where an underscore matters.
            name, _, key = written.partition(".")
            flag = flag_name(name) or name
            words = [f".{key}", attached] if equals else [f".{key}"]
        values.setdefault(flag, []).extend(words)
    values.pop("--revision", None)  # It chooses the files, and those are compared themselves.
    return {flag: normal_forms.digest(words) for flag, words in values.items()}


def _json_object(file: Path) -> dict[str, object]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError):
        raise NoSignatureError(f"its file {file.name} is not valid JSON") from None
