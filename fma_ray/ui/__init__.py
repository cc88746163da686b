"""This package serves the status page's static files. They hold no data, so they need no key.

The page's script is in `static/`, and starts at `main.js`. It polls the admin API for its data.
"""

from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

_PAGE_PATH = "/ui"
_DIRECTORY = Path(__file__).with_name("static")
_ASSET_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_ASSETS = {
    f"{_PAGE_PATH}/{file.name}": file
    for file in _DIRECTORY.iterdir()
    if file.suffix in _ASSET_TYPES
}

PATHS = frozenset({"/", _PAGE_PATH, *_ASSETS})


def routes() -> list[Route]:
    """Return a route for each of PATHS.

    The endpoints read `request.state.requested_path`, which is the path as the client spelled it.
    """
    page = (_DIRECTORY / "index.html").read_bytes()
    assets = [
        Route(path, partial(_asset, file.read_bytes(), _ASSET_TYPES[file.suffix]))
        for path, file in _ASSETS.items()
    ]
    return [Route("/", _redirect_to_page), Route(_PAGE_PATH, partial(_page, page)), *assets]


async def _page(html: bytes, request: Request) -> Response:
    # The page's relative URLs work only from its own path, and not from /ui/, for example.
    if request.state.requested_path != _PAGE_PATH:
        return await _redirect_to_page(request)
    return Response(html, headers=_HEADERS, media_type="text/html")


async def _asset(content: bytes, media_type: str, _: Request) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)


async def _redirect_to_page(request: Request) -> Response:
    """Redirect by a relative URL, so that a reverse proxy may serve the page under a prefix."""
    depth = request.state.requested_path.count("/") - 1
    return RedirectResponse("../" * depth + _PAGE_PATH.removeprefix("/"))
