"""Serving until SIGTERM."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping

from aiohttp import web

_DRAIN_S = 25.0  # Within a Pod's usual grace period.


def port_from(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not (text.isascii() and text.isdecimal() and 0 < int(text) < 65536):
        sys.exit(f"{variable} should be a port number (found {text!r}).")
    return int(text)


async def serve(
    apps: Mapping[int, web.Application], free_to_go: asyncio.Event | None = None
) -> None:
    """On POD_IP if it is set, and otherwise on all of the Pod's addresses."""
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    runners = []
    for port, app in apps.items():
        # A client that leaves takes its request to the engine along.
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_S
        )
        await runner.setup()
        runners.append(runner)
        try:
            await web.TCPSite(runner, os.environ.get("POD_IP"), port, backlog=1024).start()
        except OSError as error:
            raise SystemExit(
                f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}."
            ) from None
    await stop.wait()
    if free_to_go:
        await free_to_go.wait()
    await asyncio.gather(*(runner.cleanup() for runner in runners))
