"""Summaries of models, from their files here and from a hub."""

import asyncio
import json
import os
import socket
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import get_session
from safetensors.numpy import save

from fma_ray.model_files import summary
from fma_ray.model_files.kinds import kind_of
from fma_ray.model_files.summary import ModelSummary
from testkit.doubles.hub import PAGE_SIZE, model_hub

NAME = "acme/model"
# Its config names another type than its weights have, as many do.
CONFIG = {"architectures": ["BertModel"], "model_type": "bert", "torch_dtype": "float16"}
WEIGHTS = save({"ids": np.zeros(4, np.int64), "weight": np.zeros(1000, np.float32)})
FILES = {"config.json": json.dumps(CONFIG).encode(), "model.safetensors": WEIGHTS}


@pytest.fixture
def long_look_ups(monkeypatch):
    """The speed of the machine and of the network is not tested."""
    monkeypatch.setattr(summary, "LOOK_UP_DEADLINE_S", 120)
    monkeypatch.setattr(summary.hub, "LOOKUP_TIMEOUT_S", 60)


@pytest.fixture
async def hub(tmp_path, long_look_ups):
    async with model_hub(tmp_path / "cache") as running:
        running.may_download.clear()  # A look-up that downloaded any weights would never end.
        yield running


async def look_up(hub, *args, **env):
    return await asyncio.to_thread(summary.look_up, NAME, args, hub.env | env)


def written(directory, files):
    directory.mkdir(parents=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"pytorch_model.bin": WEIGHTS, "consolidated.safetensors": WEIGHTS},
        {"model.fp32-00001-of-00002.safetensors": WEIGHTS, "model.fp16.safetensors": WEIGHTS},
    ],
)
async def test_the_hub_and_the_disk_give_the_size_of_one_copy_of_the_weights(hub, tmp_path, more):
    hub.push_files(NAME, FILES | more)
    found = await look_up(hub)
    assert (found.checkpoint.file_bytes, found.checkpoint.dtype) == (len(WEIGHTS), "float32")
    assert found.settings() == CONFIG
    assert not (tmp_path / "cache").exists()
    assert found == summary.read(written(tmp_path / "model", FILES | more))


async def test_a_damaged_file_does_not_hide_the_others(hub, tmp_path):
    files = FILES | {"tokenizer_config.json": b"[" * 10**5, "model.safetensors": b"not weights"}
    hub.push_files(NAME, files)
    for found in (await look_up(hub), summary.read(written(tmp_path / "model", files))):
        assert (found.settings(), found.settings("tokenizer_config.json")) == (CONFIG, {})
        assert found.checkpoint.dtype == "float16"


async def test_a_look_up_reads_the_revision_that_the_flags_name(hub):
    old = hub.push_files(NAME, FILES)
    hub.push(NAME, "newer weights")
    assert (await look_up(hub, "--revision", old)).settings() == CONFIG


async def test_a_look_up_uses_the_token_of_the_models_own_variables(hub, tmp_path):
    hub.push_files(NAME, FILES)
    hub.tokens[NAME] = "secret"
    home = written(tmp_path / "home", {"token": b"secret\n"})
    assert await look_up(hub, HF_HOME=str(tmp_path)) == ModelSummary()
    assert (await look_up(hub, HF_TOKEN="secret")).settings() == CONFIG
    assert (await look_up(hub, HF_HOME=str(home))).settings() == CONFIG


@pytest.mark.parametrize("is_offline", [False, True])
async def test_without_the_hub_a_look_up_reads_the_cache(hub, tmp_path, is_offline):
    hub.push(NAME, "newer weights")
    hub.failure = None if is_offline else 403
    env = {"HF_HUB_OFFLINE": "1"} if is_offline else {}
    assert await look_up(hub, **env) == ModelSummary()
    repository, commit = tmp_path / "cache/models--acme--model", "0" * 40
    written(repository / "refs", {"main": commit.encode()})
    written(repository / "snapshots" / commit, FILES)
    assert (await look_up(hub, **env)).settings() == CONFIG


def test_a_look_up_ends_although_the_hub_never_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "LOOK_UP_DEADLINE_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HOME": str(tmp_path)}
        assert summary.look_up(NAME, [], env) == ModelSummary()


def test_a_hub_that_refuses_connections_does_not_break_other_look_ups(tmp_path):
    shared_client = get_session()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HOME": str(tmp_path)}
        assert summary.look_up(NAME, [], env) == ModelSummary()
    assert not shared_client.is_closed


async def test_a_look_up_reads_every_page_of_a_long_listing(hub):
    hub.push_files(NAME, {f"notes/{number}.txt": b"x" for number in range(2 * PAGE_SIZE)} | FILES)
    assert (await look_up(hub)).settings() == CONFIG


def test_nothing_is_known_of_a_path_with_no_model(tmp_path):
    for path in (tmp_path, tmp_path / "missing", tmp_path / "missing.gguf"):
        assert summary.read(path) == ModelSummary()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "generate"),
        ("sentence-transformers/all-MiniLM-L6-v2", "embed"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
        ("openai/whisper-tiny", "transcribe"),
    ],
)
def test_the_real_hub_says_what_a_download_does(
    name, kind, tmp_path, model_directory, long_look_ups
):
    found = summary.look_up(name, [], {**os.environ, "HF_HUB_CACHE": str(tmp_path)})
    assert kind_of(found) == kind
    assert found == summary.read(Path(model_directory(name)))
