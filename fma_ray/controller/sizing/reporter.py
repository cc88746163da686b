"""The SizeReporter says what each model is, takes and serves, for the status and the gateways.

A model is described by its engines if it has any, and otherwise by what the plan expects of one.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from fma_ray.capacity import needs
from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.controller.registry import ModelRegistry
from fma_ray.controller.sizing.planning import device_kind
from fma_ray.controller.sizing.profiles import UNKNOWN
from fma_ray.protocol.routing import ModelTraits
from fma_ray.protocol.shares import DeviceKind, Share
from fma_ray.scheduling import ModelView
from fma_ray.units import format_names

# The status points out an engine whose planned share has become this many times its own.
_NOTABLE_GROWTH = 1.5
_MAX_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class EngineSize:
    """What one engine takes and serves: as it has started, or as the plan expects."""

    device: DeviceKind
    share: Share
    max_model_len: int | None  # None stands for the model's own context.


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """All that is shown of a model's kind and size. None means not known yet."""

    traits: ModelTraits
    engine: str | None
    share: str | None
    lowered_from: int | None  # Its own context, if it is served with less.


class SizeReporter:
    """Describes models. `pools` is a live view of the devices that are planned for."""

    def __init__(self, registry: ModelRegistry, pools: Collection[DevicePool]) -> None:
        self.engines: dict[str, EngineSize] = {}  # By id, for those that have started.
        self._registry = registry
        self._profiles = registry.profiles
        self._pools = pools

    def kind_traits(self, name: str) -> ModelTraits:
        """Return those of a model's traits that decide which routes it serves."""
        key = self._registry.current.keys.get(name)
        return ModelTraits(kind=self._profiles.kind(key) if key else None)

    def report(self, model: ModelView) -> ModelReport:
        """Describe a model by the engine with the shortest context, which any request may reach."""
        key = self._registry.current.keys[model.name]
        engines = [engine.id for engine in model.engines if not engine.terminating]
        started = [self.engines[each] for each in engines or model.kept_in if each in self.engines]
        sizes = started or self._expected_sizes(model)
        size = min(sizes, key=lambda size: size.max_model_len or float("inf"), default=None)
        estimates = self._profiles.estimates(key)
        profile = estimates.get(size.device, UNKNOWN) if size else self._profiles.best(key)
        own = profile.max_model_len
        served = (size.max_model_len or own) if size else None
        return ModelReport(
            traits=ModelTraits(kind=self._profiles.kind(key), max_model_len=served),
            engine=profile.engine or None,
            share=size.share.text_on(size.device) if size else None,
            lowered_from=own if own and served and served < own else None,
        )

    def notes(self, models: Iterable[ModelView]) -> list[str]:
        """Name the chat models whose engines lack a cache that the plan now has room for."""
        names = [model.name for model in models if self._could_grow(model)]
        if not names:
            return []
        return [
            f"The plan now has a much larger share for {format_names(names, _MAX_NAMED)}. "
            "A model gets it at its next start, which `fma stop` brings about."
        ]

    def _could_grow(self, model: ModelView) -> bool:
        policy = model.policy
        if not (model.engines and policy.has_auto_share and policy.is_sized):
            return False
        profile = self._profiles.best(self._registry.current.keys[model.name])
        if not profile.weight_bytes or profile.kind not in needs.CHAT_KINDS:
            return False
        gpus = (pool.capacity for pool in self._pools if pool.memory.on_gpu)
        planned_bytes = min(map(policy.share_bytes_on, gpus), default=0)
        sizes = (self.engines.get(engine.id) for engine in model.engines if not engine.terminating)
        held = (size.share.size_bytes for size in sizes if size)  # None for a whole device.
        return any(each and each * _NOTABLE_GROWTH <= planned_bytes for each in held)

    def _expected_sizes(self, model: ModelView) -> Iterator[EngineSize]:
        """Yield what a new engine would take and serve, on each kind of device that can hold it."""
        key = self._registry.current.keys[model.name]
        is_automatic = key in self._registry.current.automatic
        for pool in self._pools if model.policy.is_sized else ():
            device, share = device_kind(pool), model.policy.share_on(pool.capacity)
            if share.devices > pool.most_together:
                continue
            profile = self._profiles.for_planning(key, device)
            length = None
            # On a CPU, a share that the config gives says nothing about the engine's cache.
            if profile.weight_bytes and (is_automatic or device == "gpu"):
                length = needs.context_of(profile, pool.memory, pool.bytes_of(share), share.devices)
            yield EngineSize(device=device, share=share, max_model_len=length or None)
