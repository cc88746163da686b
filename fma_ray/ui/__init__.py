"""The status page's files. They hold no data, so they need no key."""

from pathlib import Path

from fma_ray import asgi

_PAGE = "/ui"
_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".svg": b"image/svg+xml",
}
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'"
)
_FILES = {
    _PAGE if file.suffix == ".html" else f"{_PAGE}/{file.name}": (file.suffix, file.read_bytes())
    for file in Path(__file__).with_name("static").iterdir()
    if file.suffix in _TYPES
}

PATHS = frozenset({*_FILES, "/"})


async def send(path: str, requested: str, send: asgi.Send) -> None:
    """Answer a GET of one of `PATHS`. `requested` is the path as the client spelled it."""
    if path in _FILES and (path != _PAGE or requested == _PAGE):
        suffix, body = _FILES[path]
        headers = [
            (b"content-type", _TYPES[suffix]),
            (b"content-security-policy", _POLICY),
            (b"x-content-type-options", b"nosniff"),
            (b"cache-control", b"no-cache"),
        ]
        status = 200
    else:  # Relative, like all of the page's URLs, so that a proxy may add a prefix.
        location = "../" * (requested.count("/") - 1) + _PAGE.removeprefix("/")
        status, body, headers = 307, b"", [(b"location", location.encode())]
    await asgi.send_head(send, status, [*headers, (b"content-length", b"%d" % len(body))])
    await asgi.send_chunk(send, body, last=True)
