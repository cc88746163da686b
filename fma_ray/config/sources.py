"""A model's `model`, as people copy it from the hub's page, another tool or a file manager."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from fma_ray.config import vllm_args
from fma_ray.model_files import hub

_HUB_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|git@hf\.co:|hf://(?:models/)?", re.I
)
# `openai` and `huggingface` are also owners on the hub, so they count only before another owner.
_LITELLM_PREFIX = re.compile(r"hosted_vllm/|(?:huggingface|openai|vllm)/(?=[^/@]+/[^/])")
_REPOSITORY = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_PAGE = re.compile(
    rf"(?P<name>{_REPOSITORY}?)(?:/(?:discussions|commits)\b.*"
    r"|(?:@|/(?P<view>tree|blob|resolve|raw|commit)/)(?P<revision>refs/pr/\d+|[^/]+)"
    r"(?:/(?P<inside>.+))?)?",
    re.A,
)
_WHOLE_MODEL_FILE = re.compile(
    r"config\.json|(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_GGUF = re.compile(r"\.gguf$|:(UD-)?(I?Q\d|B?F\d\d)\w*$", re.I)
_LFS_POINTER = b"version https://git-lfs"
_WRITE = (
    "Write the model's name on Hugging Face, such as Qwen/Qwen3-8B, or a folder, such as ./qwen"
)


@dataclass(frozen=True)
class Source:
    model: str
    revision: str | None = None


def resolve(text: str, directory: Path | None) -> Source:
    """Return the hub name or the folder that `text` stands for. Raise ValueError if it has none.

    Paths start from `directory`. Without one, no file is looked at.
    """
    if directory is not None and os.path.exists(path := locate(text, directory)):  # noqa: PTH110
        return Source(_model_folder(text, path))
    if not text or hub.is_path(text):
        return Source(text)
    if text.startswith("file:///"):
        return resolve(unquote(text.removeprefix("file://")), directory)
    return _remote(text)


def locate(model: str, directory: Path) -> Path:
    return directory / os.path.expanduser(model)  # noqa: PTH111 (that one can raise)


def is_model_file(path: Path) -> bool:
    """Whether `path` is one of a model's own files, rather than a config of ours."""
    beside_weights = any(path.parent.glob("*.safetensors")) or any(path.parent.glob("*.bin"))
    is_weights = path.suffix in (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".onnx")
    return is_weights or (bool(_WHOLE_MODEL_FILE.fullmatch(path.name)) and beside_weights)


def why_not_a_model(path: Path, engine: str, args: Sequence[str]) -> str | None:
    """Say what keeps a built-in engine from loading a path, if that exists."""
    if hub.has_own_loader(args) or engine not in vllm_args.ENGINES or not os.access(path, os.R_OK):
        return None
    if path.suffix.lower() == ".gguf":
        return f"{path} {hub.GGUF_ADVICE}"
    if not path.is_dir():
        return f"{path} is a file. Name the folder that holds the model's config.json"
    if any((path / name).exists() for name in ("config.json", "params.json")):  # That is Mistral's.
        return _why_no_weights(path)
    if (path / "adapter_config.json").exists():
        return f"{path} holds a LoRA adapter. Merge it into its base model, and name the result"
    if any(path.glob("*.gguf")):
        return f"{path} {hub.GGUF_ADVICE}"
    below = sorted([*path.glob("*/config.json"), *path.glob("snapshots/*/config.json")])
    advice = f"Did you mean {below[-1].parent}?" if below else "Name the model's own folder"
    return f"{path} has no config.json. {advice}"


def _why_no_weights(folder: Path) -> str | None:
    """Find what an interrupted copy, or a clone without Git LFS, has left."""
    files = [file for suffix in hub.WEIGHT_SUFFIXES for file in folder.glob(f"*{suffix}")]
    if not files:
        is_gguf = any(folder.glob("*.gguf"))
        return f"{folder} {hub.GGUF_ADVICE if is_gguf else 'has no .safetensors or .bin weights'}"
    with suppress(OSError), max(files, key=lambda file: file.stat().st_size).open("rb") as largest:
        if largest.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return f"{folder} holds Git LFS pointers in place of weights. Run `git lfs pull` there"
    # Mistral's repositories hold the weights twice, and either form is enough.
    if not any(file.name.startswith("consolidated") for file in files):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            index = json.loads((folder / "model.safetensors.index.json").read_bytes())
            shards = sorted(set(index["weight_map"].values()))
            missing = [shard for shard in shards if not (folder / shard).exists()]
            if missing and missing != shards:  # An index of which no file is there is a stale one.
                return f"{folder} lacks {missing[0]}, which is a part of its weights"
    return None


def _model_folder(text: str, path: Path) -> str:
    """Go from a model's file to its folder, and from the hub cache's folder to its snapshot."""
    if _WHOLE_MODEL_FILE.fullmatch(path.name):
        return str(path.parent)
    with suppress(OSError, ValueError):
        snapshot = path / "snapshots" / (path / "refs/main").read_text().strip()
        if snapshot.is_dir():
            return str(snapshot)
    return text


def _remote(text: str) -> Source:
    if prefix := _HUB_ADDRESS.match(text):
        text = unquote(re.split("[?#]", text[prefix.end() :])[0])
        if re.match(r"(datasets|spaces|collections|papers|docs|blog|models)(/|$)", text):
            raise ValueError(f"is a page of the hub, but not a model's. {_WRITE}")
    elif prefix := _LITELLM_PREFIX.match(text):
        text = text[prefix.end() :]
    elif re.match(r"(s3|gs|az)://", text):  # vLLM reads these itself.
        return Source(text)
    elif cached := re.fullmatch(r"models--([\w.-]+)", text):
        text = cached[1].replace("--", "/")
    is_ollamas = re.match(r"(https?://)?(registry\.)?ollama(_chat|\.com|\.ai)?[/:]", text)
    if "/" in text and _GGUF.search(text) and not is_ollamas:
        raise ValueError(hub.GGUF_ADVICE)
    if is_ollamas or re.fullmatch(rf"{_REPOSITORY}:[\w.-]+", text):
        raise ValueError(
            f"looks like a name of Ollama's, whose models fma-ray cannot serve. {_WRITE}"
        )
    if not (page := _PAGE.fullmatch(text.rstrip("/").removesuffix(".git"))):
        raise ValueError(f"is neither a hub name nor a folder that exists. {_WRITE}")
    if page["inside"] and (page["view"] in ("tree", None) or "/" in page["inside"]):
        raise ValueError("is a folder inside a repository. Download it, and name the local folder")
    return Source(page["name"], None if page["revision"] == "main" else page["revision"])
