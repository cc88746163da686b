"""This module tracks the exact weights of each revision, so that all its engines load the same.

Once a revision's weights are *final*, only an apply can give its model other weights. An apply
makes them final at once. Otherwise the first fetch finds them, and they become final when an engine
has started. Until then, a broken directory can be fixed with no apply.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from fma_ray.config.declared import DeclaredModel
from fma_ray.protocol.launcher import FetchResult, LauncherApi
from fma_ray.protocol.revision import Revision, RevisionKey, WeightsId


class RevisionWeights:
    """The weights found for each revision. It calls `on_final` when there is more to save."""

    def __init__(self, on_final: Callable[[], None]) -> None:
        self._found: dict[RevisionKey, WeightsId] = {}
        self._final: set[RevisionKey] = set()
        self._on_final = on_final

    def get(self, revision: Revision) -> WeightsId | None:
        """Return the revision's weights, final or not, or None if none have been found."""
        return self._found.get(revision.key)

    def final(self, revision: Revision) -> WeightsId | None:
        """Return the revision's weights only if they are final."""
        return self.get(revision) if revision.key in self._final else None

    def set_final(self, revision: Revision, weights: WeightsId) -> None:
        self._found[revision.key] = weights
        self._final.add(revision.key)

    def record_start(self, revision: Revision, weights: WeightsId) -> None:
        """Record that an engine serves `weights`, which makes the revision's weights final.

        Those of a declared model never become final, because no apply could change them later.
        """
        known = self._found.setdefault(revision.key, weights)
        if known.lora_rank is None:  # The last controller may have ended before it saved the rank.
            self._found[revision.key] = replace(known, lora_rank=weights.lora_rank)
        if revision.key not in self._final and not isinstance(revision.config, DeclaredModel):
            self._final.add(revision.key)
            self._on_final()

    def forget_unless_final(self, revision: Revision) -> None:
        """Have the next fetch look for the weights afresh. Call this when nothing uses them."""
        if revision.key not in self._final:
            self._found.pop(revision.key, None)

    async def fetch(self, launcher: LauncherApi, revision: Revision) -> FetchResult:
        """Get the revision's weights onto a launcher. Return what it found."""
        while True:
            wanted = self.get(revision)
            result = await launcher.fetch(revision, wanted)
            found = result.weights
            known = self.get(revision)
            if known is None or known == wanted or _agrees_with(found, known):
                self._found[revision.key] = found.with_copies_of(known or found)
                if revision.key in self._final and self._found[revision.key] != known:
                    self._on_final()
                return result
            # Another launcher's first fetch ended sooner and found other weights, so get those.

    def keep_only(self, keys: Collection[RevisionKey]) -> None:
        self._found = {key: weights for key, weights in self._found.items() if key in keys}
        self._final &= self._found.keys()


def _agrees_with(found: WeightsId, known: WeightsId) -> bool:
    return not found.differs_from(known) and known.lora_rank in (None, found.lora_rank)
