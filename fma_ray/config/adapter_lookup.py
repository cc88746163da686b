"""Finds which of a config's models are LoRA adapters, and which base each of those names.

A directory, or a repository in the hub's cache, is read on this machine. The hub is asked only
about the other names, and one for which it gives no answer is taken for a whole model.
"""

import os
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fma_ray.cli_flags import flag_value
from fma_ray.config.model_schema import ModelConfig
from fma_ray.model_files import adapter, adapter_hub, hub, locations

_NO_DIRECTORY = Path(os.devnull)  # No relative path exists below it.
_LOOKUP_TIMEOUT_S = 3.0
_LOOKUPS_AT_ONCE = 32
_WHOLE_WEIGHTS_PREFIXES = ("model.", "model-", "pytorch_model", "consolidated")


def find_adapters(
    models: Mapping[str, ModelConfig], directory: Path | None, *, ask_hub: bool
) -> dict[str, Path]:
    """Return the directory with the adapter_config.json of each model that is an adapter.

    Relative paths start at `directory`. If that is None, they are not looked at.
    """
    found: dict[str, Path | None] = {}
    on_hub = {}
    for name, model in models.items():
        if not model.has_built_in_engine:
            continue
        files = locations.find_model(
            model.model, model.args, directory or _NO_DIRECTORY, _env(model)
        )
        if files:
            with suppress(OSError):
                found[name] = files if _is_adapter([f.name for f in files.iterdir()]) else None
        elif ask_hub and _may_be_on_hub(model):
            on_hub[name] = model
    unreachable = threading.Event()
    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
        answers = pool.map(lambda model: _fetch_config(model, unreachable), on_hub.values())
        found |= zip(on_hub, answers, strict=True)
    return {name: path for name in models if (path := found.get(name))}


def _is_adapter(files: Collection[str]) -> bool:
    """Return whether these files are an adapter. Some trainers save the base's config beside it."""
    if adapter.CONFIG_FILE not in files:
        return False
    if any(file.startswith(_WHOLE_WEIGHTS_PREFIXES) for file in files):
        return False
    return "config.json" not in files or any(file in files for file in adapter.WEIGHT_FILES)


def _env(model: ModelConfig) -> dict[str, str]:
    return {**os.environ, **model.env}


def _token(model: ModelConfig) -> str | bool | None:
    """Return the model's own token, False for none at all, or None for that of this process.

    The token of this process is not for a model that names its own hub, or that clears the token.
    """
    if model.env.keys() & {"HF_TOKEN", "HF_ENDPOINT"}:
        return model.env.get("HF_TOKEN") or False
    return None


def _may_be_on_hub(model: ModelConfig) -> bool:
    is_url = ":" in model.model
    return not (hub.is_path(model.model) or is_url or "HF_HUB_OFFLINE" in model.env)


def _fetch_config(model: ModelConfig, unreachable: threading.Event) -> Path | None:
    """If the repository is an adapter, download its config and return the directory with that.

    `unreachable` is set when the hub does not answer, so that the remaining names cost no time.
    """
    from huggingface_hub import HfApi

    if unreachable.is_set():
        return None
    env = _env(model)
    api = HfApi(endpoint=env.get("HF_ENDPOINT"), token=_token(model))
    revision = flag_value(model.args, "--revision")
    cache = locations.hub_cache(env)
    try:
        info = api.model_info(model.model, revision=revision, timeout=_LOOKUP_TIMEOUT_S)
        if not _is_adapter([file.rfilename for file in info.siblings or ()]):
            return None
        file = api.hf_hub_download(
            model.model, adapter.CONFIG_FILE, revision=revision, cache_dir=cache
        )
    except Exception as error:  # Each release of the library raises different types.
        if adapter_hub.is_outage(error):
            unreachable.set()
        return None
    return Path(file).parent
