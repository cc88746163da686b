"""Reads what a model's small files and its headers say about it, without loading its weights."""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fma_ray.cli_flags import flag_value
from fma_ray.model_files import checkpoint, gguf_files, gguf_hub, gguf_names, hub, locations
from fma_ray.model_files.checkpoint import Checkpoint
from fma_ray.model_files.gguf_files import GgufModel
from fma_ray.model_files.hub_repository import HubRepository

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer_config.json"
MODULES_FILE = "modules.json"  # It and the next two are those of sentence-transformers.
SENTENCE_FILE = "sentence_bert_config.json"
POOLING_FILE = "1_Pooling/config.json"
_FILES = (CONFIG_FILE, TOKENIZER_FILE, MODULES_FILE, SENTENCE_FILE, POOLING_FILE)
_MAX_FILE_BYTES = 2**24  # The largest real ones have a few MB.

LOOK_UP_DEADLINE_S = 2 * hub.LOOKUP_TIMEOUT_S  # For all of a look-up's requests together.


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """All that a driver needs in order to profile a model. The default says nothing is known."""

    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    configs: Mapping[str, Any] = field(default_factory=dict)  # Its JSON files, by relative path.
    gguf: GgufModel | None = None  # What the header of a GGUF model says.

    def settings(self, name: str = CONFIG_FILE) -> Mapping[str, Any]:
        """Return the object in one of its JSON files, which is empty if there is no such object."""
        content = self.configs.get(name)
        return content if isinstance(content, Mapping) else {}


def read(path: Path) -> ModelSummary:
    """Summarise the model in a directory or a GGUF file. What cannot be read is left unknown."""
    if gguf_names.is_gguf_file(path.name):
        return ModelSummary(gguf=gguf_files.describe(path))
    configs = {}
    for name in _FILES:
        file = path / name
        with suppress(OSError, ValueError, RecursionError):
            if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES:
                configs[name] = json.loads(file.read_bytes())
    return ModelSummary(checkpoint=checkpoint.read(path), configs=configs)


def look_up(name: str, args: Sequence[str], env: Mapping[str, str] = os.environ) -> ModelSummary:
    """Summarise a hub model without downloading it, and without writing to the hub's cache.

    `env` gives the hub's address, the token and the cache. If the hub fails or misses the deadline,
    the copy in the cache is read. Without one nothing is known, and the download will report why.
    """
    answers = []

    def ask() -> None:
        with suppress(Exception):  # Each release of the library raises different types.
            answers.append(_ask_hub(name, args, env))

    if env.get("HF_HUB_OFFLINE", "").upper() not in ("1", "ON", "YES", "TRUE"):
        # A timeout bounds each read, and not a response that trickles in.
        thread = threading.Thread(target=ask, name=f"look up {name}", daemon=True)
        thread.start()
        thread.join(LOOK_UP_DEADLINE_S)
    if answers:
        return answers[0]
    cached = locations.find_model(name, args, Path.cwd(), env)
    return read(cached) if cached else ModelSummary()


def _ask_hub(name: str, args: Sequence[str], env: Mapping[str, str]) -> ModelSummary:
    from huggingface_hub import HfApi

    api = HfApi(endpoint=env.get("HF_ENDPOINT"), token=_token(env) or False)
    repository_name = gguf_names.parse_hub_name(name).repository
    revision = flag_value(args, "--revision")
    repository = HubRepository(api, repository_name, revision, hub.LOOKUP_TIMEOUT_S)
    if gguf_names.is_gguf(name):
        return ModelSummary(gguf=gguf_hub.describe(repository, name, args))
    sizes = repository.file_sizes()
    top_level = (file for file in sizes if "/" not in file)
    weights = {file: sizes[file] for file in checkpoint.loaded_names(top_level)}
    largest = max(weights, key=weights.__getitem__, default="")
    files = [file for file in _FILES if 0 < sizes.get(file, 0) <= _MAX_FILE_BYTES]
    with ThreadPoolExecutor(len(_FILES)) as threads:
        contents = threads.map(partial(_json_on_hub, repository), files)
        dtype = _dtype_on_hub(repository, largest)
        configs = dict(zip(files, contents, strict=True))
    stored = checkpoint.describe(sum(weights.values()), dtype, configs.get(CONFIG_FILE))
    return ModelSummary(checkpoint=stored, configs=configs)


def _token(env: Mapping[str, str]) -> str:
    """Return the hub's token under `env`. The library can answer only for this process's own."""
    file = Path(env.get("HF_TOKEN_PATH") or locations.hub_home(env) / "token")
    return (env.get("HF_TOKEN") or (file.read_text() if locations.exists(file) else "")).strip()


def _json_on_hub(repository: HubRepository, file: str) -> Any:
    """Return what a JSON file holds, or None if it is not valid.

    A failed request raises, because without one of its files a model may seem of another kind.
    """
    with repository.open(file) as response:
        content = response.read()
    with suppress(ValueError, RecursionError):
        return json.loads(content)
    return None


def _dtype_on_hub(repository: HubRepository, file: str) -> str | None:
    """Return the type of the largest tensor in a file, of which only the header is downloaded."""
    if file.endswith(".safetensors"):
        with suppress(Exception):  # The config's type then stands in for it.
            tensors = repository.api.parse_safetensors_file_metadata(
                repository.name, file, revision=repository.revision, timeout=repository.timeout_s
            ).tensors
            largest = max(tensors.values(), key=lambda t: t.data_offsets[1] - t.data_offsets[0])
            return str(largest.dtype)
    return None
