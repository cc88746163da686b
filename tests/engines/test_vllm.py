"""Real vLLM, in its CPU build, serving real models under `fma serve`.

The tests share one server with one CPU slot. The models with `gpu: 1` are awake there alone. Each
test first brings its model to the state that it needs, and so passes alone and in any order.
"""

import asyncio
import io
import json
import re
import shutil
import signal
import wave
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml
from websockets.sync.client import connect

from fma_ray import Client, FmaError
from fma_ray.protocol.engine_http import SLEEP_PATH
from testkit import checkpoints
from testkit.doubles.stateless import STATELESS
from testkit.metrics import samples_in
from testkit.processes import SMOL, alive, environment, serving, wait_for
from tests.browser.helpers import transcribe_on_the_page
from tests.engines.usage_client import stated, tokens
from tests.engines.vllm_engine import ONE_THREAD

pytestmark = pytest.mark.slow

MIB = 2**20
GPT2 = "distilbert/distilgpt2"
EMBEDDING_SIZE = 384
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
IGNORE_EOS = {"ignore_eos": True}
ENDLESS = 30000  # Even a tiny model needs minutes for so many tokens.

# This is the default on a CPU without bfloat16. Only in float32 do outputs equal transformers'.
FLOAT32 = "--dtype float32"
STOCK_WORKER = "--worker-cls vllm.v1.worker.cpu_worker.CPUWorker"
LOG_ITERATIONS = "--enable-logging-iteration-details"
# A token takes at least 256 KiB of this model's cache, so its whole context would take 128 GiB.
LARGE_CACHE = {"num_hidden_layers": 32, "num_attention_heads": 64, "num_key_value_heads": 64}
LARGE_CACHE |= {"max_position_embeddings": 2**19}

# The names of vLLM's child processes, which the kernel cuts to 15 characters.
ENGINE_CORE = "VLLM::EngineCor"
WORKER = "VLLM::Worker"


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_directory, vllm_python):
    smol = model_directory(SMOL)
    gpt2 = model_directory(GPT2)
    directory = tmp_path_factory.mktemp("vllm")
    tiny = str(checkpoints.make_base(directory / "tiny", max_position_embeddings=2**15))
    embed = {
        "model": model_directory("sentence-transformers/all-MiniLM-L6-v2"),
        "env": {"VLLM_CPU_NUM_OF_RESERVED_CPU": "1"},  # This gives its worker its own process.
    }
    alone = {
        "smol": {"model": smol, "args": f"{FLOAT32} --enable-scale-out", "aliases": ["small"]},
        "no-drain": {"model": tiny, "args": FLOAT32, "drain_timeout": 0},
        "tiny": {"model": tiny, "args": f"{FLOAT32} {LOG_ITERATIONS}", "sleep_level": 2},
        "stock": {"model": gpt2, "args": f"{FLOAT32} {STOCK_WORKER}", "sleep_level": 2},
        "gpt2": {"model": gpt2, "args": FLOAT32, "sleep_level": 2},
        "urgent": {"model": "none", "engine": STATELESS, "priority": 1},
        "bad-flag": {"model": smol, "args": "--no-such-flag"},
        "too-large": {"model": tiny, "args": "--max-model-len 512 --num-gpu-blocks-override 1"},
    }
    models = {name: model | {"gpu": 1} for name, model in alone.items()} | {
        "embed": embed,
        "hanging": embed | {"hang_timeout": 5},
        "rerank": model_directory("cross-encoder/ms-marco-MiniLM-L6-v2"),
        "whisper": {"model": model_directory("openai/whisper-tiny"), "start_timeout": "4m"},
        "long": str(checkpoints.make_base(directory / "long", **LARGE_CACHE)),
    }
    config = {"models": models, "engines": {"vllm": {"python": vllm_python}}}
    # With an empty cache, vLLM has to inspect each architecture, as it would on a new node.
    env = environment(VLLM_CACHE_ROOT=str(directory / "cache"), XDG_CACHE_HOME=str(directory))
    # vLLM's own worker would run a C++ compiler at its first request for log-probabilities.
    env |= {"TORCH_COMPILE_DISABLE": "1"} | ONE_THREAD
    with serving(directory, config, "--cpu-devices", "1", env=env) as program:
        yield program


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def admin(server):
    with Client(server.url) as admin:
        yield admin


def engines_of(admin, model):
    return [engine for engine in admin.status().launchers[0].engines if engine.model == model]


def engine_of(admin, model):
    """Return the model's engine. If its launcher is slow to answer, a status lacks its details."""
    [engine] = wait_for(lambda: [engine for engine in engines_of(admin, model) if engine.pid])
    return engine


def wake_and_list_processes(admin, model):
    """Wake the model, and return its engine's processes, the API server first."""
    admin.wake(model)
    api_server = psutil.Process(engine_of(admin, model).pid)
    return [api_server, *api_server.children(recursive=True)]


def process_named(name, processes):
    [process] = [process for process in processes if process.name().startswith(name)]
    return process


# Sleeping and waking


def test_two_models_share_a_device_and_greedy_output_survives_the_sleep(client, admin):
    def chat():
        request = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 20}
        response = client.chat.completions.with_raw_response.create(**request)
        return response.headers["x-fma-start"], response.parse().choices[0].message.content

    admin.stop("smol")
    start, text = chat()
    assert start == "warm"
    assert "Paris" in text
    assert client.completions.create(model="tiny", prompt="Hello").model == "tiny"
    assert chat() == ("hot", text)


def greedy_tokens_by_transformers(directory, prompt, tokens):
    """Return the likeliest token, and its log-probability, at the position of each of `tokens`."""
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(directory, dtype="float32")
    with torch.inference_mode():
        logits = network(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    best = logits.log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values.tolist()


@pytest.mark.parametrize(
    ("model", "source", "tier"),
    [("smol", SMOL, "host"), ("gpt2", GPT2, "disk"), ("stock", GPT2, None)],
)
def test_log_probabilities_equal_those_of_transformers_before_and_after_sleeps(
    client, admin, model_directory, model, source, tier
):
    prompt = list(range(1000, 1020))

    def greedy_tokens():
        [choice] = client.completions.create(
            model=model,
            prompt=prompt,
            max_tokens=6,
            temperature=0,
            logprobs=1,
            extra_body={"return_token_ids": True},
        ).choices
        return choice.token_ids, choice.logprobs.token_logprobs

    admin.stop(model)  # The first output has to come from an engine that has never slept.
    tokens, logprobs = greedy_tokens()
    expected_tokens, expected_logprobs = greedy_tokens_by_transformers(
        model_directory(source), prompt, tokens
    )
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    for _ in range(2):
        assert admin.sleep(model) == "asleep"
        assert engine_of(admin, model).tier == tier
        assert greedy_tokens() == (tokens, logprobs)

    for fallback in ("has no image", "cannot pause"):
        notes = [note for note in admin.status().notes if f"Model '{model}' {fallback}" in note]
        if tier:
            assert notes == []
        else:
            [note] = notes
            assert "another worker class with --worker-cls" in note


@pytest.mark.parametrize(
    ("model", "freed_weights_mib", "used_cache_mib"), [("smol", 0, 38), ("gpt2", 312, 31)]
)
def test_the_kv_cache_takes_memory_only_as_it_is_used_and_a_sleep_frees_it(
    client, admin, model, freed_weights_mib, used_cache_mib
):
    def mib(measure):
        return sum(getattr(process.memory_full_info(), measure) for process in processes) / MIB

    # An engine's first sleep also makes its weight image, so that is not the sleep to measure.
    admin.wake(model)
    admin.sleep(model)
    processes = wake_and_list_processes(admin, model)
    client.completions.create(model=model, prompt=list(range(1000, 1900)), max_tokens=1)
    image_mib = engine_of(admin, model).image_bytes / MIB
    assert mib("uss") < image_mib + 900  # A fully allocated KV cache alone would take 1,024 MiB.
    awake_mib = mib("rss")  # The USS would also change if another process mapped the same library.
    admin.sleep(model)
    assert awake_mib - mib("rss") > freed_weights_mib + used_cache_mib


# Requests


def own_figures(server, model):
    """Return what the cluster's metrics pass on of the metrics of the model's engine."""
    samples = samples_in(httpx.get(f"{server.url}/metrics").text)
    found = [x for x in samples if x.name.startswith("fma_engine_") and x.labels["model"] == model]
    return {sample.name.removeprefix("fma_engine_"): sample.value for sample in found}


def is_busy(figures):
    return len(figures) == 3 and figures["running_requests"] and figures["kv_cache_usage_ratio"]


def test_a_request_shows_in_the_metrics_and_stops_generating_when_cut_off(server, client, admin):
    admin.wake("no-drain")
    # This is over ten minutes of work. If vLLM went on with it, the sleep would miss its deadline.
    options = {"max_tokens": ENDLESS, "n": 64, "extra_body": IGNORE_EOS}
    with ThreadPoolExecutor() as pool:
        response = pool.submit(client.completions.create, model="no-drain", prompt="A", **options)
        wait_for(lambda: is_busy(own_figures(server, "no-drain")))
        assert admin.sleep("no-drain") == "asleep"
        assert own_figures(server, "no-drain") == {}
        assert response.exception().code == "drain_timeout"
    assert admin.wake("no-drain") == "hot"
    admin.stop("no-drain")


def test_a_stream_by_alias_finishes_although_its_model_is_preempted(client):
    options = {"max_tokens": 30, "stream": True, "extra_body": IGNORE_EOS}
    stream = client.chat.completions.create(model="small", messages=QUESTION, **options)
    next(stream)
    [item] = client.embeddings.create(model="embed", input="Hello").data
    assert len(item.embedding) == EMBEDDING_SIZE
    assert list(stream)[-1].choices[0].finish_reason == "length"


def token_ids(lines):
    """Yield the tokens in the lines of a stream."""
    for line in lines:
        if line.startswith("data: {"):
            yield from json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]


def test_a_stream_is_paused_for_another_model_and_its_output_is_unchanged(
    server, client, admin, tmp_path
):
    def stream():
        fields = {"model": "tiny", "prompt": "Hello", "max_tokens": ENDLESS, "seed": 7}
        fields |= IGNORE_EOS | {"stream": True, "return_token_ids": True}
        return httpx.stream("POST", f"{server.url}/v1/completions", json=fields, timeout=120)

    admin.wake("urgent")
    admin.stop("tiny")  # Its first sleep, which makes its weight image, is to hold the request.
    with stream() as response:
        lines = response.iter_lines()
        before = list(token_ids([next(line for line in lines if line.startswith("data: "))]))
        # A pause that is over at once may send no comment, so this one lasts until it has.
        held = {"stream": True, "extra_body": {"hold": str(tmp_path / "never")}}
        with client.completions.create(model="urgent", prompt="Hello", **held):
            before += token_ids(takewhile(lambda line: line != ": paused", lines))
        after = list(islice(token_ids(lines), 20))
    assert len(after) == 20
    with stream() as response:
        assert list(islice(token_ids(response.iter_lines()), len(before) + 20)) == before + after


def test_the_clients_of_a_paused_engine_that_is_killed_get_an_error(client, admin, tmp_path):
    api_server, *_ = wake_and_list_processes(admin, "tiny")
    create = partial(client.completions.create, prompt="Hello", stream=True)
    with create(model="tiny", max_tokens=ENDLESS, extra_body=IGNORE_EOS) as stream:
        next(stream)
        with create(model="urgent", extra_body={"hold": str(tmp_path / "never")}):
            wait_for(lambda: engine_of(admin, "tiny").paused)
            api_server.kill()
            with pytest.raises(openai.APIError, match="The engine ended"):
                list(stream)
    wait_for(lambda: all(engine.pid != api_server.pid for engine in engines_of(admin, "tiny")))


def generating_requests_since_prompt(log, prompt_tokens):
    """Return how many requests got a token in each of the engine core's steps that `log` has.

    They begin with the last step that read a prompt of this length.
    """
    steps = []
    for context, requests in re.findall(r"(\d+) context tokens, (\d+) generation requests", log):
        if int(context) == prompt_tokens:
            steps = [int(requests)]
        elif steps:
            steps.append(int(requests))
    return steps


def test_a_disconnect_stops_the_generation_in_vllms_engine_core(client, admin):
    create = partial(client.completions.create, model="tiny", extra_body=IGNORE_EOS)
    with create(prompt="Hello", max_tokens=ENDLESS, stream=True) as stream:
        next(stream)
        wait_for(lambda: engine_of(admin, "tiny").in_flight == 1)
    wait_for(lambda: engine_of(admin, "tiny").in_flight == 0)

    # An idle core logs nothing, so a second request makes it show what it is still working on.
    # No other test has a prompt of this length, so it marks that request in the log.
    probe, probe_steps = [5] * 13, 16
    create(prompt=probe, max_tokens=probe_steps)

    def steps():
        return generating_requests_since_prompt(admin.logs("tiny"), len(probe))

    wait_for(lambda: len(steps()) >= probe_steps)
    assert steps()[probe_steps - 1] == 1  # Only the probe was running.


def test_vllms_other_routes_work(server, client):
    def post(path, **fields):
        return httpx.post(f"{server.url}{path}", json=fields, timeout=120).json()

    options = {"model": "smol", "max_output_tokens": 12, "temperature": 0}
    first = client.responses.create(input="My name is Ada.", background=True, **options)
    wait_for(lambda: client.responses.retrieve(first.id).output_text)
    second = client.responses.create(input="Who am I?", previous_response_id=first.id, **options)
    assert "Ada" in second.output_text
    chat = {"model": "smol", "messages": QUESTION, "max_tokens": 2, "temperature": 0}
    rendered = post("/v1/chat/completions/render", **chat)
    assert len(post("/inference/v1/generate", **rendered)["choices"][0]["token_ids"]) == 2
    assert post("/v1/messages", **chat)["content"]
    batch = post("/v1/chat/completions/batch", **chat | {"messages": [QUESTION, QUESTION]})
    assert len(batch["choices"]) == 2
    assert post("/pooling", model="embed", input="Hi")["data"]
    assert post("/tokenize", model="smol", prompt="Hi")["count"]


def realtime_session(server, model):
    return connect(f"{server.url.replace('http', 'ws')}/v1/realtime?model={model}", proxy=None)


def test_a_realtime_session_passes_through_serve(server, admin):
    with realtime_session(server, "urgent") as socket:
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": "Hi"}))
        events = [json.loads(socket.recv(60))["type"] for _ in range(2)]
        assert events == ["session.created", "transcription.delta"]
    wait_for(lambda: engine_of(admin, "urgent").in_flight == 0)


def recorded_tokens(admin, response):
    [record] = wait_for(lambda: admin.requests(id=response.headers["x-request-id"]))
    return tokens(record)


def test_whisper_transcribes(server, client, admin):
    sample_rate = 44100  # This is not Whisper's rate, so vLLM has to resample the audio.
    silence = io.BytesIO()
    with wave.open(silence, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(sample_rate)
        writer.writeframes(bytes(2 * sample_rate))
    # The gateway must not take this file's name for the form's `model` field.
    file = ("a; name=model;.wav", silence.getvalue())
    options = {"language": "en", "extra_body": {"max_completion_tokens": 4}}
    assert client.audio.transcriptions.create(model="whisper", file=file, **options).text
    form = {"model": "whisper", "language": "en", "max_completion_tokens": 4}
    form |= {"stream": True, "stream_include_usage": True}
    url = f"{server.url}/v1/audio/transcriptions"
    stream = httpx.post(url, data=form, files={"file": file}, timeout=120)
    assert recorded_tokens(admin, stream) == stated(stream.content)
    assert described(admin, "whisper") == ("transcribe", 448)
    with realtime_session(server, "whisper") as socket:
        assert "does not serve /v1/realtime" in json.loads(socket.recv(60))["error"]
    if shutil.which("chromium"):
        asyncio.run(transcribe_on_the_page(server.url, "whisper", silence.getvalue()))
    admin.stop("whisper")


# Kinds and automatic shares


def status_of(admin, model):
    return next(each for each in admin.status().models if each.name == model)


def described(admin, model):
    """Return the model's kind and context. While it has an engine, they are what vLLM reports."""
    return status_of(admin, model).kind, status_of(admin, model).max_model_len


def test_a_reranker_and_an_embedder_need_no_flags_and_are_awake_together(server, client, admin):
    documents = ["Bananas are yellow.", "Paris is the capital of France."]
    fields = {"model": "rerank", "query": QUESTION[0]["content"], "documents": documents}
    best, worst = httpx.post(f"{server.url}/v1/rerank", json=fields, timeout=120).json()["results"]
    assert (best["index"], worst["index"]) == (1, 0)
    assert client.embeddings.create(model="embed", input="Hello").data
    assert [status_of(admin, model).state for model in ("rerank", "embed")] == ["awake", "awake"]
    assert described(admin, "rerank") == ("rerank", 512)
    assert described(admin, "embed") == ("embed", 256)

    trace = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}
    for path, body in [
        ("/v1/rerank", fields),
        ("/v1/rerank", fields | {"model": "embed"}),
        ("/v1/score", {"model": "rerank", "text_1": "Why?", "text_2": documents}),
        ("/v1/embeddings", {"model": "embed", "input": documents}),
    ]:
        response = httpx.post(f"{server.url}{path}", json=body, headers=trace, timeout=120)
        assert recorded_tokens(admin, response) == stated(response.content)
    wait_for(lambda: "Received a request with trace context" in admin.logs("embed"))
    admin.stop("rerank")


def test_a_context_is_lowered_to_what_the_share_was_planned_to_hold(client, admin):
    admin.stop("long")
    planned = wait_for(lambda: status_of(admin, "long").max_model_len)
    client.completions.create(model="long", prompt="Hello", max_tokens=1)
    served = status_of(admin, "long")
    assert served.lowered_from == LARGE_CACHE["max_position_embeddings"]
    assert planned <= served.max_model_len <= planned + 2 * 128  # vLLM counts in blocks.
    with pytest.raises(openai.BadRequestError, match=str(served.max_model_len)):
        client.completions.create(model="long", prompt=[5] * (served.max_model_len + 1))
    admin.stop("long")


# Processes, and their failures


def stack_address(pid):
    """A fork keeps the address of its parent's stack, and a new program gets a random one."""
    return Path(f"/proc/{pid}/stat").read_text().split()[27]


def listening_addresses(process):
    return [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


def test_the_engine_core_and_the_worker_are_forked_from_the_zygote(admin):
    processes = wake_and_list_processes(admin, "embed")
    zygote = processes[0].parent().parent()
    for name in (ENGINE_CORE, WORKER):
        assert stack_address(process_named(name, processes).pid) == stack_address(zygote.pid)


def test_it_listens_only_on_loopback_and_behind_the_gate(admin):
    processes = wake_and_list_processes(admin, "embed")
    addresses = [address for process in processes for address in listening_addresses(process)]
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    [port] = {address.port for address in listening_addresses(processes[0])}
    for path in (SLEEP_PATH, "/collective_rpc", "/v1/completions"):
        assert httpx.post(f"http://127.0.0.1:{port}{path}").status_code == 401


def test_a_request_succeeds_although_a_worker_dies(client, admin):
    processes = wake_and_list_processes(admin, "embed")
    worker = process_named(WORKER, processes)
    wait_for(lambda: engine_of(admin, "embed").in_flight == 0)
    worker.suspend()  # This keeps the request in flight.
    with ThreadPoolExecutor() as pool:
        response = pool.submit(client.embeddings.create, model="embed", input="Hello")
        wait_for(lambda: engine_of(admin, "embed").in_flight)
        worker.kill()
        assert len(response.result().data[0].embedding) == EMBEDDING_SIZE
    assert not any(map(alive, processes))


def test_a_request_succeeds_although_the_engine_core_hangs(client, admin):
    processes = wake_and_list_processes(admin, "hanging")
    process_named(ENGINE_CORE, processes).suspend()
    [item] = client.embeddings.create(model="hanging", input="Hello").data
    assert len(item.embedding) == EMBEDDING_SIZE
    assert not any(map(alive, processes))
    admin.stop("hanging")


def test_a_crash_of_the_engine_core_fails_only_the_newest_request(client, admin):
    core = process_named(ENGINE_CORE, wake_and_list_processes(admin, "tiny"))
    wait_for(lambda: engine_of(admin, "tiny").in_flight == 0)
    core.suspend()  # This keeps the requests in flight.
    create = partial(client.completions.create, model="tiny", prompt="Hello", extra_body=IGNORE_EOS)
    with ThreadPoolExecutor() as pool:
        older = pool.submit(create)
        wait_for(lambda: engine_of(admin, "tiny").in_flight == 1)
        # An aborted core may run on while it prints its tracebacks, so this one has to be long.
        newest = pool.submit(create, max_tokens=ENDLESS)
        wait_for(lambda: engine_of(admin, "tiny").in_flight == 2)
        core.send_signal(signal.SIGABRT)
        core.resume()
        assert "crashed on this request" in str(newest.exception())
        assert older.result().choices


def test_a_sleeper_whose_core_dies_is_ended_long_before_hang_timeout(admin):
    processes = wake_and_list_processes(admin, "tiny")
    admin.sleep("tiny")
    process_named(ENGINE_CORE, processes).kill()
    wait_for(lambda: not any(map(alive, processes)), 30)
    # The controller has to learn of the exit too, or the next test could get the dead engine.
    wait_for(lambda: all(engine.pid != processes[0].pid for engine in engines_of(admin, "tiny")))


def test_a_stop_leaves_no_process_and_no_shared_memory(admin):
    processes = wake_and_list_processes(admin, "embed")
    mapped = {mapping.path for process in processes for mapping in process.memory_maps()}
    shared_memory = [Path(path) for path in mapped if "/dev/shm/psm" in path]
    assert shared_memory
    admin.stop("embed")
    assert not any(map(alive, processes))
    assert not any(path.exists() for path in shared_memory)


# Starts that fail


@pytest.mark.parametrize(
    ("model", "cause"),
    [("bad-flag", "unrecognized arguments: --no-such-flag"), ("too-large", "No available memory")],
)
def test_a_failed_start_gives_vllms_own_reason(admin, model, cause):
    admin.wake("smol")
    with pytest.raises(FmaError, match=cause):
        admin.wake(model)
    assert admin.wake("smol") == "hot"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--max-model-lenn 512", "--max-model-lenn.*--max-model-len"),
        ("--max-model-len 999999", "--max-model-len is more than the model allows"),
    ],
    ids=["refused by the parser", "refused at the start"],
)
def test_an_apply_with_a_flag_that_vllm_refuses_leaves_the_model_serving(
    server, admin, args, cause
):
    admin.wake("smol")
    pid = engine_of(admin, "smol").pid
    config = yaml.safe_load(server.config.read_text())
    config["models"]["smol"]["args"] = args
    with pytest.raises(FmaError, match=cause):
        admin.apply(config)
    assert admin.wake("smol") in ("awake", "hot")
    assert engine_of(admin, "smol").pid == pid
