"""The names that clients may ask for."""

import difflib
import time
from collections.abc import Mapping

from fma_ray.errors import FmaError

_LISTED = 10


class Catalog:
    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = names
        self._created = int(time.time())

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def resolve(self, name: str) -> str:
        """Return the model that `name` stands for."""
        if name in self.names:
            return self.names[name]
        raise FmaError("model_not_found", f"There is no model {name[:256]!r}. {self._hint(name)}")

    def describe(self, name: str) -> dict[str, object]:
        self.resolve(name)
        return {"id": name, "object": "model", "created": self._created, "owned_by": "fma-ray"}

    def listing(self) -> dict[str, object]:
        return {"object": "list", "data": [self.describe(name) for name in self.names]}

    def _hint(self, name: str) -> str:
        wanted = name[:256].lower()
        spelled = {known.lower(): known for known in self.names}
        near = difflib.get_close_matches(wanted, spelled, n=3)
        near += [known for known in spelled if wanted and wanted in known]
        near += [known for known in spelled if len(known) > 2 and known in wanted]
        if near:
            return f"Did you mean {', '.join(spelled[n] for n in list(dict.fromkeys(near))[:3])}?"
        if not self.names:
            return "There are no models yet."
        more = " and more; see /v1/models" if len(self.names) > _LISTED else ""
        return f"The models are {', '.join(list(self.names)[:_LISTED])}{more}."
