"""uvicorn's HTTP/1.1 protocol, changed to ignore offers to upgrade the connection.

Java's HttpClient and `curl --http2` offer HTTP/2 on an ordinary request. A server may ignore that,
but httptools takes all that follows the headers for the new protocol, and so drops the body.
uvicorn's other parser, h11, keeps the body and is slower for every request.
"""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_OFFER = (b"upgrade", b"http2-settings")
_INVALID = "Invalid HTTP request received."


class NoUpgradeProtocol(HttpToolsProtocol):
    """Parses a request that offers an upgrade a second time, without the offer."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
                return None
            except httptools.HttpParserError:
                return self.send_400_response(_INVALID)
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":  # An upgrade whatever its headers.
                    return self.send_400_response(_INVALID)
                data = self._head_without_offer() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _should_upgrade(self) -> bool:
        """Keep uvicorn from starting the request on the first parse. It asks only of an offer."""
        return True

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] not in _OFFER]
        return b"\r\n".join([*lines, b"", b""])
