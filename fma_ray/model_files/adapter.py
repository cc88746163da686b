"""Reads a LoRA adapter in PEFT's format, and says why it cannot be served, without loading it.

A fault is raised as an AdapterError, whose text is a clause about the adapter that begins with
"it" or "its". The text names no path, so any client may see it.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fma_ray.model_files import hub, validation
from fma_ray.model_files.adapter_shapes import AdapterError, Shapes, read_shapes, require_fit

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # The first that exists is used.
NO_DIRECTORY = "its directory does not exist"

_DEFAULT_RANK = 8  # PEFT's own.
_NO_WEIGHTS = f"it has no {WEIGHT_FILES[0]}"
_WHOLE_MODEL = "it is a whole model, not an adapter. List it under `models`"
_MERGE_ADVICE = "Merge it into its base with PEFT's merge_and_unload, and serve that as a model"
# An adapter that sets one of these does more than add a product of two matrices to some layers.
_UNSUPPORTED_KEYS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
# Any other value of `init_lora_weights`, such as pissa, rewrites the base's weights at each load.
_HARMLESS_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
_CLASSIFIER_HEADS = ("classifier", "score")


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """What fma-ray needs of an adapter_config.json."""

    base: str  # The hub name or the path of the model that it was trained on, or "" if not given.
    rank: int  # The highest of any of its layers.


def split_source(source: str) -> tuple[str, str | None]:
    """Split a hub name such as `org/name@v2` into the repository and the revision, if any."""
    repository, _, revision = source.partition("@")
    return repository, revision or None


def check(directory: Path, base_shapes: Shapes) -> AdapterConfig:
    """Return the config of the adapter in `directory`, if it is complete and fits its base.

    `base_shapes` come from `adapter_shapes.of_base`. If they are empty, any base is taken to fit.
    """
    config = read_config(directory)
    weights = weights_in(directory)
    if weights is None:
        raise AdapterError(_NO_WEIGHTS)
    if validation.are_lfs_pointers([weights]):
        raise AdapterError("it holds a Git LFS pointer in place of its weights. Run `git lfs pull`")
    if weights.suffix == ".safetensors":
        require_fit(read_shapes(weights), config.rank, base_shapes)
    return config


def weights_in(directory: Path) -> Path | None:
    """Return the file from which the engines would load the adapter, if there is one."""
    return next((directory / name for name in WEIGHT_FILES if (directory / name).exists()), None)


def require_files(files: Collection[str]) -> str:
    """Return which of a repository's `files` holds the weights, if it holds an adapter at all."""
    if CONFIG_FILE not in files:
        raise AdapterError(_WHOLE_MODEL if "config.json" in files else f"it has no {CONFIG_FILE}")
    for name in WEIGHT_FILES:
        if name in files:
            return name
    raise AdapterError(_NO_WEIGHTS)


def read_config(directory: Path) -> AdapterConfig:
    """Return the config of the adapter in `directory`, if that describes a plain LoRA adapter."""
    try:
        # The engines read it as UTF-8 text, so they would fail on a byte order mark.
        fields = json.loads((directory / CONFIG_FILE).read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        raise AdapterError(_why_no_config(directory)) from None
    except OSError as error:
        raise AdapterError(f"its {CONFIG_FILE} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise AdapterError(f"its {CONFIG_FILE} is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"its {CONFIG_FILE} is not valid JSON: {error}") from None
    if not isinstance(fields, dict) or "peft_type" not in fields:
        raise AdapterError(f"its {CONFIG_FILE} has no peft_type, so it is not in PEFT's format")
    if fields["peft_type"] != "LORA":
        kind = json.dumps(fields["peft_type"])
        raise AdapterError(f'its peft_type is {kind}, and only "LORA" is served')
    if feature := _unsupported_feature(fields):
        raise AdapterError(f"it uses {feature}, which the engines cannot serve. {_MERGE_ADVICE}")
    base = fields.get("base_model_name_or_path")
    return AdapterConfig(base=base if isinstance(base, str) else "", rank=_highest_rank(fields))


def other_base_note(trained_on: str, model: str) -> str | None:
    """Return a clause if an adapter was trained on another repository of the hub than `model`.

    This is no error, because people serve an adapter on a mirror, a quantized copy or a fine-tune
    of its base. A directory may be a copy of any model, so a path on either side gets no note.
    """
    if not trained_on or hub.is_path(trained_on) or hub.is_path(model) or "/" not in trained_on:
        return None
    if trained_on.casefold() == model.casefold():
        return None
    return f"it was trained on {trained_on}, not on {model}"


def _why_no_config(directory: Path) -> str:
    if directory.is_file():
        return f"it is a file. Name the directory that holds its {CONFIG_FILE}"
    if not directory.is_dir():
        return NO_DIRECTORY
    if (directory / "config.json").exists():
        return _WHOLE_MODEL
    nested = [config.parent.name for config in directory.glob(f"*/{CONFIG_FILE}")]
    # Of a trainer's checkpoints, this is the one with the highest number.
    last = max(nested, key=lambda name: (len(name), name), default=None)
    advice = f", but its subdirectory {last} has one" if last else ""
    return f"it has no {CONFIG_FILE}{advice}"


def _unsupported_feature(fields: Mapping[str, Any]) -> str | None:
    for key in _UNSUPPORTED_KEYS:
        if fields.get(key):
            return key
    if fields.get("bias", "none") != "none":
        return f"bias: {fields['bias']}"
    if str(fields.get("init_lora_weights")).lower() not in _HARMLESS_INITS:
        return f"init_lora_weights: {fields['init_lora_weights']}"
    saved = fields.get("modules_to_save") or []
    if not isinstance(saved, list) or any(module not in _CLASSIFIER_HEADS for module in saved):
        return "modules_to_save"
    return None


def _highest_rank(fields: Mapping[str, Any]) -> int:
    pattern = fields.get("rank_pattern") or {}
    by_layer = pattern.values() if isinstance(pattern, dict) else [pattern]
    ranks = [fields.get("r", _DEFAULT_RANK), *by_layer]
    if not all(type(rank) is int and rank > 0 for rank in ranks):
        raise AdapterError(f"its {CONFIG_FILE} has a rank that is not a positive whole number")
    return int(max(ranks))
