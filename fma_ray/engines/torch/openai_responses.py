"""Building the torch engine's responses to chat and completion requests, in OpenAI's formats."""

import time
import uuid
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ChoiceDelta:
    """Newly generated text for one choice. Only a choice's last delta has a `finish_reason`."""

    choice: int
    text: str
    finish_reason: str | None = None


class ResponseBuilder:
    """A builder for the JSON of one response: either its stream's chunks, or its full body.

    The caller counts the generated tokens in `completion_tokens`.
    """

    def __init__(self, model: str, *, is_chat: bool, prompt_tokens: int) -> None:
        self._is_chat = is_chat
        self._prompt_tokens = prompt_tokens
        self._started_choices: set[int] = set()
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
        choices = []
        for last in (delta for delta in deltas if delta.finish_reason):
            text = "".join(delta.text for delta in deltas if delta.choice == last.choice)
            joined = replace(last, text=text)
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
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
