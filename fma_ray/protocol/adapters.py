"""What a launcher tells an engine about its model's LoRA adapters."""

from dataclasses import dataclass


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
