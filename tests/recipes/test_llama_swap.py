"""A llama-swap config becomes one of ours, which serves its models with the real llama-server."""

import subprocess
import sys

import pytest
import yaml

from fma_ray.config import from_mapping, load
from recipes.llama_swap import convert
from testkit import gguf_models
from testkit.processes import FMA, ROOT
from testkit.stack import stack
from testkit.streams import open_stream
from testkit.timing import long_timeouts  # noqa: F401
from tests.docs.pages import code_blocks, examples

PAGE = "docs/from-llama-swap.md"
CMD = "server --port ${PORT}"


def converted(**theirs):
    """Return the models that fma-ray reads from the converted config, and the notes."""
    notes = []
    return from_mapping(convert(theirs, notes.append)).models, notes


@pytest.mark.slow
async def test_the_page(tmp_path):
    [theirs], [example] = code_blocks(PAGE, "yml"), examples(PAGE)
    (tmp_path / "llama-swap.yaml").write_text(theirs)
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    notes = subprocess.check_output(
        ["bash", "-c", f"PATH={FMA.parent}:$PATH; {example.command}"],
        cwd=tmp_path,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert notes == example.output
    assert (tmp_path / "models.yaml").read_text() == code_blocks(PAGE, "yaml")[0]

    gguf_models.make_chat(tmp_path / "models/qwen.gguf", seed=1)
    gguf_models.make_chat(tmp_path / "models/llama.gguf", seed=2)
    gguf_models.make_embedder(tmp_path / "models/embed.gguf")
    async with stack(tmp_path, load(tmp_path / "models.yaml").model_dump()["models"]) as s:

        async def answer(model, **fields):
            reply = (await s.ask(model, prompt="Hello", max_tokens=16, **fields)).json()
            return reply["model"], reply["choices"][0]["text"]

        _, text = await answer("qwen:exact")
        assert await answer("gpt-4o-mini", temperature=0) == ("qwen", text)
        assert (await answer("llama", temperature=0))[1] != text
        embedded = await s.http.post("/v1/embeddings", json={"model": "embed", "input": "hello"})
        assert len(embedded.json()["data"][0]["embedding"]) == gguf_models.WIDTH
        assert embedded.headers["x-fma-start"] == "awake"
        assert await s.states() == {"qwen": "stopped", "llama": "awake", "embed": "awake"}

        async with open_stream(s.http, "qwen", prompt="Hello", max_tokens=16, temperature=0) as got:
            assert await got.end() == "whole"
        assert "".join(event["choices"][0]["text"] for event in got.events) == text
        assert {event["model"] for event in got.events} == {"qwen"}


def test_macros_variables_and_defaults_keep_their_meaning(monkeypatch):
    monkeypatch.setenv("MODELS", "/my models")
    models, notes = converted(
        globalTTL="60",
        apiKeys=["sk-secret"],
        hooks={"on_startup": {"preload": ["other"]}},
        macros={"ctx": 1, "heat": 0.5, "on": True, "run": CMD + " -c ${ctx} -a ${MODEL_ID}\n"},
        models={
            "a": {
                "cmd": "# ${run} isn't a comment\n${run} -m ${env.MODELS}/a.gguf --x ${on}",
                "macros": {"ctx": 2},
                "env": ["A=b=c", "CUDA_VISIBLE_DEVICES=2,3"],
                "aliases": [{"id": "other"}, "a:hot"],
                "checkEndpoint": "none",
                "useModelName": "org/${MODEL_ID}",
                "filters": {
                    "setParams": {"top_p": 0.9},
                    "setParamsByID": {"${MODEL_ID}:hot": {"temperature": "${heat}"}},
                },
            },
            "b": {"cmd": CMD, "ttl": 0, "env": None},
        },
    )
    a, b = models.values()
    assert a.command[3:] == ["-c", "2", "-a", "a", "-m", "/my models/a.gguf", "--x", "true"]
    assert (a.env, a.share.devices, a.aliases, a.preload) == ({"A": "b=c"}, 2, ["other"], True)
    assert (a.health, a.use_model_name, a.idle_sleep) == ("none", "org/a", 60)
    assert a.presets == {"a:hot": {"top_p": 0.9, "temperature": 0.5}}
    assert (b.idle_sleep, b.preload) == (None, False)
    assert [note.partition(" was left out")[0] for note in notes] == [
        "apiKeys",
        "a: CUDA_VISIBLE_DEVICES",
        "a: setParams",
    ]


@pytest.mark.parametrize(
    ("cmd", "expected"),
    [
        ("s --port=8192 -c 8192", "s --port=${PORT} -c 8192"),
        ("s --host=:: --listen localhost:8192", "s --host=127.0.0.1 --listen localhost:${PORT}"),
        (
            "docker run -p 8192:8192 image --host 0.0.0.0 --port 8192",
            "docker run -p 127.0.0.1:${PORT}:8192 image --host 0.0.0.0 --port 8192",
        ),
    ],
)
def test_a_server_is_moved_to_our_port_on_loopback(cmd, expected):
    models, _ = converted(models={"a": {"cmd": cmd, "proxy": "http://localhost:8192"}})
    assert models["a"].command == expected.split()


def test_a_variable_that_holds_the_port_moves_into_the_command():
    env = ["OLLAMA_HOST=127.0.0.1:${PORT}", "A=b"]
    models, notes = converted(models={"a": {"cmd": "ollama serve", "env": env}})
    assert models["a"].command == ["env", env[0], "ollama", "serve"]
    assert (models["a"].env, notes) == ({"A": "b"}, [])


@pytest.mark.parametrize(
    ("groups", "shares"),
    [
        ("g: {members: [a, b]}", "1 1 1"),
        ("g: {swap: false, members: [a, b]}", "1/2 1/2 1"),
        ("g: {swap: false, exclusive: false, members: [a, b]}", "1/3 1/3 1/3"),
        ("g: {swap: false, members: [a, b]}\nh: {persistent: true, members: [c]}", "1/3 1/3 1/3"),
    ],
)
def test_the_models_that_could_run_together_fit_together(groups, shares):
    models = {name: {"cmd": CMD} for name in "abc"}
    models, _ = converted(models=models, groups=yaml.safe_load(groups))
    assert [model.gpu for model in models.values()] == shares.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: [", "line 1, column 10"),
        ("models: {a: {cmd: '${run}'}}", "macro run has no value"),
        ("", "no `models`"),
        ("models: {a: b}", "a has no `cmd`"),
    ],
)
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    command = [sys.executable, ROOT / "recipes/llama_swap.py", tmp_path / "c.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
