"""Reads the names of GGUF models and of their files, and chooses among files. It does no I/O.

A publisher usually offers one model in many quantizations, such as `Qwen3-8B-Q4_K_M.gguf`. A large
one is split into parts, and a vision model has a projector (`mmproj`) in a further file.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

SUFFIX = ".gguf"
DEFAULT_TAG = "latest"  # As in Ollama, this tag means the same as none.
DEFAULT_QUANTIZATION = "Q4_K_M"

_QUANTIZATION = r"(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?F(?:16|32)|FP(?:16|32)|[MN][XV]FP4(?:_MOE)?)"
_QUANTIZATION_IN_NAME = re.compile(rf"(?<![A-Z0-9]){_QUANTIZATION}(?![A-Z0-9])", re.IGNORECASE)
# Without a tag, the quantization that begins with the earliest of these is taken. llama.cpp and
# Ollama also prefer the first.
_PREFERRED = (
    *(DEFAULT_QUANTIZATION, "Q4_K_XL", "Q4_K", "Q4", "MXFP4", "IQ4", "NVFP4", "Q5_K_M", "Q5", "Q6"),
    *("Q8", "Q3_K_M", "Q3", "IQ3", "Q2", "IQ2", "TQ", "IQ1", "Q1", "F16", "FP16", "BF16"),
)
_PREFERRED_FOR_PROJECTORS = ("F16", "BF16", "Q8_0", "F32")
_PART = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)
_PROJECTOR = re.compile("mmproj", re.IGNORECASE)
# A draft model for speculative decoding, which publishers put beside the model that it is for.
_DRAFT = re.compile(r"(^|/)((mtp|eagle3|dflash|dspark)-[^/]*$|MTP/)")
_HUB_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.+-]+)|/(?P<file>.+\.gguf))?",
    re.ASCII | re.IGNORECASE,
)
_GGUF_AS_A_WORD = re.compile(r"(?<![a-z])gguf(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class HubName:
    """A repository on the hub, and which of its files is meant: `org/name:tag`, `org/name/file`."""

    repository: str
    tag: str = ""
    file: str = ""


def is_gguf(model: str) -> bool:
    """Return whether a config's `model` names a GGUF model, judging by its text alone.

    That is a `.gguf` file, a hub name with a tag, or a repository with the word GGUF in its name.
    """
    if is_gguf_file(model):
        return True
    name = _HUB_NAME.fullmatch(model)
    return bool(name and (name["tag"] or _GGUF_AS_A_WORD.search(model.partition("/")[2])))


def as_gguf(model: str) -> str:
    """Add the default tag to a repository's name, if it would otherwise not count as GGUF."""
    tagged = f"{model}:{DEFAULT_TAG}"
    return tagged if is_gguf(tagged) and not is_gguf(model) else model


def is_gguf_file(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def parse_hub_name(model: str) -> HubName:
    """Split a hub name. Any text that has no tag and no file counts as a repository."""
    if match := _HUB_NAME.fullmatch(model):
        return HubName(match["repository"], tag=match["tag"] or "", file=match["file"] or "")
    return HubName(model)


def parts_of(file: str) -> list[str]:
    """Return the names of all parts of the model that `file` belongs to, the first one first."""
    part = _PART.search(file)
    if not part or not 1 <= int(part["number"]) <= int(part["count"]):
        return [file]
    numbers = range(1, int(part["count"]) + 1)
    return [_PART.sub(f"-{number:05}-of-{part['count']}", file) for number in numbers]


def models_among(files: Iterable[str]) -> list[str]:
    """Return the first part of each GGUF model among `files`, in order."""
    firsts = {parts_of(file)[0] for file in files if is_gguf_file(file)}
    return sorted(file for file in firsts if not (_is_projector(file) or _is_auxiliary(file)))


def are_one_model(models: Iterable[str]) -> bool:
    """Return whether these files, by their names, are quantizations of a single model."""
    return len({_model_name(file) for file in models}) == 1


def tags_of(models: Sequence[str]) -> list[str]:
    """Return, for each model, a tag that selects it: its quantization, or else its file's name."""
    return [
        tag if (tag := _quantization(file)) and choose(models, tag) == file else _stem(file)
        for file in models
    ]


def choose(models: Sequence[str], tag: str = "") -> str | None:
    """Return the model that `tag` selects, or the default one. Return None if there is none.

    A tag is a quantization or a file's name, in any case.
    """
    if tag.lower() in ("", DEFAULT_TAG):
        return _most_preferred(models, _PREFERRED)
    wanted = tag.upper()
    # `Q4_K_XL` also selects `UD-Q4_K_XL`, if the plain form is not there.
    for spelling in (wanted, f"UD-{wanted}"):
        matches = [
            file
            for file in models
            if spelling
            in (_quantization(file), _stem(file).upper(), PurePosixPath(file).name.upper())
        ]
        if matches:
            return min(matches, key=len)
    return None


def projector_for(model: str, files: Sequence[str], *, in_repository: bool) -> str | None:
    """Return the vision projector among `files` that belongs to `model`, if there is one.

    A directory may hold unrelated models, and another model's projector makes a start fail. So a
    projector there must bear the model's name, unless the directory holds no other model.
    """
    projectors = [file for file in files if is_gguf_file(file) and _is_projector(file)]
    named = [file for file in projectors if _model_name(file) == _model_name(model)]
    is_only_model = in_repository or are_one_model(models_among(files))
    unnamed = [file for file in projectors if in_repository or _model_name(file) in ("", "model")]
    return _most_preferred(named or (unnamed if is_only_model else []), _PREFERRED_FOR_PROJECTORS)


def _most_preferred(files: Sequence[str], preferred: Sequence[str]) -> str | None:
    def rank(file: str) -> tuple[int, int, str]:
        quantization = _quantization(file).removeprefix("UD-")
        places = (n for n, start in enumerate(preferred) if quantization.startswith(start))
        return next(places, len(preferred)), len(file), file

    return min(files, key=rank, default=None)


def _stem(file: str) -> str:
    """Return a file's name without its directory, its part's number and its suffix."""
    return PurePosixPath(_PART.sub("", file)).stem


def _quantization(file: str) -> str:
    """Return the quantization that a file's name or its directory gives, in capitals, or ""."""
    found = _QUANTIZATION_IN_NAME.findall(file)
    return found[-1].upper() if found else ""


def _model_name(file: str) -> str:
    """Return what a file's name has in common with the other files of its model."""
    bare = _PROJECTOR.sub("", _QUANTIZATION_IN_NAME.sub("", _stem(file)))
    return re.sub(r"[\W_]", "", bare).lower()


def _is_projector(file: str) -> bool:
    return bool(_PROJECTOR.search(PurePosixPath(file).name))


def _is_auxiliary(file: str) -> bool:
    """Return whether it is hidden, a draft model, or the calibration data of a quantization."""
    # A model that was made with such data may say so in its name, and has fewer than 16 bits.
    is_unquantized = _quantization(file) in ("", "F16", "FP16", "BF16", "F32", "FP32")
    is_calibration = is_unquantized and "imatrix" in _stem(file).lower()
    return is_calibration or bool(_DRAFT.search(file)) or PurePosixPath(file).name.startswith(".")
