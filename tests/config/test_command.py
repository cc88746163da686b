"""A model's `command` is split into words, and never reaches a shell. Its `gpu` may be `auto`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray.config import Config, diff, from_mapping
from fma_ray.engines.command.settings import MODEL, PORT, fill
from fma_ray.launcher.log_store import secrets_of
from fma_ray.launcher.runtime import find_program

SERVER = "models:\n  a:\n    command: server --port ${PORT}"

# Each model's keys, with a piece of its error.
MISTAKES = {
    "command: server --port 8080": "a.command: should hold ${PORT}",
    "command: server --port $${PORT}": "should hold ${PORT}",
    "command: server --port $PORT": "write ${PORT} for the variable PORT",
    "command: ''": "should be a command line",
    "command: {run: server}": "should be a command line",
    "command: --port ${PORT}": "should begin with the server's program",
    "command: A=1 server ${PORT}": "Write `env: {A: VALUE}`",
    "command: A=${PORT} server": "Put the program `env` before it",
    "command: ['server --port ${PORT}']": "has flags in its first word",
    "command: server --port ${port}": "write ${PORT}",
    "command: cd /x && server ${PORT}": "begins with `cd`",
    "command: server ${PORT} | tee log": "does not run in a shell",
    "command: server ${PORT} 2>&1": "does not run in a shell",
    "command: server ${PORT} &": "does not run in a shell",
    "command: server ${PORT} --threads $(nproc)": "does not run in a shell",
    "command: server ${PORT}\n    args: '> log'": "a.args: holds",
    "command: server \u2013port ${PORT}": "typographic dash",
    "command: server ${PORT} --name \u201ca b\u201d": "curly quote",
    "command: server ${PORT} 'a": "No closing quotation",
    "command: server ${PORT} --host 0.0.0.0": "Write --host 127.0.0.1",
    "command: server ${PORT} ${MODEL}": "a.model: is required, because the command uses ${MODEL}",
    "command: server ${PORT} ${MODEL_ID}": "fma-ray has no macros",
    "command: server ${PORT} ${env.HOME}": "write ${HOME} for the variable HOME",
    "command: server ${PORT}\n    engine: vllm": "a.engine: cannot be set together with command",
    "command: server ${PORT}\n    adapters: {b: org/b}": "a.adapters: cannot be loaded",
    "command: server ${PORT}\n    health: http://localhost/health": "should be a path such as",
    "command: server ${PORT}\n    checkEndpoint: /ready": "Write `health` in the model",
    "model: org/a\n    health: /ready": "a.health: is only for a model that has a command",
    "model: org/a\n    args: --seed ${PORT}": "only in a model's command",
    "gpu: 1": "a.model: is required, unless there is a command",
    "model: org/a\n    gpu: automatic": "should be auto, a fraction of a GPU",
}


@pytest.mark.parametrize(("keys", "message"), MISTAKES.items())
def test_a_mistake_is_one_error_that_says_what_to_write(refusal, monkeypatch, keys, message):
    monkeypatch.delenv("PORT", raising=False)
    [error] = refusal(f"models:\n  a:\n    {keys}").splitlines()
    assert message in error


@pytest.mark.parametrize(
    "written",
    [
        "server --port=${PORT} -m ${MODEL} --stop '<|end|> ' --json {\"a\":[1]}",
        "|\n      server --port=${PORT} \\\n      # --old 1\n      -m ${MODEL}\n"
        "      --stop '<|end|> ' --json {\"a\":[1]}",
        "[server, '--port=${PORT}', '-m ${MODEL}', --stop, '<|end|> ', --json, '{\"a\":[1]}']",
    ],
)
def test_a_line_a_block_and_a_list_give_the_same_words(read, monkeypatch, written):
    monkeypatch.setenv("PORT", "80")
    monkeypatch.setenv("MODEL", "not ours")
    model = read(f"models:\n  a:\n    model: hf.co/org/a\n    command: {written}").models["a"]
    words = ["server", "--port=${PORT}", "-m", "${MODEL}", "--stop", "<|end|> ", "--json"]
    assert model.command == [*words, '{"a":[1]}']
    assert model.model == "org/a"


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["$", "{", "}", "${", "PORT", "${PORT}", " ", ";", "'", "a"])))
def test_a_variables_value_reaches_the_server_as_it_is(pieces):
    value = "".join(pieces)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VALUE", value)
        config = from_mapping({"models": {"a": {"command": "server x${VALUE}:${PORT}"}}})
    _, template = config.models["a"].command
    assert fill(template, {PORT: "1", MODEL: "m"}) == f"x{value}:1"


def test_a_hub_revision_is_for_the_download_and_not_for_the_server(read):
    model = read(SERVER + " ${MODEL}\n    model: org/a@v2\n    args: --seed 1").models["a"]
    assert model.args == ["--seed", "1", "--revision", "v2"]
    assert model.engine_args[-3:] == ["${MODEL}", "--seed", "1"]


def test_a_changed_command_restarts_its_model_and_shows_no_secret(read):
    old = read(SERVER + " --api-key sk-the-old-one")
    for text in (" --api-key sk-the-new-one", " --api-key sk-the-old-one\n    health: none"):
        [change] = diff.between(old, read(SERVER + text))
        assert change.kind == "replace"
        assert "sk-the" not in str(change)


def test_a_key_in_the_health_path_is_masked_because_errors_quote_that(read):
    model = read(SERVER + "\n    health: /health?key=sk-of-the-server").models["a"]
    assert "sk-of-the-server" in secrets_of(model, {})


@pytest.mark.parametrize("program", ["${MODEL}", "${MODEL}/serve.sh"])
def test_a_program_among_the_models_own_files_is_not_taken_for_missing(read, tmp_path, program):
    model = read(f"models:\n  a:\n    model: org/a\n    command: {program} ${{PORT}}").models["a"]
    assert find_program(model, tmp_path, {})


@pytest.mark.parametrize("args", ["-tp 1", "--gpu-memory-util 1", "--kv-cache-memory=4G"])
def test_a_flag_that_sizes_the_engine_leaves_it_a_whole_gpu(read, args):
    model = read(f"models:\n  a:\n    model: org/a\n    args: {args}").models["a"]
    assert (model.has_auto_share, str(model.share)) == (False, "a whole GPU")


def test_auto_is_the_default_share_and_turning_to_it_restarts_nothing():
    absent, auto, one, by_flag = (
        Config.model_validate({"models": {"a": {"model": "org/a", **keys}}})
        for keys in ({}, {"gpu": "auto"}, {"gpu": 1}, {"args": "--gpu-memory-utilization 0.5"})
    )
    assert absent == auto
    assert auto.models["a"].has_auto_share
    assert not one.models["a"].has_auto_share
    assert not by_flag.models["a"].has_auto_share
    assert auto.models["a"].settings_digest == one.models["a"].settings_digest
    [change] = diff.between(one, auto)
    assert change.details == ["gpu: 1 -> auto"]
