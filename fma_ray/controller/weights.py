"""Which exact weights each revision stands for, so that all of its engines load the same.

An apply settles them. Otherwise the first fetch finds them, and they are final once an engine has
started: until then a broken folder can be mended without an apply.
"""

from collections.abc import Callable, Collection

from fma_ray.config.declared import DeclaredModel
from fma_ray.protocol.launcher import LauncherApi
from fma_ray.protocol.revision import Revision, RevisionKey, WeightsId


class RevisionWeights:
    """`on_final` is called when there is something new to save."""

    def __init__(self, on_final: Callable[[], None]) -> None:
        self._found: dict[RevisionKey, WeightsId] = {}
        self._final: set[RevisionKey] = set()
        self._on_final = on_final

    def get(self, revision: Revision) -> WeightsId | None:
        return self._found.get(revision.key)

    def final(self, revision: Revision) -> WeightsId | None:
        return self.get(revision) if revision.key in self._final else None

    def settle(self, revision: Revision, weights: WeightsId) -> None:
        self._found[revision.key] = weights
        self._final.add(revision.key)

    def started(self, revision: Revision, weights: WeightsId) -> None:
        """An engine serves these. No apply can move a requester's model on, so it stays open."""
        self._found.setdefault(revision.key, weights)
        if not (revision.key in self._final or isinstance(revision.config, DeclaredModel)):
            self._final.add(revision.key)
            self._on_final()

    def reopen(self, revision: Revision) -> None:
        """Call when nothing uses what was found. Unless that is final, it is looked for anew."""
        if revision.key not in self._final:
            self._found.pop(revision.key, None)

    async def fetch(self, launcher: LauncherApi, revision: Revision) -> int:
        """Get the revision's weights onto `host`. Return the least that they take on GPUs."""
        while True:
            wanted = self.get(revision)
            found, weight_bytes = await launcher.fetch(revision, wanted)
            known = self.get(revision)
            # Otherwise another host's first fetch has ended sooner, and found other weights.
            if known in (None, wanted) or not found.differs_from(known):
                self._found[revision.key] = found.with_copies_of(known or found)
                return weight_bytes

    def keep_only(self, keys: Collection[RevisionKey]) -> None:
        self._found = {key: weights for key, weights in self._found.items() if key in keys}
        self._final &= self._found.keys()
