"""Building the torch engine's responses to chat and completion requests, in OpenAI's formats."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """A token's text and log-probability, with those of the likeliest tokens in its place."""

    text: str
    logprob: float
    top: Sequence["TokenLogprob"] = ()


@dataclass(frozen=True, kw_only=True)
class ChoiceDelta:
    """Newly generated text for one choice. Only a choice's last delta has a `finish_reason`."""

    choice: int
    text: str
    finish_reason: str | None = None
    logprobs: Sequence[TokenLogprob] = ()


class ResponseBuilder:
    """A builder for the JSON of one response: either its stream's chunks, or its full body.

    The caller counts the generated tokens in `completion_tokens`.
    """

    def __init__(self, model: str, *, is_chat: bool, prompt_tokens: int) -> None:
        self._is_chat = is_chat
        self._prompt_tokens = prompt_tokens
        self._started_choices: set[int] = set()
        self._text_offsets = Counter[int]()
        id_prefix = "chatcmpl" if is_chat else "cmpl"
        self._common_fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "object": "chat.completion.chunk" if is_chat else "text_completion",
        }
        self.completion_tokens = 0

    def chunk(self, delta: ChoiceDelta) -> dict[str, Any]:
        """Return the stream's chunk for `delta`. In a chat, a choice's first chunk has the role."""
        is_first = delta.choice not in self._started_choices
        self._started_choices.add(delta.choice)
        choice = self._format_choice(delta, chat_key="delta", with_role=is_first)
        return {**self._common_fields, "choices": [choice]}

    def usage_chunk(self) -> dict[str, Any]:
        """Return the stream's last chunk, which has the token counts and no choices."""
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self._prompt_tokens + self.completion_tokens,
        }
        return {**self._common_fields, "choices": [], "usage": usage}

    def full_body(self, deltas: list[ChoiceDelta]) -> dict[str, Any]:
        """Join all the deltas into the body of a response that is not streamed."""
        by_choice = defaultdict(list)
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        choices = []
        for choice, pieces in sorted(by_choice.items()):
            joined = ChoiceDelta(
                choice=choice,
                text="".join(piece.text for piece in pieces),
                finish_reason=pieces[-1].finish_reason,
                logprobs=[token for piece in pieces for token in piece.logprobs],
            )
            choices.append(self._format_choice(joined, chat_key="message", with_role=True))
        object_type = "chat.completion" if self._is_chat else "text_completion"
        return {**self.usage_chunk(), "object": object_type, "choices": choices}

    def _format_choice(
        self, delta: ChoiceDelta, *, chat_key: str, with_role: bool
    ) -> dict[str, Any]:
        role = {"role": "assistant"} if with_role else {}
        message = {**role, "content": delta.text}
        content = {chat_key: message} if self._is_chat else {"text": delta.text}
        return {
            "index": delta.choice,
            **content,
            "logprobs": self._format_logprobs(delta) if delta.logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    def _format_logprobs(self, delta: ChoiceDelta) -> dict[str, Any]:
        tokens = delta.logprobs
        if self._is_chat:
            content = [
                _chat_logprob(token) | {"top_logprobs": list(map(_chat_logprob, token.top))}
                for token in tokens
            ]
            return {"content": content}
        offsets = []
        for token in tokens:
            offsets.append(self._text_offsets[delta.choice])
            self._text_offsets[delta.choice] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{t.text: t.logprob for t in (*each.top, each)} for each in tokens],
            "text_offset": offsets,
        }


def _chat_logprob(token: TokenLogprob) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
