"""An instant engine that divides its memory as vLLM does, and whose driver may misjudge its needs.

Sizes are in GiB. The driver knows only the first flag, and that a GiB holds TOKENS_PER_GIB tokens.

  --estimate SIZE      The weights and the overhead, by the model's profile.
  --takes SIZE         What they really take.
  --cache-times N      The cache really takes this many times as much for a token.
  --max-model-len N    The context may not be lowered.
  --own-length N       The model's own context is really this short.
  --no-cache           It is an embedder, which nothing keeps within its share.
"""

from fma_ray.cli_flags import flag_value
from fma_ray.engines.driver import EngineDriver, EngineInfo
from fma_ray.engines.vllm.driver import CACHE_SIZE_TEXT, VllmDriver
from fma_ray.engines.vllm.flags import CACHE_SIZE_FLAG
from fma_ray.protocol.profile import CacheShape, ModelKind, ModelProfile
from testkit.doubles import ledger
from testkit.doubles.instant import InstantEngine
from testkit.doubles.nvml.pynvml import TOTAL

PATH = "testkit.doubles.misjudged:MisjudgedEngine"
GIB = 2**30
TOKENS_PER_GIB = 8192
MAX_TOKENS = 32768


def _bytes_of(args, flag):
    return int(float(flag_value(args, flag)) * GIB)


def _cache_bytes(spec):
    if size := flag_value(spec.args, CACHE_SIZE_FLAG):
        return int(size)
    fixed_bytes = _bytes_of(spec.args, "--takes") // spec.device_count
    return int(spec.memory_fraction * TOTAL) - fixed_bytes


def _fixed_length(args):
    return int(flag_value(args, "--max-model-len") or 0)


def _tokens_that_fit(spec):
    bytes_per_token = GIB // TOKENS_PER_GIB * int(flag_value(spec.args, "--cache-times") or 1)
    return _cache_bytes(spec) * spec.device_count // bytes_per_token


class MisjudgedDriver(EngineDriver):
    """Sizes the cache, and reads a start's log, as vLLM's driver does."""

    _vllm = VllmDriver()
    failures = _vllm.failures
    cache_args, lacked_memory = _vllm.cache_args, _vllm.lacked_memory
    measured_cache_bytes = _vllm.measured_cache_bytes

    def profile(self, summary, args, hardware):
        weight_bytes = _bytes_of(args, "--estimate")
        if "--no-cache" in args:
            return ModelProfile(kind=ModelKind.EMBED, weight_bytes=weight_bytes)
        return ModelProfile(
            kind=ModelKind.GENERATE,
            max_model_len=_fixed_length(args) or MAX_TOKENS,
            is_length_fixed=bool(_fixed_length(args)),
            weight_bytes=weight_bytes,
            cache=CacheShape(bytes_per_token=GIB // TOKENS_PER_GIB, max_split=2),
            device_counts=(1, 2),
        )

    async def describe(self, client, spec, weight_bytes):
        if "--no-cache" in spec.args:
            return EngineInfo()
        own_length = int(flag_value(spec.args, "--own-length") or MAX_TOKENS)
        context = _fixed_length(spec.args) or min(own_length, _tokens_that_fit(spec))
        return EngineInfo(max_model_len=context)


DRIVER = MisjudgedDriver(PATH, PATH)


class MisjudgedEngine(InstantEngine):
    """Fails with vLLM's words if it lacks memory. On a GPU it records its memory in $GPU_LEDGER."""

    def __init__(self, spec):
        super().__init__(spec)
        self._awake_bytes = _bytes_of(spec.args, "--takes") // spec.device_count
        if self._awake_bytes > TOTAL:
            raise MemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        if "--no-cache" not in spec.args:
            self._awake_bytes += self._allocate_cache()
        self._hold(self._awake_bytes)

    def _allocate_cache(self):
        if self.spec.memory_fraction:
            print(f"{CACHE_SIZE_TEXT}{_cache_bytes(self.spec) / GIB:.2f} GiB")
        if _tokens_that_fit(self.spec) <= 0:
            raise ValueError("Cannot auto-fit max_model_len: not enough GPU memory available")
        if _tokens_that_fit(self.spec) < _fixed_length(self.spec.args):
            raise ValueError("To serve at least one request with the model's max seq len")
        return _cache_bytes(self.spec)

    async def sleep(self):
        await super().sleep()
        self._hold(0)

    async def wake(self):
        await super().wake()
        self._hold(self._awake_bytes)

    def _hold(self, size_bytes):
        if self.spec.memory_fraction:
            ledger.record(size_bytes)
