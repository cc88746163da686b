"""The catalog holds the model names and aliases that clients may ask for."""

import difflib
import time
from collections.abc import Mapping

from fma_ray.errors import FmaError

_MAX_LISTED = 10
_MAX_SUGGESTED = 3
# An unknown name can be as long as a body, so only this much of it is compared and quoted.
_MAX_NAME_CHARS = 256


class Catalog:
    """Resolves names to models, and describes them as OpenAI's /v1/models does."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = names  # From each name and alias to its model.
        self._created = int(time.time())

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def resolve(self, name: str) -> str:
        """Return the model that `name` stands for, or raise an error that suggests other names."""
        if name in self.names:
            return self.names[name]
        shortened = name[:_MAX_NAME_CHARS]
        message = f"There is no model {shortened!r}. {self._suggestion(shortened)}"
        raise FmaError("model_not_found", message)

    def describe(self, name: str) -> dict[str, object]:
        """Return OpenAI's model object for `name`, or raise an error if the name is unknown."""
        self.resolve(name)
        return {"id": name, "object": "model", "created": self._created, "owned_by": "fma-ray"}

    def describe_all(self) -> dict[str, object]:
        return {"object": "list", "data": [self.describe(name) for name in self.names]}

    def _suggestion(self, name: str) -> str:
        if similar := self._similar_names(name):
            return f"Did you mean {', '.join(similar)}?"
        if not self.names:
            return "There are no models yet."
        listed = ", ".join(list(self.names)[:_MAX_LISTED])
        if len(self.names) > _MAX_LISTED:
            return f"The models are {listed} and more; see /v1/models."
        return f"The models are {listed}."

    def _similar_names(self, name: str) -> list[str]:
        """Return the known names that resemble `name`, contain it, or are contained in it."""
        wanted = name.lower()
        by_lower_case = {known.lower(): known for known in self.names}
        similar = difflib.get_close_matches(wanted, by_lower_case, n=_MAX_SUGGESTED)
        similar += [known for known in by_lower_case if wanted and wanted in known]
        similar += [known for known in by_lower_case if len(known) > 2 and known in wanted]
        return [by_lower_case[known] for known in dict.fromkeys(similar)][:_MAX_SUGGESTED]
