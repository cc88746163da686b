"""OpenAI's reply formats."""

import time
import uuid
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Piece:
    """Some text of one choice. The last piece of each has a reason."""

    choice: int
    text: str
    finish_reason: str | None = None


class Reply:
    def __init__(self, model: str, *, chat: bool, prompt_tokens: int) -> None:
        self._chat = chat
        self._prompt_tokens = prompt_tokens
        self._begun: set[int] = set()
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "object": "chat.completion.chunk" if chat else "text_completion",
        }
        self.completion_tokens = 0

    def chunk(self, piece: Piece) -> dict[str, Any]:
        role = {} if piece.choice in self._begun else {"role": "assistant"}
        self._begun.add(piece.choice)
        return {**self._head, "choices": [self._choice(piece, "delta", role)]}

    def usage_chunk(self) -> dict[str, Any]:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self._prompt_tokens + self.completion_tokens,
        }
        return {**self._head, "choices": [], "usage": usage}

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        choices = []
        for last in (piece for piece in pieces if piece.finish_reason):
            text = "".join(piece.text for piece in pieces if piece.choice == last.choice)
            joined = Piece(last.choice, text, last.finish_reason)
            choices.append(self._choice(joined, "message", {"role": "assistant"}))
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self.usage_chunk(), "object": kind, "choices": choices}

    def _choice(self, piece: Piece, key: str, role: dict[str, str]) -> dict[str, Any]:
        content = {key: {**role, "content": piece.text}} if self._chat else {"text": piece.text}
        return {
            "index": piece.choice,
            **content,
            "logprobs": None,
            "finish_reason": piece.finish_reason,
        }
