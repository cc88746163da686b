"""Real vLLM, in its CPU build, under `fma serve`."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from fma_ray import Client, EngineSpec, FmaError
from fma_ray.engines import vllm
from tests.support.processes import SMOL, VLLM_PYTHON, alive, environment, serving, wait_for
from tests.support.stack import stack

pytestmark = pytest.mark.slow

ARGS = "--enforce-eager --max-model-len 512 --dtype float32"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PARSE = """
import json, sys
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = make_arg_parser(FlexibleArgumentParser())
parsed = [parser.parse_args(flags) for flags in json.loads(sys.argv[1])]
for args in parsed:
    validate_parsed_serve_args(args)
print(json.dumps([list(parser._option_string_actions), *map(vars, parsed)], default=str))
"""


@pytest.fixture(scope="module")
def python():
    assert VLLM_PYTHON.exists(), "Run `make install-vllm` first."
    return str(VLLM_PYTHON)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder, python):
    models = {
        "smol": {"model": model_folder(SMOL), "args": ARGS, "aliases": ["small"]},
        "gpt2": {"model": model_folder("distilbert/distilgpt2"), "args": ARGS, "sleep_level": 2},
        "embed": {
            "model": model_folder("sentence-transformers/all-MiniLM-L6-v2"),
            "args": "--enforce-eager --dtype float32",
            "hang_timeout": 4,
        },
        "bad-flag": {"model": model_folder(SMOL), "args": "--no-such-flag"},
        "too-large": {"model": model_folder(SMOL), "args": f"{ARGS} --num-gpu-blocks-override 1"},
    }
    config = {"models": models, "engines": {"vllm": {"python": python}}}
    folder = tmp_path_factory.mktemp("vllm")
    # With an empty cache, vLLM has to inspect each architecture, as on a new machine.
    env = environment(VLLM_CACHE_ROOT=str(folder / "cache"))
    with serving(folder, config, "--cpu-devices", "1", env=env) as program:
        yield program


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def admin(server):
    with Client(server.url) as admin:
        yield admin


def tree_of(admin, model):
    admin.wake(model)
    [pid] = [e.pid for e in admin.status().launchers[0].engines if e.model == model]
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def test_two_models_take_turns_and_greedy_output_survives_the_sleep(client):
    def chat():
        request = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 20}
        raw = client.chat.completions.with_raw_response.create(**request)
        return raw.headers["x-fma-start"], raw.parse().choices[0].message.content

    start, text = chat()
    assert (start, "Paris" in text) == ("warm", True)
    assert client.completions.create(model="gpt2", prompt="Hello").model == "gpt2"
    assert chat() == ("hot", text)


def test_a_level_2_sleep_reloads_the_weights(client, admin):
    def complete():
        reply = client.completions.create(model="gpt2", prompt="Hello", temperature=0)
        return reply.choices[0].text

    before = complete()
    assert (admin.sleep("gpt2"), admin.wake("gpt2"), complete()) == ("asleep", "hot", before)
    assert "Reloading" in admin.logs("gpt2")


def test_a_stream_by_alias_finishes_though_a_rival_arrives(client):
    options = {"max_tokens": 30, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = client.chat.completions.create(model="small", messages=QUESTION, **options)
    next(stream)
    assert len(client.embeddings.create(model="embed", input="Hello").data[0].embedding) == 384
    assert list(stream)[-1].choices[0].finish_reason == "length"


def test_vllms_other_routes_work(server, client):
    assert client.responses.create(model="smol", input="Hello", max_output_tokens=4).output_text
    message = {"model": "smol", "messages": QUESTION, "max_tokens": 4}
    assert httpx.post(f"{server.url}/v1/messages", json=message, timeout=60).json()["content"]
    assert httpx.post(f"{server.url}/tokenize", json={"model": "smol", "prompt": "Hi"}).json()[
        "count"
    ]


def test_a_disconnect_aborts_the_request(client, admin):
    options = {"max_tokens": 500, "stream": True, "extra_body": {"ignore_eos": True}}
    with client.completions.create(model="smol", prompt="A", **options) as stream:
        next(stream)
    wait_for(lambda: not any(e.in_flight for e in admin.status().launchers[0].engines), 15)


def test_the_whole_tree_is_forked_and_guarded_on_loopback(admin):
    tree = tree_of(admin, "smol")
    # A fork keeps the address of its parent's stack; a new program gets a random one.
    stacks = {p.name(): Path(f"/proc/{p.pid}/stat").read_text().split()[27] for p in tree}
    ours = Path(f"/proc/{tree[0].parent().ppid()}/stat").read_text().split()[27]
    assert [ours] * 2 == [stack for name, stack in stacks.items() if name.startswith("VLLM::")]
    listening = [c.laddr for p in tree for c in p.net_connections() if c.status == "LISTEN"]
    assert {address.ip for address in listening} == {"127.0.0.1"}
    [port] = {c.laddr.port for c in tree[0].net_connections() if c.status == "LISTEN"}
    for path in ("/sleep", "/collective_rpc", "/v1/completions"):
        assert httpx.post(f"http://127.0.0.1:{port}{path}").status_code == 401


@pytest.mark.parametrize(
    ("child", "how"), [("VLLM::Worker", signal.SIGKILL), ("VLLM::EngineCor", signal.SIGSTOP)]
)
def test_a_request_outlives_a_child_that_dies_or_hangs(client, admin, child, how):
    tree = tree_of(admin, "embed")
    [victim] = [process for process in tree if process.name().startswith(child)]
    victim.suspend()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(client.embeddings.create, model="embed", input="Hello")
        wait_for(lambda: any(e.in_flight for e in admin.status().launchers[0].engines))
        victim.send_signal(how)
        assert len(reply.result().data[0].embedding) == 384
    assert not any(map(alive, tree))


def test_a_stop_leaves_no_process_and_no_shared_memory(admin):
    tree = tree_of(admin, "gpt2")
    shared = {Path(m.path) for p in tree for m in p.memory_maps() if "/dev/shm/psm" in m.path}
    assert shared
    admin.stop("gpt2")
    assert not any(map(alive, tree))
    assert not any(path.exists() for path in shared)


@pytest.mark.parametrize(
    ("model", "cause"),
    [("bad-flag", "unrecognized arguments: --no-such-flag"), ("too-large", "No available memory")],
)
def test_a_failed_start_gives_vllms_own_reason(admin, model, cause):
    with pytest.raises(FmaError, match=cause):
        admin.wake(model)
    assert admin.wake("smol") == "hot"


async def test_with_forking_off_it_starts_as_a_fresh_process(tmp_path, model_folder, python):
    models = {"gpt2": {"model": model_folder("distilbert/distilgpt2"), "args": ARGS}}
    async with stack(tmp_path, models, engines={"vllm": {"python": python, "fork": False}}) as s:
        assert await s.controller.wake("gpt2") == "cold"
        assert "starts cold, as a fresh process" in await s.log("gpt2")
        assert await s.controller.sleep("gpt2") == "asleep"
        assert await s.controller.wake("gpt2") == "hot"


def test_vllms_own_parser_takes_the_flags_for_a_gpu(python):
    def flags(*args, count=1):
        on_gpu = {"device": "cuda", "memory_fraction": 0.85, "device_count": count}
        spec = EngineSpec(names=["a", "org/b"], model="/m", args=args, **on_gpu)
        return vllm.command_line(spec, "127.0.0.1", 1234)

    lines = [
        flags(vllm.CACHE_SIZE_FLAG, "1000"),
        flags("--gpu_memory_utilization=0.3", count=2),
        flags(vllm.MEMORY_FLAG, "0.99", "-pp", "2", count=2),
    ]
    env = environment(**vllm.default_env("cpu"))
    output = subprocess.check_output([python, "-c", PARSE, json.dumps(lines)], env=env)
    known, *parsed = json.loads(output.splitlines()[-1])
    assert [args["gpu_memory_utilization"] for args in parsed] == [0.85, 0.3, 0.85]
    assert [args["tensor_parallel_size"] for args in parsed] == [1, 2, 1]
    assert parsed[0]["kv_cache_memory_bytes"] == 1000
    assert parsed[0]["enable_sleep_mode"] is True
    assert parsed[0]["served_model_name"] == ["a", "org/b"]
    assert parsed[0]["middleware"] == ["fma_ray.engines.vllm.VllmGate"]
    assert set(filter(vllm.is_owned, known)) == vllm.OWNED_FLAGS
