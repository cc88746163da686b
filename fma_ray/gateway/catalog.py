"""The catalog holds the names that clients may ask for: models, aliases, adapters and presets."""

import difflib
import heapq
from collections.abc import Mapping
from functools import cached_property
from itertools import islice, pairwise

from fma_ray.errors import FmaError
from fma_ray.protocol.routing import Target

_MAX_LISTED = 10
_MAX_SUGGESTED = 3
# An unknown name can be as long as a body, so only this much of it is compared and quoted.
_MAX_NAME_CHARS = 256
# difflib is too slow for thousands of names, so it gets only this many of the likeliest ones.
_MAX_COMPARED = 20
# The catalogs of revoked keys would otherwise pile up for as long as the models stay the same.
_MAX_LIMITED = 10_000


class Catalog:
    """Resolves names, and suggests others for an unknown one. Its names never change."""

    def __init__(self, names: Mapping[str, Target]) -> None:
        self.names = names
        self._limited: dict[frozenset[str], Catalog] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def limited_to(self, granted: frozenset[str] | None) -> "Catalog":
        """Return the catalog of a key that was given these names, or of one that has all.

        The name of a model or an adapter also grants its aliases and presets, which are the same
        weights. A model's name does not grant its adapters, which may belong to someone else.
        """
        if granted is None:
            return self
        limited = self._limited.get(granted)
        if limited is None:
            if len(self._limited) >= _MAX_LIMITED:
                self._limited.clear()
            names = {
                name: target
                for name, target in self.names.items()
                if name in granted or target.served_name in granted
            }
            limited = self._limited[granted] = Catalog(names)
        return limited

    def resolve(self, name: str) -> Target:
        """Return what `name` stands for, or raise an error that suggests other names."""
        if name in self.names:
            return self.names[name]
        shortened = name[:_MAX_NAME_CHARS]
        message = f"There is no model {shortened!r}. {self._suggestion(shortened)}"
        raise FmaError("model_not_found", message)

    def _suggestion(self, name: str) -> str:
        if similar := self._similar_names(name):
            return f"Did you mean {', '.join(similar)}?"
        if not self.names:
            return "There are no models yet."
        listed = ", ".join(islice(self.names, _MAX_LISTED))
        if len(self.names) > _MAX_LISTED:
            return f"The models are {listed} and more; see /v1/models."
        return f"The models are {listed}."

    def _similar_names(self, name: str) -> list[str]:
        """Return the known names that resemble `name`, contain it, or are contained in it."""
        wanted = name.lower()
        by_lower_case = self._by_lower_case
        similar = difflib.get_close_matches(wanted, self._likeliest(wanted), n=_MAX_SUGGESTED)
        similar += [known for known in by_lower_case if wanted and wanted in known]
        similar += [known for known in by_lower_case if len(known) > 2 and known in wanted]
        return [by_lower_case[known] for known in islice(dict.fromkeys(similar), _MAX_SUGGESTED)]

    def _likeliest(self, wanted: str) -> list[str]:
        """Return the known names, in lower case, that share most pairs of letters with `wanted`."""
        wanted_pairs, known_pairs = _letter_pairs(wanted), self._pairs_by_name
        return heapq.nsmallest(
            _MAX_COMPARED, known_pairs, key=lambda known: len(wanted_pairs ^ known_pairs[known])
        )

    @cached_property
    def _by_lower_case(self) -> dict[str, str]:
        return {name.lower(): name for name in self.names}

    @cached_property
    def _pairs_by_name(self) -> dict[str, set[str]]:
        return {name: _letter_pairs(name) for name in self._by_lower_case}


def _letter_pairs(name: str) -> set[str]:
    return set(map("".join, pairwise(name)))
