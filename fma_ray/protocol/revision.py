"""A revision of a model: its settings, and the exact weights that go with them."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fma_ray.config import ModelConfig

RevisionKey = tuple[str, str]  # A model's name, and a revision's id.


@dataclass(frozen=True, kw_only=True)
class Revision:
    """One version of a model. An engine serves the same revision for all of its life."""

    name: str
    config: "ModelConfig"
    # Set by the apply that made it, so that new weights under the same settings get a new id.
    apply_id: str = ""

    @property
    def id(self) -> str:
        return "-".join(filter(None, (self.config.settings_digest, self.apply_id)))

    @property
    def key(self) -> RevisionKey:
        return self.name, self.id


@dataclass(frozen=True, kw_only=True)
class LocalCopy:
    """A revision's files on one node."""

    path: str  # With its links followed, so that it stays valid when one is pointed elsewhere.
    times: str  # A digest of the files' modification times. See FileIdentity.


@dataclass(frozen=True, kw_only=True)
class WeightsId:
    """Identifies exact weights. It is empty for an engine that fetches its weights by itself.

    It is stored in the controller's record and in the state directory, so its fields are a format.
    """

    commit: str = ""  # The commit on the hub.
    contents: str = ""  # A digest of local files: the model's, and those that its flags name.
    copies: dict[str, LocalCopy] = field(default_factory=dict)  # By the node's host name.
    # The highest rank of an adapter that a model's engines start for. The first fetch sets it.
    lora_rank: int | None = None

    def differs_from(self, other: "WeightsId") -> bool:
        """Return whether they are other weights, or a copy that both know has been touched."""
        both = self.copies.keys() & other.copies.keys()
        moved = any(self.copies[node] != other.copies[node] for node in both)
        return moved or (self.commit, self.contents) != (other.commit, other.contents)

    def with_copies_of(self, other: "WeightsId") -> "WeightsId":
        """Return this id, with the copies on nodes that only `other` knows."""
        return replace(self, copies=other.copies | self.copies)

    def __str__(self) -> str:
        parts = {"commit": self.commit[:12], "files": self.contents[:12]}
        return ", ".join(f"{kind} {digest}" for kind, digest in parts.items() if digest)
