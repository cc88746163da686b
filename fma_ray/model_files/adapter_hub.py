"""Looks LoRA adapters up on the Hugging Face hub, and downloads them.

A launcher runs `look_up` and `download` as jobs, each for many adapters, in the environment of
their base. Each sends one line of JSON on `channel` for each adapter, with the adapter's `index`.
"""

import json
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from fma_ray.model_files import adapter, adapter_shapes, hub
from fma_ray.model_files.adapter_shapes import AdapterError, Shapes
from fma_ray.model_files.identity import identify

# An adapter's `source`, its known `commit` and the directory of its `base`. The last two may be "".
_Request = Mapping[str, str]


def look_up(channel: socket.socket, adapters: Sequence[_Request]) -> None:
    """Report each adapter's commit and config, or its problem. No weights are downloaded.

    If the hub does not answer, the known commit is used, or else the one in the cache.
    """
    # After one failure of the hub itself, the other adapters do not wait for it in their turn.
    outages: list[Exception] = []

    def look_up_one(request: _Request) -> dict[str, Any]:
        repository, revision = adapter.split_source(request["source"])
        base = _base_shapes(request["base"])
        try:
            if outages:
                raise outages[0]
            commit, config = ask_hub(repository, revision, base)
        except AdapterError:
            raise
        except Exception as error:
            if is_outage(error):
                outages.append(error)
            if request["commit"]:
                return {"commit": request["commit"]}
            if not (directory := _cached(repository, revision)):
                raise
            commit, config = directory.name, adapter.check(directory, base)
        return {"commit": commit, "config": asdict(config)}

    _report_each(_Reporter(channel), adapters, look_up_one)


def download(channel: socket.socket, adapters: Sequence[_Request]) -> None:
    """Download each adapter's commit, and report its directory and identity, or its problem.

    A line without an `index` says only that a download has made progress.
    """
    report = _Reporter(channel)

    def download_one(request: _Request) -> dict[str, Any]:
        repository, _ = adapter.split_source(request["source"])
        commit = request["commit"]
        directory = _cached(repository, commit) or _download(repository, commit, report)
        modified_ns = directory.stat().st_mtime_ns
        adapter.check(directory, _base_shapes(request["base"]))
        return {"path": str(directory), "modified_ns": modified_ns, **asdict(identify([directory]))}

    _report_each(report, adapters, download_one)


def ask_hub(
    repository: str, revision: str | None, base: Shapes
) -> tuple[str, adapter.AdapterConfig]:
    """Return the commit and the config of an adapter that passes every check that is cheap."""
    from huggingface_hub import HfApi, hf_hub_download, model_info

    info = model_info(repository, revision=revision, timeout=hub.LOOKUP_TIMEOUT_S)
    commit = info.sha or ""
    if directory := _cached(repository, commit):
        return commit, adapter.check(directory, base)
    weights = adapter.require_files({file.rfilename for file in info.siblings or ()})
    config_file = hf_hub_download(repository, adapter.CONFIG_FILE, revision=commit)
    config = adapter.read_config(Path(config_file).parent)
    if not weights.endswith(".safetensors"):
        return commit, config
    try:
        header = HfApi().parse_safetensors_file_metadata(repository, weights, revision=commit)
    except Exception:  # The shapes are then checked after the download.
        return commit, config
    shapes = {name: tensor.shape for name, tensor in header.tensors.items()}
    adapter_shapes.require_fit(shapes, config.rank, base)
    return commit, config


def is_outage(error: Exception) -> bool:
    """Return whether the hub itself has failed, so that other lookups would fail too."""
    is_invalid_name = isinstance(error, ValueError)
    return not is_invalid_name and (_status(error) or 500) >= 500


def hub_problem(error: Exception) -> str:
    """Describe a failure without quoting it, because clients see the result."""
    status = _status(error)
    if status in (401, 403, 404) or isinstance(error, ValueError):
        return (
            "it is not a local directory, and the model hub does not have it or refuses access. "
            "Check its name, and HF_TOKEN in its base's `env`"
        )
    cause = f"HTTP {status}" if status else type(error).__name__
    return f"it could not be fetched from the model hub ({cause})"


class _Reporter:
    """Sends lines of JSON from any thread."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._sending = threading.Lock()

    def __call__(self, **fields: object) -> None:
        with self._sending:
            self._channel.sendall(json.dumps(fields).encode() + b"\n")


def _report_each(
    report: _Reporter, adapters: Sequence[_Request], work: Callable[[_Request], dict[str, Any]]
) -> None:
    def report_one(index: int) -> None:
        try:
            report(index=index, **work(adapters[index]))
        except AdapterError as error:
            report(index=index, problem=str(error))
        except Exception as error:  # Each release of the library raises different types.
            report(index=index, problem=hub_problem(error))

    with ThreadPoolExecutor(hub.LOOKUPS_AT_ONCE) as pool:
        pool.map(report_one, range(len(adapters)))


def _download(repository: str, commit: str, on_progress: Callable[[], None]) -> Path:
    from huggingface_hub import model_info, snapshot_download

    info = model_info(repository, revision=commit, timeout=hub.LOOKUP_TIMEOUT_S)
    weights = adapter.require_files({file.rfilename for file in info.siblings or ()})
    directory = snapshot_download(
        repository,
        revision=commit,
        allow_patterns=[adapter.CONFIG_FILE, weights],
        tqdm_class=hub.progress_bar_class(lambda *_: on_progress()),
    )
    # If the hub fails, the library returns whichever files it has cached.
    if not Path(directory, weights).exists():
        raise ConnectionError
    return Path(directory)


def _cached(repository: str, revision: str | None) -> Path | None:
    """Return the adapter's directory in the cache, if that has both its config and its weights."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):
        config = try_to_load_from_cache(repository, adapter.CONFIG_FILE, revision=revision)
        if isinstance(config, str) and adapter.weights_in(Path(config).parent):
            return Path(config).parent
    return None


@cache
def _base_shapes(directory: str) -> Shapes:
    return adapter_shapes.of_base(Path(directory) if directory else None)


def _status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, or None if the hub sent no response."""
    status: int | None = getattr(getattr(error, "response", None), "status_code", None)
    return status or (_status(error.__cause__) if error.__cause__ else None)
