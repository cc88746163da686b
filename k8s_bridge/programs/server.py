"""Runs a Pod program's HTTP servers until SIGTERM."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping

from aiohttp import web

_DRAIN_TIMEOUT_S = 125.0  # This fits within the grace period that the bridge gives a provider.


def port_from(variable: str, default: int) -> int:
    """Return the port in an environment variable. Exit with a message if it holds no port."""
    text = os.environ.get(variable) or str(default)
    if not (text.isascii() and text.isdecimal() and 0 < int(text) < 65536):
        sys.exit(f"{variable} should be a port number (found {text!r}).")
    return int(text)


async def serve(apps: Mapping[int, web.Application], may_exit: asyncio.Event | None = None) -> None:
    """Serve each application on its port, until SIGTERM has come and `may_exit` is set.

    The servers listen on POD_IP if that is set, and otherwise on all of the Pod's addresses.
    """
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    runners = [await _listen(app, port) for port, app in apps.items()]
    await terminated.wait()
    if may_exit:
        await may_exit.wait()
    await asyncio.gather(*(runner.cleanup() for runner in runners))


async def _listen(app: web.Application, port: int) -> web.AppRunner:
    # With handler cancellation, a client that disconnects also cancels its request to the engine.
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_TIMEOUT_S
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, os.environ.get("POD_IP"), port, backlog=1024).start()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise SystemExit(f"Cannot listen on port {port}: {reason}.") from None
    return runner
