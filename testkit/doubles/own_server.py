"""A user's own server, for a direct provider. It has the routes of vLLM that the bridge uses."""

import asyncio
from typing import Any

from aiohttp import web

from k8s_bridge.programs.server import serve

PORT = 8005


def application() -> web.Application:
    state: dict[str, Any] = {"is_sleeping": False, "calls": []}

    async def answer(request: web.Request) -> web.Response:
        if request.method == "POST":
            state["calls"].append(request.path_qs)
            state["is_sleeping"] = request.path == "/sleep"
        return web.json_response(state)

    app = web.Application()
    app.router.add_get("/{route:health|is_sleeping}", answer)
    app.router.add_post("/{route:sleep|wake_up}", answer)
    return app


if __name__ == "__main__":
    asyncio.run(serve({PORT: application()}))
