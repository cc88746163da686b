"""This module undoes what HTTP clients do to a body: compression, byte order marks and charsets.

Engines take only plain UTF-8 JSON, labelled as such, or a multipart form.
"""

import codecs
import json
import zlib
from collections.abc import Iterator

from python_multipart.multipart import parse_options_header

from fma_ray.errors import FmaError

JSON = b"application/json"

# Deflate expands by about 1,000 times at most, so one step gives no more than 4 MiB.
_STEP_BYTES = 4096
# These are values of zlib's `wbits`, which selects the header that it expects.
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_RAW_DEFLATE = -zlib.MAX_WBITS
# Python has these codecs, but they are not charsets.
_NOT_CHARSETS = {"idna", "punycode", "raw-unicode-escape", "unicode-escape"}


def decompress(body: bytes, content_encoding: bytes) -> Iterator[bytes]:
    """Yield the decompressed body in pieces, so that the caller can stop at its limit."""
    name = content_encoding.decode("latin-1").lower()
    if name not in ("gzip", "x-gzip", "deflate"):
        message = f"Content-Encoding {name[:40]!r} is not supported. Use gzip, deflate or none."
        raise FmaError("invalid_request", message)
    # The standard's `deflate` has a zlib header, which .NET and others leave out.
    is_raw = name == "deflate" and not _has_zlib_header(body)
    wbits = _RAW_DEFLATE if is_raw else _GZIP_OR_ZLIB
    stream = zlib.decompressobj(wbits)
    try:
        for start in range(0, len(body), _STEP_BYTES):
            rest = body[start : start + _STEP_BYTES]
            while rest:
                if stream.eof:  # A gzip file may have several members.
                    stream = zlib.decompressobj(wbits)
                yield stream.decompress(rest)
                rest = stream.unused_data
    except zlib.error as error:
        raise FmaError("invalid_request", f"The body is not valid {name}: {error}.") from None
    if not stream.eof:
        raise FmaError("invalid_request", f"The body is not valid {name}: it ends too early.")


def _has_zlib_header(body: bytes) -> bool:
    """Return whether the first two bytes name the deflate method and pass zlib's checksum."""
    return len(body) >= 2 and body[0] & 0x0F == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0


def to_utf8(body: bytes, content_type: bytes) -> bytes:
    """Return JSON text as UTF-8 with no byte order mark. If it is that already, return `body`."""
    charset: str = json.detect_encoding(body)
    if charset == "utf-8" and b";" in content_type:
        _, options = parse_options_header(content_type.lower())
        charset = options.get(b"charset", b"utf-8").decode("latin-1")
        # Some HTTP libraries state their default charset even when the body is UTF-8.
        if charset != "utf-8" and _is_utf8(body):
            return body
    if charset == "utf-8":
        return body
    try:
        if codecs.lookup(charset).name in _NOT_CHARSETS:
            raise LookupError(charset)
        return body.decode(charset).encode()
    except (LookupError, ValueError):
        message = f"The body cannot be read as {charset[:40]!r}. Send it as UTF-8."
        raise FmaError("invalid_request", message) from None


def _is_utf8(body: bytes) -> bool:
    try:
        body.decode()
    except UnicodeDecodeError:
        return False
    return True
