"""A model hub whose branches move when a test says so, which the real one's cannot.

It speaks as much of the hub's protocol as `huggingface_hub` needs for a download.
"""

import hashlib
from contextlib import asynccontextmanager

from aiohttp import web

from fma_ray import ports


class Hub:
    """The hub's repositories. Give `env` to whatever should download from it."""

    def __init__(self, cache):
        self._cache = cache
        self._branches, self._commits = {}, {}
        self.url = ""
        self.failure = None  # A status with which to answer everything.

    @property
    def env(self):
        own = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(self._cache), "NO_PROXY": "127.0.0.1"}
        return own | {"no_proxy": "127.0.0.1"}

    def push(self, repository, weights, files=("config.json", "model.safetensors")):
        """Move a repository's branch to a new commit whose weights are this text, and return it."""
        commit = hashlib.sha1(weights.encode()).hexdigest()
        self._branches[repository] = commit
        self._commits[commit] = {n: b"{}" if ".json" in n else weights.encode() for n in files}
        return commit

    async def answer(self, request):
        found = request.match_info
        head = self._branches.get(f"{found['owner']}/{found['name']}")
        if self.failure or not head:
            headers = {} if self.failure else {"x-error-code": "RepoNotFound"}
            return web.Response(status=self.failure or 404, headers=headers)
        commit = head if found.get("revision", "main") == "main" else found["revision"]
        files = self._commits[commit]
        if "file" in found:
            body = files[found["file"]]
            headers = {"x-repo-commit": commit, "etag": hashlib.sha1(body).hexdigest()}
            return web.Response(body=body, headers=headers)
        if found.get("route") == "tree":
            return web.json_response(
                [
                    {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                    for n, b in files.items()
                ]
            )
        siblings = [{"rfilename": name} for name in files]
        return web.json_response({"id": found["name"], "sha": commit, "siblings": siblings})


@asynccontextmanager
async def model_hub(cache):
    hub, app = Hub(cache), web.Application()
    app.router.add_get("/api/models/{owner}/{name}", hub.answer)
    app.router.add_get("/api/models/{owner}/{name}/{route}/{revision}", hub.answer)
    app.router.add_get("/{owner}/{name}/resolve/{revision}/{file}", hub.answer)
    runner, listener = web.AppRunner(app), ports.listen("127.0.0.1")
    hub.url = ports.http_url(*listener.getsockname())
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        yield hub
    finally:
        await runner.cleanup()
