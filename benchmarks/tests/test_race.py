"""The race's timing, checks, conversion and reports. No contestant runs here."""

import json
import os
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from safetensors.numpy import save_file

from benchmarks import memory
from benchmarks.race import chart, chat, gguf_file, peers, report, suite
from benchmarks.race.contestant import RunningContestant
from benchmarks.race.models import as_chat_models, chat_template
from benchmarks.race.report import Contestant
from benchmarks.race.run import Measurements, run
from fma_ray.processes.linux import memory_file

USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":2}}\n\n'


def event(**delta):
    return f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n".encode()


def result(switches_s, tokens_per_s=10):
    return Measurements(
        first_answer_s=1,
        switches_s={"a": switches_s},
        awake_s={"a": [0.1]},
        concurrent_tokens={"a": tokens_per_s},
        concurrent_s={"a": 1},
        host_bytes=[2**30],
        gpu_bytes=[0],
    )


def fake_contestant(asked, answer="Paris", start="hot"):
    async def complete(request):
        fields = await request.json()
        asked.append((fields["model"], fields["messages"][0]["content"]))
        return web.Response(body=event(content=answer) + USAGE, headers={"x-fma-start": start})

    @asynccontextmanager
    async def serving(bench):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", complete)
        async with TestServer(app, host="127.0.0.1") as server:
            urls = dict.fromkeys(bench.weights, str(server.make_url("")))
            yield RunningContestant(
                urls=urls, first_answer_s=1, switch_headers={b"x-fma-start": b"hot"}
            )

    return serving


@pytest.fixture
def bench():
    return SimpleNamespace(weights={"a": "", "b": ""}, gpus=[])


@pytest.fixture
def tiny_gpt2(tmp_path):
    (directory := tmp_path / "Tiny").mkdir()
    config = dict.fromkeys(["n_positions", "n_embd", "n_head", "n_layer"], 1)
    config |= {"model_type": "gpt2", "layer_norm_epsilon": 1e-5}
    (directory / "config.json").write_text(
        json.dumps(config | {"bos_token_id": 0, "eos_token_id": 0})
    )
    tokenizer = {"pre_tokenizer": {"type": "ByteLevel"}, "added_tokens": []}
    tokenizer["model"] = {"vocab": {"a": 0, "aa": 1}, "merges": [["a", "a"]]}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    save_file({"h.0.mlp.c_fc.weight": np.ones((1, 4), "f4")}, directory / "model.safetensors")
    return directory


def test_the_first_token_is_when_the_first_event_with_text_is_complete():
    first = event(content="Hi")
    pieces = [event(role="assistant", content=""), first[:9], first[9:], event(content="!"), USAGE]
    response = chat.parse_stream(enumerate([*pieces, b"data: [DONE]\n\n"]), {})
    assert (response.first_token_at, response.text, response.completion_tokens) == (2, "Hi!", 2)


def test_a_stream_that_ends_in_an_error_is_not_an_answer():
    with pytest.raises(ValueError, match="out of memory"):
        chat.parse_stream(enumerate([event(content="a"), b'data: {"error":"out of memory"}\n']), {})


async def test_every_timed_request_is_a_switch_and_all_get_the_same_distinct_questions(bench):
    first, second, prompt_tokens = [], [], {}
    measured = await run(fake_contestant(first), bench, 5, prompt_tokens)
    await run(fake_contestant(second), bench, 5, prompt_tokens)
    assert "".join(model for model, _ in first[:7]) == "ab" + "ababa"
    assert {model: len(times) for model, times in measured.switches_s.items()} == {"a": 3, "b": 2}
    assert measured.concurrent_tokens == {"a": 16, "b": 16}
    assert sorted(first) == sorted(second)
    assert len({question for _, question in first[2:]}) == len(first[2:])


@pytest.mark.parametrize(
    ("behaviour", "prompt_tokens", "message"),
    [
        ({"answer": "Lyon"}, {}, "Lyon"),
        ({"start": "warm"}, {}, "should carry"),
        ({}, {"b": 30}, "templates differ"),
    ],
)
async def test_a_contestant_that_does_other_work_stops_the_race(
    bench, behaviour, prompt_tokens, message
):
    with pytest.raises(RuntimeError, match=message):
        await run(fake_contestant([], **behaviour), bench, 1, prompt_tokens)


def test_shared_memory_counts_while_nothing_maps_it(monkeypatch):
    with memory_file("weights") as file:
        os.posix_fallocate(file.fileno(), 0, 2**27)
        shared_bytes = memory.shared_bytes()
    assert shared_bytes > 2**26
    # Other programs free their shared memory at any time, so this reading has to stay.
    monkeypatch.setattr(memory, "shared_bytes", lambda: shared_bytes)
    assert memory.host_bytes(shared_bytes - 2**27) > 2**26


def test_each_percentile_is_judged_against_the_peer_that_is_better_at_it():
    results = {
        Contestant.FMA_VLLM: result([0.25, 1], tokens_per_s=20),
        Contestant.OLLAMA: result([1, 5], tokens_per_s=40),
        Contestant.LLAMA_CPP: result([1.5, 2]),
    }
    judged = [(figure.value, figure.met) for figure in report.figures(results)]
    assert judged == [(4, True), (2, False), (0.5, False)]


@pytest.mark.parametrize("alone", Contestant)
def test_a_figure_that_lacks_a_side_is_left_out(alone):
    results = {alone: result([1])}
    assert not list(report.figures(results))
    assert report.TITLES[alone] in report.summary(results)
    ElementTree.fromstring(report.picture(results, ""))


def test_contestants_are_chosen_by_name_and_the_peers_stay_off_a_gpu():
    assert suite.choose("", has_gpu=False) == list(Contestant)
    assert suite.choose("ollama,fma-torch", has_gpu=True) == [Contestant.FMA_TORCH]
    with pytest.raises(SystemExit, match="Choose from"):
        suite.choose("olama", has_gpu=False)


def test_a_base_model_gets_a_chat_template_that_ollama_applies_too(tiny_gpt2, tmp_path):
    models = as_chat_models({"org/Tiny": str(tiny_gpt2)}, tmp_path / "models")
    assert chat_template(tiny_gpt2) is None
    text = peers.modelfile(Path("tiny.gguf"), chat_template(Path(models["tiny"])))
    assert 'Rome.\nQ: {{ .Prompt }}\nA:"""' in text


def test_a_gguf_file_is_reused_until_the_weights_change(tiny_gpt2, tmp_path):
    old = gguf_file.cached("tiny", tiny_gpt2, tmp_path / "cache")
    written_ns = old.stat().st_mtime_ns
    assert gguf_file.cached("tiny", tiny_gpt2, tmp_path / "cache").stat().st_mtime_ns == written_ns

    save_file({"h.0.mlp.c_fc.weight": np.full((1, 4), 2, "f4")}, tiny_gpt2 / "model.safetensors")
    [tensor] = gguf.GGUFReader(gguf_file.cached("tiny", tiny_gpt2, tmp_path / "cache")).tensors
    assert (tensor.name, tensor.data.dtype) == ("blk.0.ffn_up.weight", np.float16)
    assert tensor.data.tolist() == [[2]] * 4
    assert not old.exists()


def test_rotary_rows_are_interleaved_within_each_head():
    rows = gguf_file.interleave_rotary_rows(np.arange(8), heads=2)
    assert rows.tolist() == [0, 2, 1, 3, 4, 6, 5, 7]


def test_the_charts_bars_are_to_scale_and_its_text_stays_text():
    panel = chart.Panel(title="Wait", unit="s", values=[10, 20, 50])
    picture = ElementTree.fromstring(chart.draw(["<a>", "b", "c"], {"<a>", "b"}, [panel], "&"))
    _, a, b, c = picture.findall("{*}rect")
    assert int(c.get("width")) == 5 * int(a.get("width"))
    assert a.get("fill") == b.get("fill") != c.get("fill")
    assert {"<a>", "&", "10.0 s"} <= {text.text for text in picture.findall("{*}text")}
