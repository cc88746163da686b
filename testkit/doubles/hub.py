"""A model hub whose branches move when a test says so, which the real one's cannot.

It speaks as much of the hub's protocol as `huggingface_hub` needs for a download.
"""

import asyncio
import hashlib
from contextlib import asynccontextmanager

from aiohttp import web

from fma_ray import ports

PAGE_SIZE = 1000  # The files in one page of a listing, as on the real hub.


class Hub:
    """The hub's repositories. Give `env` to whatever should download from it."""

    def __init__(self, cache):
        self._cache = cache
        self._branches, self._commits = {}, {}
        self.url = ""
        self.failure = None  # A status with which to answer everything.
        self.tokens = {}  # The token that each private repository requires.
        self.may_download = asyncio.Event()  # While it is clear, downloads of weights wait.
        self.may_download.set()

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

    def push_files(self, repository, files):
        """Like `push`, for a mapping from each file's name to its bytes."""
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self._branches[repository] = commit
        self._commits[commit] = dict(files)
        return commit

    def push_directory(self, repository, directory):
        """Like `push`, for the files in a directory."""
        return self.push_files(repository, {f.name: f.read_bytes() for f in directory.iterdir()})

    async def answer(self, request):
        found = request.match_info
        repository = f"{found['owner']}/{found['name']}"
        head = self._branches.get(repository)
        token = self.tokens.get(repository)
        if token and request.headers.get("authorization") != f"Bearer {token}":
            head = None
        if self.failure or not head:
            headers = {} if self.failure else {"x-error-code": "RepoNotFound"}
            return web.Response(status=self.failure or 404, headers=headers)
        commit = head if found.get("revision", "main") == "main" else found["revision"]
        files = self._commits[commit]
        if "file" in found:
            return await self._file(request, commit, found["file"])
        if found.get("route") == "tree":
            return _page_of_tree(request, files)
        siblings = [{"rfilename": name} for name in files]
        return web.json_response({"id": found["name"], "sha": commit, "siblings": siblings})

    async def _file(self, request, commit, name):
        body = self._commits[commit].get(name)
        headers = {"x-repo-commit": commit}
        if body is None:
            return web.Response(status=404, headers=headers | {"x-error-code": "EntryNotFound"})
        headers["etag"] = hashlib.sha1(body).hexdigest()
        if "range" in request.headers:
            return web.Response(status=206, body=body[request.http_range], headers=headers)
        if request.method == "GET" and name.endswith((".safetensors", ".gguf")):
            await self.may_download.wait()
        return web.Response(body=body, headers=headers)


def _page_of_tree(request, files):
    first = int(request.query.get("cursor", 0))
    end = first + PAGE_SIZE
    entries = [
        {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for name, body in list(files.items())[first:end]
    ]
    link = {"link": f'<{request.url.update_query(cursor=end)}>; rel="next"'}
    return web.json_response(entries, headers=link if end < len(files) else {})


@asynccontextmanager
async def model_hub(cache):
    hub, app = Hub(cache), web.Application()
    app.router.add_get("/api/models/{owner}/{name}", hub.answer)
    app.router.add_get("/api/models/{owner}/{name}/{route}/{revision}", hub.answer)
    app.router.add_get("/{owner}/{name}/resolve/{revision}/{file:.+}", hub.answer)
    runner, listener = web.AppRunner(app), ports.listen("127.0.0.1")
    hub.url = ports.http_url(*listener.getsockname())
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        yield hub
    finally:
        hub.may_download.set()
        await runner.cleanup()
