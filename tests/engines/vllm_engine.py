"""A real vLLM engine that a test controls as a launcher would, choosing every pause and swap.

A test can also hold it between two steps, so that no request ends before the test is ready.

Its default model is a tiny BLIP-2 with random weights, which takes text and an image. Unlike most
of vLLM's vision models, it does not need torchvision.
"""

import os
import re
import socket
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np

from fma_ray.engines import entry_points, gate
from fma_ray.engines.driver import INFO_PATH, STORE_PATH, SWAP_PATH, SwapCommand
from fma_ray.engines.vllm import driver
from fma_ray.protocol.engine import AfterDrain, Drain
from fma_ray.protocol.engine_http import SECRET_HEADER, SLEEP_PATH, WAKE_PATH
from testkit import checkpoints
from testkit.processes import alive, wait_for
from testkit.vllm_scripts import running_in_vllm

MODEL = "tiny"
SECRETS = {"inference": "for-requests", "control": "for-control"}
# With a token for each character, this fills a block of the prefix cache.
PROMPT = "Every model has to give its own answer. " * 4
IMAGE_TOKENS = 16
# On a busy machine, an engine's threads would mostly wait for each other.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
# While this file exists, the engine core takes one step for each of its bytes, and then waits.
STEPS_FILE = "steps"


class ControlledEngine:
    """The two clients of a running engine: a gateway's, and a launcher's."""

    def __init__(self, requests, control, directory):
        self.requests = requests
        self._control = control
        self._directory = directory
        self._steps = directory / STEPS_FILE

    def hold(self):
        """Keep the engine core from running the requests that come. It still answers commands."""
        self._steps.touch()

    def step(self, count):
        """Let a held engine core take so many steps. It has to have requests for them."""
        os.truncate(self._steps, count)
        wait_for(lambda: self._steps.stat().st_size == 0)

    def release(self):
        self._steps.unlink(missing_ok=True)

    def wait_until_pausable(self, count):
        wait_for(lambda: self.counts().pausable == count)

    def command(self, path, **fields):
        return self._control.post(path, json=fields).raise_for_status().json()

    def counts(self):
        return gate.GateCounts(**self.command(gate.GATE_PATH))

    def drain(self, then):
        """Close the gate, and return the counts after doing `then` about the requests."""
        result = self.command(gate.GATE_DRAIN_PATH, **asdict(Drain(then=then)))
        return gate.GateCounts(**result["counts"])

    def pause(self):
        """Pause the requests if they all allow it, and return the number that are paused."""
        return self.drain(AfterDrain.PAUSE).paused

    def store(self, tier):
        return self.command(STORE_PATH, tier=tier, directory=str(self._directory))["id"]

    def swap(self, name, model, **options):
        """Send a `SwapCommand`, and return the response."""
        fields = {"names": [name], "model": str(model), "directory": str(self._directory)}
        return self._control.post(SWAP_PATH, json=asdict(SwapCommand(**fields | options)))

    def sleep(self):
        self.command(f"{SLEEP_PATH}?level=1&mode=abort")

    def wake(self):
        assert self.command(WAKE_PATH)["status"] == "awake"
        self.open()

    def open(self):
        self.command(gate.GATE_OPEN_PATH, hang_timeout_s=120)

    def metric(self, name):
        """Return the sum of the samples of one of vLLM's metrics."""
        lines = self._control.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


@contextmanager
def controlled_engine(directory, args, *, tokenizer=""):
    """Start an engine with these flags, and yield it with its gate open.

    It serves the model in `directory / "model"`. Given a `tokenizer`, it saves the default there.
    """
    script = f"import sys, {__name__}; {__name__}.serve(*sys.argv[1:])"
    log = directory / "engine.log"

    def client(secret):
        headers = {SECRET_HEADER: SECRETS[secret]}
        return httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=300)

    def has_started():
        assert alive(process), log.read_text()
        return "Application startup complete" in log.read_text()

    with (
        # vLLM puts its sockets here, and the test's own directory may be too deep for their paths.
        tempfile.TemporaryDirectory() as scratch,
        running_in_vllm(script, str(directory), scratch, tokenizer, *args, log=log) as process,
    ):
        wait_for(has_started, 300)
        [port] = re.findall(r"The engine's port is (\d+)", log.read_text())
        with client("inference") as requests, client("control") as control:
            engine = ControlledEngine(requests, control, directory)
            assert engine.command(INFO_PATH)["why_no_pause"] is None
            engine.open()
            yield engine


def completion(name, max_tokens=8):
    """Return the body of a request for the greedy completion of PROMPT."""
    greedy = {"temperature": 0, "logprobs": 0, "return_token_ids": True}
    return {"model": name, "prompt": PROMPT, "max_tokens": max_tokens} | greedy


@cache
def reference(model, max_tokens=8, adapter=None):
    """Return what transformers and peft answer to a `completion`."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, further threads slow a tiny model down greatly.
    try:
        return checkpoints.reference(model, PROMPT, max_tokens, adapter=adapter)
    finally:
        torch.set_num_threads(threads)


def assert_answer(response, name, expected):
    """Check that the response to a `completion` is from `name`, and equals a reference's."""
    assert response.status_code == 200, response.text
    assert response.json()["model"] == name
    [choice] = response.json()["choices"]
    assert choice["token_ids"] == expected.tokens
    assert np.allclose(choice["logprobs"]["token_logprobs"], expected.logprobs, atol=1e-3)


def _save_model(directory, tokenizer_directory):
    import torch
    import transformers

    processor = transformers.Blip2Processor(
        image_processor=transformers.BlipImageProcessorPil(size={"height": 32, "width": 32}),
        tokenizer=transformers.AutoTokenizer.from_pretrained(tokenizer_directory),
        num_query_tokens=IMAGE_TOKENS,
    )
    processor.tokenizer.chat_template = processor.chat_template = CHAT_TEMPLATE
    processor.save_pretrained(directory)
    small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.Blip2Config(
        vision_config=small | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8},
        qformer_config=small | {"num_attention_heads": 2},
        text_config=small
        | {"num_attention_heads": 2, "model_type": "llama", "vocab_size": len(processor.tokenizer)},
        num_query_tokens=IMAGE_TOKENS,
    )
    torch.manual_seed(0)
    model = transformers.Blip2ForConditionalGeneration(config)
    # With the usual small weights, the output would hardly depend on the earlier tokens.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    model.config.text_config.architectures = ["LlamaForCausalLM"]
    model.save_pretrained(directory)


def _limit_steps(steps):
    """Make vLLM's scheduler schedule no tokens while the file `steps` exists and is empty."""
    from vllm.v1.core.sched.scheduler import Scheduler

    schedule = Scheduler.schedule

    def schedule_unless_held(scheduler, *args):
        try:
            steps_left = steps.stat().st_size
        except FileNotFoundError:
            return schedule(scheduler, *args)
        if not steps_left:
            time.sleep(0.01)  # The core calls this in a loop for as long as it has requests.
            with patch.object(scheduler, "max_num_scheduled_tokens", 0):
                return schedule(scheduler, *args)
        output = schedule(scheduler, *args)
        if output.total_num_scheduled_tokens:
            with suppress(FileNotFoundError):
                os.truncate(steps, steps_left - 1)
        return output

    Scheduler.schedule = schedule_unless_held


def serve(directory, scratch, tokenizer, *args):
    """Be the engine. This runs under vLLM's interpreter."""
    os.environ.update(driver.OWNED_ENV, FMA_SCRATCH=scratch)
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_ENABLE_RESPONSES_API_STORE="1")
    server, model = driver.VllmDriver().server, f"{directory}/model"
    entry_points.preload(server)
    _limit_steps(Path(directory, STEPS_FILE))
    if tokenizer:
        _save_model(model, tokenizer)
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"The engine's port is {listener.getsockname()[1]}.")
    spec = {"names": [MODEL], "model": model, "args": list(args), "forked": True}
    entry_points.serve(listener, server, spec, SECRETS)
