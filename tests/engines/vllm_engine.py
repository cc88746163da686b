"""A real vLLM engine that a test controls as a launcher would, so that it chooses every pause.

Its model is a tiny BLIP-2 with random weights, which takes text and an image. Unlike most of vLLM's
vision models, it does not need torchvision.
"""

import socket
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import asdict

import httpx

from fma_ray.engines import entry_points, gate
from fma_ray.engines.driver import INFO_PATH, STORE_PATH
from fma_ray.engines.vllm import driver
from fma_ray.protocol.engine import AfterDrain, Drain
from fma_ray.protocol.engine_http import SECRET_HEADER, SLEEP_PATH, WAKE_PATH
from testkit.processes import environment, running, unused_port

MODEL = "tiny"
SECRETS = {"inference": "for-requests", "control": "for-control"}
IMAGE_TOKENS = 16
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


class ControlledEngine:
    """The two clients of a running engine: a gateway's, and a launcher's."""

    def __init__(self, requests, control, directory):
        self.requests = requests
        self._control = control
        self._directory = directory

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
        assert "id" in self.command(STORE_PATH, tier=tier, directory=str(self._directory))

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
def controlled_engine(directory, python, tokenizer, args):
    """Start an engine with these flags, and yield it with its gate open."""
    port = unused_port()
    command = [python, "-m", __name__, directory / "model", tokenizer, str(port), *args]
    env = driver.OWNED_ENV | driver.LOCAL_ENV | driver.CPU_ENV
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
    # vLLM puts its sockets here, and the test's own directory may be too deep for their paths.
    scratch = tempfile.TemporaryDirectory()
    env |= {"FMA_SCRATCH": scratch.name}

    def client(secret):
        headers = {SECRET_HEADER: SECRETS[secret]}
        return httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=300)

    with (
        scratch,
        running(command, directory / "engine.log", environment(**env)) as program,
        client("inference") as requests,
        client("control") as control,
    ):
        program.expect("Application startup complete")
        engine = ControlledEngine(requests, control, directory)
        assert engine.command(INFO_PATH)["why_no_pause"] is None
        engine.open()
        yield engine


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
    model = transformers.Blip2ForConditionalGeneration(config)
    torch.manual_seed(0)
    # With the usual small weights, the output would hardly depend on the earlier tokens.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    model.config.text_config.architectures = ["LlamaForCausalLM"]
    model.save_pretrained(directory)


if __name__ == "__main__":  # This runs under vLLM's interpreter.
    model, tokenizer, port, *args = sys.argv[1:]
    server = driver.VllmDriver().server
    entry_points.preload(server)
    _save_model(model, tokenizer)
    spec = {"names": [MODEL], "model": model, "args": args, "forked": True}
    entry_points.serve(socket.create_server(("127.0.0.1", int(port))), server, spec, SECRETS)
