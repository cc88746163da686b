"""Turning tokens into text while they are being generated, and finding stop strings in it."""

from collections.abc import Callable, Sequence

# The first token is decoded together with this many of the prompt's, because some tokenizers drop
# the leading space of a token that is decoded alone.
_PROMPT_CONTEXT_TOKENS = 5
# A tokenizer decodes the bytes of an incomplete character as this one.
_REPLACEMENT_CHARACTER = "\ufffd"


class Detokenizer:
    """An incremental decoder for one choice, which releases text only once it is safe to send.

    It holds back an incomplete character, and any text that may turn out to begin a stop string.
    `stopped` becomes True when a stop string is complete. The stop string itself is never released.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stop_strings: Sequence[str]
    ) -> None:
        self._decode = decode
        self._stop_strings = stop_strings
        self._context_tokens = list(prompt[-_PROMPT_CONTEXT_TOKENS:])  # The last ones decoded.
        self._pending_tokens: list[int] = []  # These have not made a complete character yet.
        self._held_text = ""  # This may be the beginning of a stop string.
        self.stopped = False

    def add(self, token: int) -> str:
        """Take the next token, and return the text that has become safe to send."""
        self._pending_tokens.append(token)
        new_text = self._decode_pending()
        if new_text.endswith(_REPLACEMENT_CHARACTER):
            return ""
        if new_text:
            self._context_tokens = self._pending_tokens
            self._pending_tokens = []
        text = self._held_text + new_text
        stop_positions = [text.index(stop) for stop in self._stop_strings if stop in text]
        if stop_positions:
            self.stopped = True
            return text[: min(stop_positions)]
        safe_length = self._safe_length(text)
        self._held_text = text[safe_length:]
        return text[:safe_length]

    def flush(self) -> str:
        """Return the text that is still held back. Call this after the last token."""
        return "" if self.stopped else self._held_text + self._decode_pending()

    def _decode_pending(self) -> str:
        with_context = self._decode(self._context_tokens + self._pending_tokens)
        return with_context[len(self._decode(self._context_tokens)) :]

    def _safe_length(self, text: str) -> int:
        """Return the length of `text` without the longest ending that begins a stop string."""
        for position in range(len(text)):
            if any(stop.startswith(text[position:]) for stop in self._stop_strings):
                return position
        return len(text)
