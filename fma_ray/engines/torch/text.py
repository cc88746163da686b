"""Turning tokens into text as they come."""

from collections.abc import Callable, Sequence

# Tokens decoded along with a new one. Alone, some tokenizers would drop its leading space.
_CONTEXT_TOKENS = 5


class TextStream:
    """Holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decode = decode
        self._stops = stops
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """Return the text that is now safe to send."""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith("\ufffd"):
            return ""
        if text:
            self._context, self._pending = self._pending, []
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return "" if self.stopped else self._held + self._pending_text()

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
