"""`fma keep-keys`: carries the chart's keys through a `helm rollback`.

A rollback writes the keys that its revision had, which would bring back one that has since been
replaced. So one hook moves the current keys to entries that Helm does not write, and another moves
them back. The controller prefers those entries, so the old keys never count, even for a moment.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from fma_ray.state.key_secret import KEPT_ENTRIES
from k8s_bridge.hook_client import connected
from k8s_bridge.kube import kinds
from k8s_bridge.kube.api import MERGE_PATCH, ApiError

# This takes a Secret's data, and returns the entries to change. None removes one.
Move = Callable[[Mapping[str, str]], dict[str, str | None]]


def set_aside(data: Mapping[str, str]) -> dict[str, str | None]:
    """Move the keys out of Helm's way. One that is absent is kept as an empty entry.

    The entries are removed, and not just copied, because Helm 4 refuses to overwrite a value that
    someone else wrote. What a failed rollback has set aside stays.
    """
    kept = {aside: data.get(aside, data.get(entry, "")) for entry, aside in KEPT_ENTRIES.items()}
    return {**kept, **dict.fromkeys(KEPT_ENTRIES)}


def restore(data: Mapping[str, str]) -> dict[str, str | None]:
    """Put back the keys that were set aside, over those that Helm has written."""
    changes: dict[str, str | None] = {}
    for entry, aside in KEPT_ENTRIES.items():
        if aside in data:
            changes |= {entry: data[aside] or None, aside: None}
    return changes


async def move_keys(name: str, namespace: str, kubeconfig: Path | None, move: Move) -> None:
    """Make one of those two moves in the named Secret, if there is such a Secret."""
    async with connected(namespace, kubeconfig, f"keep the keys of {name}") as api:
        try:
            secret = await api.call("GET", kinds.SECRET, name)
        except ApiError as error:
            if error.status == 404:
                return
            raise
        if changes := move(secret.get("data", {})):
            unchanged = {"resourceVersion": secret["metadata"]["resourceVersion"]}
            patch = {"metadata": unchanged, "data": changes}
            await api.call("PATCH", kinds.SECRET, name, patch, content_type=MERGE_PATCH)
