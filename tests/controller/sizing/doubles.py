"""A launcher with GPUs of 24 GiB, whose models have the profiles and needs that a test gives."""

import asyncio
from collections import Counter

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import DiscoveredEngine, EngineState, StartKind
from fma_ray.protocol.launcher import EngineStarted, FetchResult, LauncherInventory, NodeInfo
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.profile import CacheShape, Measurement, ModelKind, ModelProfile, ShareTooSmall
from fma_ray.protocol.revision import WeightsId
from fma_ray.protocol.routing import Route
from fma_ray.protocol.shares import Device
from tests.controller.doubles import FakeLauncher

GIB = 2**30
GPU_BYTES = 24 * GIB


def chat(weight_gib, context=32768):
    """Return the profile of a chat model whose cache takes a GiB for 8192 tokens."""
    return ModelProfile(
        engine="vllm",
        kind=ModelKind.GENERATE,
        max_model_len=context,
        weight_bytes=int(weight_gib * GIB),
        cache=CacheShape(bytes_per_token=GIB // 8192, max_split=8),
        device_counts=(1, 2, 4),
    )


def encoder(kind, weight_gib):
    size = int(weight_gib * GIB)
    return ModelProfile(engine="vllm", kind=kind, max_model_len=512, weight_bytes=size)


# By the `model` of a config.
PROFILES = {
    "org/chat": chat(8),
    "org/other": chat(2),
    "org/long": chat(16, context=131072),
    "org/huge": chat(30),
    "org/embed": encoder(ModelKind.EMBED, 0.5),
    "org/rerank": encoder(ModelKind.RERANK, 1),
}


class GpuLauncher(FakeLauncher):
    """Its engines outlive a controller, and it records each start."""

    def __init__(self, node="node", gpus=1):
        super().__init__(node)
        self.devices = [Device(f"{node}-{n}", "gpu", n, "L4", GPU_BYTES) for n in range(gpus)]
        self.readable = dict(PROFILES)  # What it can tell without a download.
        self.may_profile = asyncio.Event()
        self.may_profile.set()
        self.takes_gib = {}  # By model: the least share of one GPU in which it starts.
        self.measurements = {}  # By model.
        self.starts = []  # Each one's model and share.
        self.operations = Counter()
        self._engines = {}

    def shares_of(self, model):
        return [share for name, share in self.starts if name == model]

    async def inventory(self):
        return LauncherInventory(
            devices=self.devices,
            engines=list(self._engines.values()),
            exits_so_far=0,
            host_memory_bytes=2**40,
            node_info=NodeInfo(),
            measurements={
                engine_id: self.measurements.get(engine.model, Measurement())
                for engine_id, (_, engine) in self._engines.items()
            },
        )

    async def profile(self, models):
        await self.may_profile.wait()
        return {name: self.readable.get(it.model, ModelProfile()) for name, it in models.items()}

    async def fetch(self, revision, wanted):
        return FetchResult(weights=WeightsId(), profile=PROFILES[revision.config.model])

    async def cancel_fetch(self, key):
        pass

    async def start(self, engine_id, revision, device_ids, share, planned):
        self.starts.append((revision.name, share))
        had_gib = share.devices * (share.size_bytes or GPU_BYTES) / GIB
        if had_gib < self.takes_gib.get(revision.name, 0):
            error = FmaError("engine_failed", f"Model '{revision.name}' ran out of GPU memory.")
            return ShareTooSmall(engine=engine_id, error=error)
        route = Route(engine_id, "http://127.0.0.1:1", engine_id)
        self._engines[engine_id] = (
            route,
            DiscoveredEngine(
                engine=engine_id,
                model=revision.name,
                revision=revision.id,
                devices=tuple(device_ids),
                share=share,
                state=EngineState.AWAKE,
            ),
        )
        measured = self.measurements.get(revision.name, Measurement())
        return EngineStarted(
            route=route, start=StartKind.WARM, memory=SleeperMemory(), measurement=measured
        )

    async def sleep(self, engine_id, *arguments):
        self.operations["sleep"] += 1
        return await super().sleep(engine_id, *arguments)

    async def stop(self, engine_id, drain):
        self.operations["stop"] += 1
        self._engines.pop(engine_id, None)

    async def close_gate(self, engine_id, tickets):
        pass
