"""The calls that the controller makes to a gateway that it keeps on a node."""

from typing import Protocol


class NodeGatewayApi(Protocol):
    """A node's gateway, which listens from when it is created until it is stopped."""

    async def pid(self) -> int: ...

    async def active_requests(self) -> int:
        """Return how many inference requests it holds."""

    async def wait_stopped(self) -> None:
        """Return once it no longer listens."""

    async def retire(self) -> None:
        """Fail its readiness probe, finish its requests, and then stop."""

    async def stop(self) -> None:
        """Cut off its requests, deliver its last records, and stop."""
