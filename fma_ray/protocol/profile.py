"""What a model is and what memory it needs: first as estimated from its files, then as measured."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from fma_ray.errors import FmaError


class ModelKind(StrEnum):
    """What a model does, which decides the routes that it serves."""

    GENERATE = auto()
    EMBED = auto()
    RERANK = auto()
    CLASSIFY = auto()
    TRANSCRIBE = auto()


@dataclass(frozen=True, kw_only=True)
class CacheShape:
    """How a model's KV cache grows with a sequence. The default is that of a model with none."""

    bytes_per_token: int = 0  # For the layers that attend to the whole sequence.
    windowed_bytes_per_token: int = 0  # For the layers that keep only the last `window` tokens.
    window: int = 0
    state_bytes: int = 0  # What each sequence takes whatever its length, as in Mamba's layers.
    # If not 0, an engine starts only if its cache has this much for each sequence of a batch.
    state_block_bytes: int = 0
    # The cache is divided among at most this many GPUs. Any further ones hold copies.
    max_split: int = 1

    def sequence_bytes(self, tokens: int, devices: int = 1) -> int:
        """Return what one sequence of this length takes on each of the devices."""
        windowed = self.windowed_bytes_per_token * min(tokens, self.window)
        whole = self.bytes_per_token * tokens + windowed + self.state_bytes
        return -(-whole // min(devices, self.max_split))


@dataclass(frozen=True, kw_only=True)
class ModelProfile:
    """A model as one kind of engine would run it on one kind of device, with its flags.

    The default says that nothing is known. Such a model serves any route, and takes a whole device.
    """

    engine: str = field(default="", compare=False)  # The driver's name. A launcher always sets it.
    kind: ModelKind | None = None
    max_model_len: int | None = None  # The context that it has if memory allows.
    is_length_fixed: bool = False  # Its flags set that context, so it may not be lowered.
    # Rather than have a shorter context than this, its engine leaves some layers on the CPU.
    least_model_len: int = 0
    weight_bytes: int = 0  # As they are loaded, on all of its devices. 0 means an unknown size.
    # What it takes on each device besides its weights, its cache and its CUDA context. That is its
    # activations and CUDA graphs, and on a CPU also its processes.
    overhead_bytes: int = 0
    cache: CacheShape = CacheShape()
    device_counts: tuple[int, ...] = (1,)  # The numbers of GPUs that it can run on, rising.


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What an engine that has started reports about its model."""

    kind: ModelKind | None = None
    max_model_len: int | None = None  # The context that it serves.
    # What it takes on each device besides its cache and its CUDA context, or 0 if that is unknown.
    fixed_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class ShareTooSmall:
    """A start with an automatic share has run out of memory. Its processes are gone."""

    engine: str
    error: FmaError  # For its requests, if it cannot have a larger share.
    fixed_bytes: int = 0  # As in `Measurement`, if the start got far enough to tell.
