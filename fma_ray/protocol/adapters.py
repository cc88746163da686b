"""LoRA adapters, as the controller, the launchers and the engines tell each other of them.

A launcher finds out which weights an adapter has, and the controller *pins* the adapter to those.
Each launcher then finds the pinned weights on its own node, and lists them for its engines.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from typing import TYPE_CHECKING

from fma_ray.protocol.revision import RevisionKey, WeightsId

if TYPE_CHECKING:
    from fma_ray.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class AdapterPin:
    """The exact weights of an adapter, or the reason why it has none, or neither as yet.

    It is stored in the controller's record and in the state directory, so its fields are a format.
    """

    source: str  # Its directory or its hub name, as the config has it.
    weights: WeightsId | None = None
    rank: int = 0
    trained_on: str = ""  # The base that its config names.
    problem: str = ""  # A clause that any client may see.

    @property
    def is_pending(self) -> bool:
        return not (self.weights or self.problem)

    def has_weights_of(self, other: "AdapterPin") -> bool:
        """Return whether both are pinned, and to the same weights."""
        if self.weights is None or other.weights is None or self.source != other.source:
            return False
        return not self.weights.differs_from(other.weights)


PinsByModel = dict[str, dict[str, AdapterPin]]  # By the base's name, and then by the adapter's.
PinsByRevision = Mapping[RevisionKey, Mapping[str, AdapterPin]]


@dataclass(frozen=True, kw_only=True)
class AdapterCheck:
    """Asks a launcher which weights some of a model's adapters have at present."""

    base: "ModelConfig"
    pins: Mapping[str, AdapterPin]  # As they are known. One stays if the hub does not answer.


@dataclass(frozen=True, kw_only=True)
class AdapterInspection:
    """One launcher's answer to an AdapterCheck."""

    engine: str  # The kind of engine that runs the base there.
    pins: Mapping[str, AdapterPin]


@dataclass(frozen=True, kw_only=True)
class AdapterEntry:
    """One adapter that an engine may be asked for. It loads the adapter at the first request.

    With neither a `path` nor an `error`, the adapter is being downloaded, and its requests wait.
    """

    id: str  # It is equal only for the same weights, so nothing cached under it can be stale.
    path: str = ""  # A folder on the engine's node.
    # These two are the folder's `FileIdentity`. Files that differ from it are not loaded.
    contents: str = ""
    times: str = ""
    error: str = ""  # Why it cannot be served, as a sentence for clients.


def retry_delays_s() -> Iterator[float]:
    """Return the waits between the attempts to pin an adapter, or to get it onto a node."""
    return chain((2.0, 4.0, 8.0, 15.0, 30.0), repeat(60.0))
