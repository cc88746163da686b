"""Reads parts of a repository on the hub, without downloading it and without retries.

The library's own listing retries for 20 s, and after each refused connection it closes the client
that the whole process shares. One model's wrong HF_ENDPOINT would so fail other models' look-ups.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote


@dataclass(frozen=True)
class HubRepository:
    """One revision of a repository, at the endpoint and with the token of an `HfApi`."""

    api: Any
    name: str
    revision: str | None
    timeout_s: float

    def file_sizes(self) -> dict[str, int]:
        """Return the size of each file, by its path."""
        revision = quote(self.revision or "main", safe="")
        url = f"{self.api.endpoint}/api/models/{self.name}/tree/{revision}?recursive=true"
        entries = []
        while url:
            with self._get(url) as response:
                response.read()
            entries += response.json()
            url = response.links.get("next", {}).get("url")
        return {entry["path"]: entry["size"] for entry in entries if entry["type"] == "file"}

    def open(self, file: str) -> Any:
        """Return a context manager for the response that streams a file."""
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self.name, file, revision=self.revision, endpoint=self.api.endpoint)
        return self._get(url)

    @contextmanager
    def _get(self, url: str) -> Iterator[Any]:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers(token=self.api.token)
        with get_session().stream(
            "GET", url, headers=headers, timeout=self.timeout_s, follow_redirects=True
        ) as response:
            yield response.raise_for_status()
