"""Parses a `model` or an adapter, which people copy from the hub's pages, other tools or a shell.

Each form becomes a plain hub name or a path. One that cannot be served gets an error that says what
to write instead. docs/configuration.md lists the forms.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from fma_ray.model_files import adapter, gguf_names, hub, locations

_HUB_URL_PREFIX = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|git@hf\.co:|hf://(?:models/)?",
    re.IGNORECASE,
)
_OTHER_HUB_PAGE = re.compile(r"(datasets|spaces|collections|papers|docs|blog|models)(/|$)")
# `openai` and `huggingface` are also owners on the hub, so they are prefixes only when an owner and
# a name follow them.
_LITELLM_PREFIX = re.compile(r"hosted_vllm/|(?:huggingface|openai|vllm)/(?=[^/@]+/[^/])")
_OBJECT_STORE_URL = re.compile(r"(s3|gs|az)://")
_CACHE_DIRECTORY_NAME = re.compile(r"models--([\w.-]+)")
_REPOSITORY = r"\w[\w.-]*(?:/\w[\w.-]*)?"
# A repository's name, and perhaps the rest of one of its pages' addresses: `/tree/v2/config.json`.
_REPOSITORY_PAGE = re.compile(
    rf"(?P<name>{_REPOSITORY}?)(?:/(?:discussions|commits)\b.*"
    r"|(?:@|/(?P<view>tree|blob|resolve|raw|commit)/)(?P<revision>refs/pr/\d+|[^/]+)"
    r"(?:/(?P<inside>.+))?)?",
    re.ASCII,
)
_OLLAMA_PREFIX = re.compile(r"(https?://)?(registry\.)?ollama(_chat|\.com|\.ai)?[/:]")
_OLLAMA_NAME_AND_TAG = re.compile(r"\w[\w.-]*:[\w.-]+")
# A GGUF model's tag or file, and any revision: `org/name:Q8_0@v2`, `org/name/blob/v2/q8.gguf`.
_GGUF_IN_REPOSITORY = re.compile(
    r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?P<tag>:[\w.+-]+)?"
    r"(?:(?:@|/(?:blob|resolve|raw)/)(?P<revision>refs/pr/\d+|[^/:]+))?(?P<file>/.+\.gguf)?",
    re.ASCII | re.IGNORECASE,
)
_OBJECT_STORE_ADVICE = "is in an object store. Download it, and name the local copy"
_OLLAMA_ADVICE = (
    "looks like a name in Ollama's library, from which fma-ray does not download. Write the "
    "model's name on Hugging Face, such as Qwen/Qwen3-8B or Qwen/Qwen3-8B-GGUF:Q4_K_M"
)
_ADVICE = (
    "Write the model's name on Hugging Face, such as Qwen/Qwen3-8B, or a directory, such as ./qwen"
)


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files come from."""

    model: str  # A hub name, a path, or the URL of an object store.
    revision: str | None = None  # A branch, a tag or a commit on the hub.


def parse_model_source(text: str, directory: Path | None) -> ModelSource:
    """Return the source that `text` stands for, or raise ValueError if it cannot be served.

    Relative paths start at `directory`. If that is None, no local file is looked at.
    """
    if directory is not None:
        path = locations.expand_path(text, directory)
        if locations.exists(path):
            if path.name in (adapter.CONFIG_FILE, *adapter.WEIGHT_FILES):
                return ModelSource(str(path.parent))
            found = locations.model_directory(path)
            return ModelSource(str(locations.gguf_file_in(found or path) or found or text))
    if _OBJECT_STORE_URL.match(text) and gguf_names.is_gguf_file(text):
        raise ValueError(_OBJECT_STORE_ADVICE)
    # A path may exist only on the engine's node, and vLLM reads object stores by itself.
    if not text or hub.is_path(text) or _OBJECT_STORE_URL.match(text):
        return ModelSource(text)
    if text.startswith("file:///"):
        return parse_model_source(unquote(text.removeprefix("file://")), directory)
    reference = _without_prefix(text)
    if _OLLAMA_PREFIX.match(reference) or _OLLAMA_NAME_AND_TAG.fullmatch(reference):
        raise ValueError(_OLLAMA_ADVICE)
    return _parse_gguf_in_repository(reference) or _parse_repository_page(reference)


def parse_adapter_source(text: str, directory: Path | None) -> str:
    """Return an adapter's path, or its hub name with any revision, as in `org/name@v2`."""
    source = parse_model_source(text, directory)
    if _OBJECT_STORE_URL.match(source.model):
        raise ValueError(_OBJECT_STORE_ADVICE)
    if gguf_names.is_gguf(source.model):
        raise ValueError("is a GGUF adapter. Give its file in the `args` of its model, with --lora")
    return f"{source.model}@{source.revision}" if source.revision else source.model


def _without_prefix(text: str) -> str:
    """Strip what a URL, LiteLLM or the hub's cache puts in front of a repository's name."""
    if prefix := _HUB_URL_PREFIX.match(text):
        url_path, *_ = re.split("[?#]", text[prefix.end() :])
        reference = unquote(url_path)
        if _OTHER_HUB_PAGE.match(reference):
            raise ValueError(f"is a page of the hub, but not a model's. {_ADVICE}")
        return reference
    if prefix := _LITELLM_PREFIX.match(text):
        return text[prefix.end() :]
    if cached := _CACHE_DIRECTORY_NAME.fullmatch(text):
        return cached[1].replace("--", "/")
    return text


def _parse_gguf_in_repository(reference: str) -> ModelSource | None:
    """Return the source for a repository's name with either a tag or a GGUF file, or else None."""
    if gguf_names.is_gguf_file(reference) and "/" not in reference:
        raise ValueError(f"is not a file that exists. If other nodes have it, write ./{reference}")
    found = _GGUF_IN_REPOSITORY.fullmatch(reference)
    if not found or bool(found["tag"]) == bool(found["file"]):
        return None
    revision = None if found["revision"] == "main" else found["revision"]
    return ModelSource(found["name"] + (found["tag"] or found["file"]), revision=revision)


def _parse_repository_page(reference: str) -> ModelSource:
    page = _REPOSITORY_PAGE.fullmatch(reference.rstrip("/").removesuffix(".git"))
    if not page:
        raise ValueError(f"is neither a hub name nor a directory that exists. {_ADVICE}")
    # The page of a file at the top of the repository stands for the repository. Nothing else does.
    inside = page["inside"]
    if inside and (page["view"] in ("tree", None) or "/" in inside):
        raise ValueError("is a directory inside a repository. Download it, and name the local copy")
    revision = page["revision"]
    return ModelSource(page["name"], revision=None if revision == "main" else revision)
