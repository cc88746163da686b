"""Real vLLM, in its CPU build, under `fma serve`."""

import io
import json
import re
import signal
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml

from fma_ray import Client, EngineSpec, FmaError
from fma_ray.engines.vllm import driver, flags
from fma_ray.engines.vllm.server import command_line
from fma_ray.protocol.engine_http import INFERENCE_PATHS
from testkit.processes import FMA, SMOL, VLLM_PYTHON, alive, environment, serving, wait_for
from testkit.stack import stack

pytestmark = pytest.mark.slow

MIB = 2**20
GPT2 = "distilbert/distilgpt2"
ARGS = "--dtype float32"  # The default on a CPU without bfloat16. Outputs compare only in this.
STOCK_WORKER = "--worker-cls vllm.v1.worker.cpu_worker.CPUWorker"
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
GPU_PATCHES = """
import json, os
from vllm.config import ModelConfig, PassConfig
from vllm.utils import system_utils
from fma_ray.engines.vllm import patches

PassConfig.default_fi_allreduce_fusion_max_size_mb  # It is there to be replaced.
PassConfig.default_fi_allreduce_fusion_max_size_mb = staticmethod(lambda: {2: os.getpid()})
patches.fork_children(on_gpu=True)
elsewhere = PassConfig().flashinfer_max_size(2) != os.getpid() * 2**20

configs = [ModelConfig(os.path.abspath(name)) for name in ("base", "tuned", "other")]
keys = [len({config.compute_hash() for config in configs})]
patches.share_compile_cache()
keys.append(len({config.compute_hash() for config in configs}))

methods = []
for status in (0, 3):
    patches.cuda_status_after_fork = lambda: status
    methods.append(system_utils.get_mp_context().get_start_method())
report = {"compile_keys": keys, "looked_up_elsewhere": elsewhere, "start_methods": methods}
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def python():
    assert VLLM_PYTHON.exists(), "Run `make install-vllm` first."
    return str(VLLM_PYTHON)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder, python):
    models = {
        "smol": {"model": model_folder(SMOL), "args": ARGS, "aliases": ["small"]},
        "impatient": {"model": model_folder(GPT2), "args": ARGS, "drain_timeout": 0},
        "stock": {"model": model_folder(GPT2), "args": f"{ARGS} {STOCK_WORKER}", "sleep_level": 2},
        "gpt2": {"model": model_folder(GPT2), "args": ARGS, "sleep_level": 2},
        "embed": {
            "model": model_folder("sentence-transformers/all-MiniLM-L6-v2"),
            "env": {"VLLM_CPU_NUM_OF_RESERVED_CPU": "1"},  # So its worker is a process of its own.
            "hang_timeout": 4,
        },
        "whisper": {"model": model_folder("openai/whisper-tiny"), "start_timeout": "2m"},
        "bad-flag": {"model": model_folder(SMOL), "args": "--no-such-flag"},
        "too-large": {
            "model": model_folder(SMOL),
            "args": "--max-model-len 512 --num-gpu-blocks-override 1",
        },
    }
    config = {"models": models, "engines": {"vllm": {"python": python}}}
    folder = tmp_path_factory.mktemp("vllm")
    # With an empty cache, vLLM has to inspect each architecture, as on a new machine.
    env = environment(VLLM_CACHE_ROOT=str(folder / "cache"), XDG_CACHE_HOME=str(folder))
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


def engine_of(admin, model):
    [engine] = [e for e in admin.status().launchers[0].engines if e.model == model]
    return engine


@pytest.mark.parametrize(
    ("model", "source", "tier"),
    [("smol", SMOL, "host"), ("gpt2", GPT2, "disk"), ("stock", GPT2, None)],
)
def test_log_probabilities_are_transformers_own_through_sleeps(
    client, admin, model_folder, model, source, tier
):
    import torch
    from transformers import AutoModelForCausalLM

    def log_probabilities():
        options = {"max_tokens": 6, "temperature": 0, "logprobs": 1}
        options["extra_body"] = {"return_token_ids": True}
        [choice] = client.completions.create(model=model, prompt=prompt, **options).choices
        return choice.token_ids, choice.logprobs.token_logprobs

    prompt = list(range(1000, 1020))
    admin.stop(model)
    tokens, before = log_probabilities()
    network = AutoModelForCausalLM.from_pretrained(model_folder(source), dtype="float32")
    with torch.inference_mode():
        logits = network(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    best = logits.log_softmax(-1).max(-1)
    assert (tokens, before) == (
        best.indices.tolist(),
        pytest.approx(best.values.tolist(), abs=1e-3),
    )
    for _ in range(2):
        assert (admin.sleep(model), engine_of(admin, model).tier) == ("asleep", tier)
        assert log_probabilities() == (tokens, before)
    said = [note for note in admin.status().notes if f"{model} has no image" in note]
    assert ["--worker-cls of its own" in note for note in said] == ([] if tier else [True])


@pytest.mark.parametrize(
    ("model", "weights_mib", "cache_mib"), [("smol", 0, 38), ("gpt2", 312, 31)]
)
def test_the_cache_takes_memory_as_it_is_used_and_a_sleep_frees_it(
    client, admin, model, weights_mib, cache_mib
):
    def held_mib():
        return sum(process.memory_full_info().uss for process in tree) / MIB

    tree = tree_of(admin, model)
    client.completions.create(model=model, prompt=list(range(1000, 1900)), max_tokens=1)
    awake_mib, image_mib = held_mib(), engine_of(admin, model).image_bytes / MIB
    assert awake_mib < image_mib + 900  # The cache alone could hold 1,024.
    admin.sleep(model)
    assert awake_mib - held_mib() > weights_mib + cache_mib


def test_a_request_that_is_cut_off_stops_generating(client, admin):
    admin.wake("impatient")
    # Ten minutes of work, which the sleep would wait for until its own deadline had ended it.
    options = {"max_tokens": 1000, "n": 128, "extra_body": {"ignore_eos": True}}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(client.completions.create, model="impatient", prompt="A", **options)
        wait_for(lambda: engine_of(admin, "impatient").in_flight)
        assert admin.sleep("impatient") == "asleep"
        assert reply.exception().code == "drain_timeout"
    assert admin.wake("impatient") == "hot"
    admin.stop("impatient")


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
    batch = {"model": "smol", "messages": [QUESTION] * 2, "max_tokens": 2}
    reply = httpx.post(f"{server.url}/v1/chat/completions/batch", json=batch, timeout=60)
    assert len(reply.json()["choices"]) == 2
    pooled = httpx.post(f"{server.url}/pooling", json={"model": "embed", "input": "Hi"}, timeout=60)
    assert pooled.json()["data"]
    assert httpx.post(
        f"{server.url}/tokenize", json={"model": "smol", "prompt": "Hi"}, timeout=60
    ).json()["count"]


def test_a_disconnect_aborts_the_request(client, admin):
    options = {"max_tokens": 500, "stream": True, "extra_body": {"ignore_eos": True}}
    with client.completions.create(model="smol", prompt="A", **options) as stream:
        next(stream)
    wait_for(lambda: not any(e.in_flight for e in admin.status().launchers[0].engines), 15)


def test_the_whole_tree_is_forked_and_guarded_on_loopback(admin):
    tree = tree_of(admin, "embed")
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


def test_a_crash_of_the_engine_core_costs_only_the_request_that_it_was_on(client, admin):
    [core] = [p for p in tree_of(admin, "gpt2") if p.name().startswith("VLLM::EngineCor")]
    core.suspend()
    with ThreadPoolExecutor() as pool:
        replies = []
        for _ in range(2):
            replies.append(pool.submit(client.completions.create, model="gpt2", prompt="Hello"))
            wait_for(lambda: engine_of(admin, "gpt2").in_flight == len(replies))
        core.send_signal(signal.SIGABRT)
        core.resume()
        assert "crashed on this request" in str(replies[1].exception())
        assert replies[0].result().choices


def test_a_sleeper_whose_core_dies_is_ended_long_before_hang_timeout(admin):
    tree = tree_of(admin, "gpt2")
    admin.sleep("gpt2")
    [core] = [process for process in tree if process.name().startswith("VLLM::EngineCor")]
    core.kill()
    wait_for(lambda: not any(map(alive, tree)), 30)


def test_a_stop_leaves_no_process_and_no_shared_memory(admin):
    tree = tree_of(admin, "embed")
    shared = {Path(m.path) for p in tree for m in p.memory_maps() if "/dev/shm/psm" in m.path}
    assert shared
    admin.stop("embed")
    assert not any(map(alive, tree))
    assert not any(path.exists() for path in shared)


@pytest.mark.parametrize(
    ("model", "cause"),
    [("bad-flag", "unrecognized arguments: --no-such-flag"), ("too-large", "No available memory")],
)
def test_a_failed_start_gives_vllms_own_reason(admin, model, cause):
    admin.wake("smol")
    with pytest.raises(FmaError, match=cause):
        admin.wake(model)
    assert admin.wake("smol") == "hot"


async def test_with_forking_off_it_starts_as_a_fresh_process(tmp_path, model_folder, python):
    models = {"gpt2": {"model": model_folder(GPT2), "args": ARGS}}
    async with stack(tmp_path, models, engines={"vllm": {"python": python, "fork": False}}) as s:
        assert await s.controller.admin.wake("gpt2") == "cold"
        assert "starts cold, as a fresh process" in await s.log("gpt2")
        assert await s.controller.admin.sleep("gpt2") == "asleep"
        assert (await s.engines())["gpt2"].tier == "host"  # So a spawned child found our worker.
        assert await s.controller.admin.wake("gpt2") == "hot"


def test_an_apply_with_a_flag_that_vllm_refuses_leaves_the_model_serving(server, admin):
    admin.wake("smol")
    pid, config = engine_of(admin, "smol").pid, yaml.safe_load(server.config.read_text())
    for args, cause in [
        ("--max-model-lenn 512", "--max-model-lenn.*--max-model-len"),
        ("--max-model-len 999999", "--max-model-len is more than the model allows"),
    ]:
        config["models"]["smol"]["args"] = args
        with pytest.raises(FmaError, match=cause):
            admin.apply(config)
    assert admin.wake("smol") in ("awake", "hot")
    assert engine_of(admin, "smol").pid == pid


def test_check_asks_vllm_about_the_flags(tmp_path, python):
    flags = {"good": "--max-model-len 4k -O0", "typo": "--max-model-lenn 8", "bad": "--dtype f8"}
    models = {name: {"model": SMOL, "args": args} for name, args in flags.items()}
    config = {"models": models, "engines": {"vllm": {"python": python}}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    command = [FMA, "check", tmp_path / "c.yaml"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, re.findall(r"models\.(\w+)", done.stderr)) == (1, ["bad", "typo"])


def test_whisper_transcribes(client, admin):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 44100, 0, "NONE", ""))  # Not Whisper's rate, so it is resampled.
        file.writeframes(bytes(2 * 44100))
    options = {"language": "en", "extra_body": {"max_completion_tokens": 4}}
    file = ("a; name=model;.wav", sound.getvalue())
    assert client.audio.transcriptions.create(model="whisper", file=file, **options).text
    admin.stop("whisper")


def test_vllms_own_parser_takes_the_flags_for_a_gpu(python):
    def line(*args, count=1):
        on_gpu = {"device": "cuda", "memory_fraction": 0.85, "device_count": count}
        spec = EngineSpec(names=["a", "org/b"], model="/m", args=args, **on_gpu)
        return command_line(spec, "127.0.0.1", 1234)

    lines = [
        line(flags.CACHE_SIZE_FLAG, "1000"),
        line("--gpu_memory_utilization=0.3", count=2),
        line(flags.MEMORY_FLAG, "0.99", "-pp", "2", count=2),
    ]
    env = environment(**driver.CPU_ENV)
    output = subprocess.check_output([python, "-c", PARSE, json.dumps(lines)], env=env)
    known, *parsed = json.loads(output.splitlines()[-1])
    assert [args["gpu_memory_utilization"] for args in parsed] == [0.85, 0.3, 0.85]
    assert [args["tensor_parallel_size"] for args in parsed] == [1, 2, 1]
    assert parsed[0]["kv_cache_memory_bytes"] == 1000
    assert parsed[0]["enable_sleep_mode"] is True
    assert parsed[0]["served_model_name"] == ["a", "org/b"]
    assert parsed[0]["middleware"] == ["fma_ray.engines.vllm.server.VllmGate"]
    assert set(filter(flags.is_owned, known)) == flags.OWNED_FLAGS


def test_the_gpu_worker_copies_out_only_what_changes_and_brings_back_every_byte(python, tmp_path):
    command = [python, "-m", "testkit.doubles.cuda_driver", tmp_path]
    output = subprocess.check_output(command, env=environment(**driver.CPU_ENV))
    assert json.loads(output.splitlines()[-1]) == {
        "image_bytes": 48 * MIB,
        "why_no_image": None,
        "intact": [True] * 3,
        "copied_out": [2 * MIB] * 3,
    }


def test_the_patches_for_a_gpu_fit_the_installed_vllm(python, model_folder, tmp_path):
    for name, changes in {"base": {}, "tuned": {}, "other": {"rope_theta": 5.0}}.items():
        config = json.loads(Path(model_folder(SMOL), "config.json").read_text())
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | changes))
    env = environment(**driver.CPU_ENV)
    output = subprocess.check_output([python, "-c", GPU_PATCHES], env=env, cwd=tmp_path)
    assert json.loads(output.splitlines()[-1]) == {
        "compile_keys": [3, 2],
        "looked_up_elsewhere": True,
        "start_methods": ["fork", "spawn"],
    }


def test_the_words_and_routes_that_we_rely_on_are_in_vllms_source():
    [package] = VLLM_PYTHON.parents[1].glob("lib/*/site-packages/vllm")
    worker = (package / "v1/worker/gpu_worker.py").read_text()
    words = (driver.DISTURBED_TEXT, driver.CACHE_SIZE_TEXT, "Memory usage increased")
    assert [text for text in words if text not in worker] == []
    routers = "".join(path.read_text() for path in package.glob("entrypoints/**/*router*.py"))
    assert [path for path in INFERENCE_PATHS if f'"{path}"' not in routers] == []
    source = "".join(path.read_text() for path in package.glob("**/*.py"))
    signs = [driver.CRASH_TEXT, *(sign for sign in driver.FAILURES if "error: " not in sign)]
    assert [sign for sign in signs if sign not in source] == []
    variables = (package / "envs.py").read_text()
    assert "VLLM_USE_DEEP_GEMM:" in variables
