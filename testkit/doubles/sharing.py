"""An instant engine that swaps weights and serves adapters, as the built-in engines do.

Its weights are a short text, which `write_model` puts in a real checkpoint. Each answer also has
the `weights` that the engine holds, the text of the `adapter` that it used, and its `images`.

A launcher needs `DRIVER` for it, and there is no public way to add a driver. In the launcher's own
process, put it in `driver_registry.BUILT_IN` under `PATH`. For `fma serve`, add `SERVE_ENV`.

Flags, beside those of the instant engine, whose --crash-in and --hang-in also take `swap`:
  --image-bytes N       Claim that an image has this size.
  --hold-swap PATH      Having read a checkpoint, do not finish the swap while this path exists.

Weights that say `broken` fail to load, and those that say `fickle` come back changed from an image.
An adapter that says `large` takes 64 MiB of memory.
"""

import asyncio
import json
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from fma_ray import FmaError, asgi
from fma_ray.cli_flags import flag_value
from fma_ray.engines import driver
from fma_ray.engines.adapters import ADAPTER_PATHS, AdapterTable, requested_adapter
from testkit.doubles.instant import InstantEngine, fault
from testkit.doubles.ledger import LedgerEngine

PATH = "testkit.doubles.sharing:SharingEngine"
_HERE = Path(__file__).parent
SERVE_ENV = {"PYTHONPATH": f"{_HERE.parents[1]}:{_HERE / 'sharing_site'}"}

_LAYER = "model.layers.0.self_attn.q_proj"
_SIDE = 4  # Each tensor is a square of 32-bit numbers.
_TENSOR_BYTES = _SIDE * _SIDE * 4
_ADAPTER = ContextVar("adapter", default=None)


def write_model(directory, weights, *, group="a group"):
    """Write a checkpoint whose weights are this text, and return a model's config for it."""
    _write_tensors(directory / "model.safetensors", [f"{_LAYER}.weight"], weights)
    (directory / "config.json").write_text(json.dumps({"model_type": group}))
    return {"model": str(directory), "engine": PATH}


def write_adapter(directory, weights):
    """Write an adapter whose weights are this text, and return its path. It fits any model."""
    names = [f"base_model.model.{_LAYER}.lora_{factor}.weight" for factor in "AB"]
    _write_tensors(directory / "adapter_model.safetensors", names, weights)
    config = {"peft_type": "LORA", "r": _SIDE, "lora_alpha": _SIDE, "target_modules": ["q_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return str(directory)


def _write_tensors(path, names, text):
    tensors = {
        name: {
            "dtype": "F32",
            "shape": [_SIDE, _SIDE],
            "data_offsets": [index * _TENSOR_BYTES, (index + 1) * _TENSOR_BYTES],
        }
        for index, name in enumerate(names)
    }
    header = json.dumps(tensors).encode()
    data = text.encode().ljust(_TENSOR_BYTES) * len(names)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def _read_text(directory, file):
    return Path(directory, file).read_bytes()[-_TENSOR_BYTES:].decode().strip()


class SharingDriver(driver.EngineDriver):
    """Says that any model can share an engine and have adapters."""

    def why_no_swap(self, directory, args):
        return None

    def why_no_adapters(self, args):
        return None

    async def describe(self, client, spec, weight_bytes):
        image_bytes = int(flag_value(spec.args, "--image-bytes") or 2**20)
        return driver.EngineInfo(image_bytes=image_bytes, can_swap=True)


DRIVER = SharingDriver(PATH, PATH)


class TextLoader:
    """Loads an adapter as its text."""

    async def load(self, name, entry):
        text = _read_text(entry.path, "adapter_model.safetensors")
        self.ballast = b"." * 2**26 if text == "large" else b""
        return text

    async def unload(self, adapter):
        pass


class SharingEngine(InstantEngine):
    """The engine. An image's id is its tier and its text, so equal weights have one id."""

    @classmethod
    def preload(cls):
        """Import nothing, so that the scheduler finds a start slower than a swap."""

    def __init__(self, spec):
        super().__init__(spec)
        self.weights = self.read(spec.model)
        self.image = None
        self.images = set()
        self.adapters = AdapterTable(TextLoader(), max_loaded=4)
        self.commands = {
            driver.STORE_PATH: self.store,
            driver.SWAP_PATH: self.swap,
            driver.DROP_PATH: self.drop,
        }

    def read(self, directory):
        weights = _read_text(directory, "model.safetensors")
        print(f"It has read the weights '{weights}'.")
        if weights == "broken":
            raise RuntimeError("these weights are broken")
        return weights

    def use_image(self, image, keep_previous):
        if not keep_previous:
            self.images.discard(self.image)
        self.images.add(image)
        self.image = image
        return {"id": image}

    async def store(self, fields):
        return self.use_image(f"{fields['tier']}:{self.weights}", keep_previous=False)

    async def swap(self, fields):
        fault(self.spec.args, "swap")
        await self.adapters.clear()
        if image := fields["image"]:
            assert image in self.images
            self.weights = image.partition(":")[2].replace("fickle", "changed")
        else:
            self.weights = self.read(fields["model"])
            image = f"{fields['tier']}:{self.weights}"
            while (hold := flag_value(self.spec.args, "--hold-swap")) and Path(hold).exists():
                await asyncio.sleep(0.005)
        self.spec = replace(self.spec, names=fields["names"])
        if not self.asleep:
            await asyncio.sleep(self.switch_s)
        elif fields["wake"]:
            await self.wake()
        return self.use_image(image, fields["keep_previous"])

    async def drop(self, fields):
        assert fields["id"] != self.image
        self.images.remove(fields["id"])
        return {}

    async def __call__(self, scope, receive, send):
        if scope["path"] in ADAPTER_PATHS:
            return await self.adapters.answer(scope, receive, send)
        if command := self.commands.get(scope["path"]):
            fields = json.loads(await asgi.read_body(receive))
            return await asgi.send_json(send, await command(fields))
        if not (name := requested_adapter(scope)):
            return await super().__call__(scope, receive, send)
        try:
            async with self.adapters.use(name) as adapter:
                outer = _ADAPTER.set(adapter)
                try:
                    return await super().__call__(scope, receive, send)
                finally:
                    _ADAPTER.reset(outer)
        except FmaError as error:
            return await asgi.send_error(send, error)

    def answer(self):
        return super().answer() | {
            "weights": self.weights,
            "adapter": _ADAPTER.get(),
            "images": sorted(self.images),
            "choices": [{"text": self.weights}],
        }


class SharingLedgerEngine(SharingEngine, LedgerEngine):
    """The same, with memory on the GPUs of the NVML double."""
