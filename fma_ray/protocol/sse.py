"""Splits a stream of server-sent events into whole events, with only the standard library."""

import re

_DATA_LINE = re.compile(rb"^data: ?([^\r\n]*)", re.MULTILINE)


class EventSplitter:
    """Takes a stream's chunks, which may end anywhere, and returns its events and comments."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the events that this chunk completes, each with its closing blank line."""
        *events, self._partial = (self._partial + chunk).replace(b"\r\n", b"\n").split(b"\n\n")
        return [event + b"\n\n" for event in events if event]


def data_of(event: bytes) -> bytes:
    """Return an event's data, which is empty for a comment."""
    return b"\n".join(_DATA_LINE.findall(event))
