"""This module decides how much GPU memory a new engine may take, and so its KV cache's size."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from fma_ray.capacity.policies import capacity_of
from fma_ray.config.schema import Budgets
from fma_ray.engines.base import EngineSpec
from fma_ray.errors import FmaError
from fma_ray.launcher.engine_plan import EnginePlan
from fma_ray.launcher.memory.tracker import MemoryByGpu
from fma_ray.protocol.revision import RevisionKey
from fma_ray.protocol.shares import Device, Share
from fma_ray.protocol.swap import EngineGroup
from fma_ray.units import format_bytes


@dataclass(frozen=True, kw_only=True)
class _SizeKey:
    """Engines that agree in these fields find the same size for their KV cache."""

    models: EngineGroup | tuple[RevisionKey, str]  # A group, or one revision and its weights.
    gpu_name: str
    memory_fraction: float


@dataclass(frozen=True, kw_only=True)
class _Size:
    args: list[str]  # The flags that give an engine this size.
    measured_by: RevisionKey


class KvCacheSizer:
    """Gives the engines of one launcher their limit on GPU memory.

    An engine may size its KV cache from the free memory of the whole GPU, and awake neighbours
    disturb that measurement. So on a shared GPU, the size that one engine has measured is passed as
    flags to later engines of its revision or its group, and they skip the measurement.
    """

    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self._sizes: dict[_SizeKey, _Size] = {}
        self._starting: dict[str, _SizeKey] = {}  # By engine id, for engines on shared GPUs.
        self._cache_factors: dict[RevisionKey, int] = {}

    def cache_factor(self, revision: RevisionKey) -> int:
        """Return the `ShareFit.cache_factor` with which the revision last started."""
        return self._cache_factors.get(revision, 1)

    def spec_for(self, plan: EnginePlan, gpus: MemoryByGpu) -> EngineSpec:
        """Return the spec for an engine that is about to start on `gpus`, or on a CPU if none.

        Raise FmaError if a GPU has too little memory for any engine.
        """
        fetched, share = plan.fetched, plan.share
        if not gpus:
            return plan.spec
        fraction = min(
            self._memory_fraction(gpu, share, memory.free_bytes) for gpu, memory in gpus.items()
        )
        spec = replace(plan.spec, device="cuda", memory_fraction=fraction)
        first_gpu = next(iter(gpus))
        is_shared = share.fraction or share.size_bytes or first_gpu.portion < 1
        if not is_shared:
            return spec
        key = _SizeKey(
            models=fetched.engine_group or (plan.revision.key, str(fetched.weights)),
            gpu_name=first_gpu.name,
            memory_fraction=fraction,
        )
        self._starting[plan.engine_id] = key
        if key not in self._sizes:
            return spec
        # The user's own flags come last, so that they override the measured size.
        return replace(spec, args=[*self._sizes[key].args, *spec.args])

    def record_start(self, plan: EnginePlan, log_text: str, *, neighbours_changed: bool) -> None:
        """Remember the size in the log of an engine that has started, if it can be trusted."""
        self._cache_factors[plan.revision.key] = plan.fit.cache_factor
        key = self._starting.pop(plan.engine_id, None)
        if key is None or neighbours_changed:
            return
        if args := plan.driver.measured_args(plan.spec.args, log_text):
            self._sizes.setdefault(key, _Size(args=args, measured_by=plan.revision.key))

    def record_failure(self, engine_id: str) -> None:
        """Forget the size that was given to an engine that failed to start, as it may be the cause.

        Its measurement may have been disturbed too little to be noticed. Or it may have been
        rounded down to less than the model's longest sequence needs.
        """
        if key := self._starting.pop(engine_id, None):
            self._sizes.pop(key, None)

    def keep_only(self, revisions: Collection[RevisionKey]) -> None:
        """Forget the sizes that the engines of all other revisions have measured."""
        self._sizes = {
            key: size for key, size in self._sizes.items() if size.measured_by in revisions
        }
        self._cache_factors = {
            key: factor for key, factor in self._cache_factors.items() if key in revisions
        }

    def _memory_fraction(self, gpu: Device, share: Share, free_bytes: int) -> float:
        """Return the fraction of the whole GPU that a new engine may allocate."""
        share_bytes = capacity_of(gpu, self._budgets).share_bytes(share)
        available_bytes = min(share_bytes, free_bytes)
        if available_bytes < share.least_bytes:
            raise FmaError(
                "engine_start_failed",
                f"there is too little memory on GPU {gpu.index}: {format_bytes(free_bytes)} is "
                f"free and the model's share is {format_bytes(share_bytes)}, but an engine needs "
                f"at least {format_bytes(share.least_bytes)}",
            )
        return (available_bytes - share.context_bytes) / gpu.memory_bytes
