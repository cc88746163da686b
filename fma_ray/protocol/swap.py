"""Shared engines: which models may use one engine, and the swap from one of them to another."""

from dataclasses import dataclass

from fma_ray.protocol.memory import Tier, WeightImage
from fma_ray.protocol.revision import RevisionKey


@dataclass(frozen=True)
class EngineGroup:
    """What a model needs of an engine in order to be swapped into it, or what an engine offers."""

    key: str  # A digest of everything about a model but the values of its weights.
    lora_rank: int = 0  # The highest rank of an adapter. It is 0 where ranks do not matter.

    def admits(self, needed: "EngineGroup") -> bool:
        """Return whether an engine of this group can serve a model that has the `needed` one."""
        return self.key == needed.key and self.lora_rank >= needed.lora_rank


@dataclass(frozen=True)
class KeptImage:
    """The weight image of a model that an engine has served, and can swap in again."""

    revision: RevisionKey
    image: WeightImage


@dataclass(frozen=True, kw_only=True)
class SwapOptions:
    """How an engine turns from one model to another."""

    tier: Tier = Tier.HOST  # Where the new model's image goes, unless the engine has kept one.
    keep_previous: bool = True  # Otherwise the previous model's image is dropped first.
    wake: bool = True  # Otherwise the engine is a sleeper that has kept the image, and sleeps on.
