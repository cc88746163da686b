"""The Unix socket on which a gateway serves its Pod's preStop hook.

Only the Pod's own user can reach it, so the hook needs no key and no client can drain a node.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from fma_ray.protocol.drain import SOCKET_VARIABLE, DrainRequest

logger = logging.getLogger(__name__)


async def serve(path: str, drain: Callable[[DrainRequest], AsyncIterator[str]]) -> None:
    """Answer each hook with the lines that `drain` yields for its request, until cancelled."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, ValueError, msgspec.DecodeError):
            request = msgspec.json.decode(await reader.readline(), type=DrainRequest)
            async for line in drain(request):
                writer.write(f"{line}\n".encode())
                await writer.drain()

    try:
        # This replaces the socket of an earlier gateway, or of the container before a restart.
        server = await asyncio.start_unix_server(answer, path)
        Path(path).chmod(0o600)
    except OSError as error:
        logger.error("This node cannot be drained: %s=%s: %s", SOCKET_VARIABLE, path, error)
        return
    with closing(server):
        await asyncio.Future()
