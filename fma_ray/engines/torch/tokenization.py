"""Turns a request's texts into tokens and back, and refuses those that the model cannot take."""

import threading
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from fma_ray.engines.torch.openai_requests import ChatRequest, Prompts, list_prompts
from fma_ray.errors import FmaError

# Tokenizing takes a hundred times a text's size in memory. So a text with more than this many
# characters for each token of the context is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32


class Tokenizer:
    """A `transformers` tokenizer with its model's limits. The methods that encode block.

    Their `truncate` is a request's `truncate_prompt_tokens`.
    """

    def __init__(
        self, tokenizer: Any, *, name: str, vocabulary_size: int, context_length: int
    ) -> None:
        self.name = name  # The model's, for messages.
        self.context_length = context_length
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._lock = threading.Lock()  # A call's truncation is a setting of the whole tokenizer.

    def encode(self, prompts: Prompts, truncate: int | None = None) -> list[list[int]]:
        """Return the tokens of each prompt. Prompts that are tokens already are only checked."""
        limit = self._truncation(truncate)
        encoded = []
        for prompt in list_prompts(prompts):
            if isinstance(prompt, str):
                prompt = self._tokenize([prompt], limit)["input_ids"]
            self.check_tokens(prompt[:limit])
            encoded.append(prompt[:limit])
        return encoded

    def encode_pair(
        self, query: str, document: str, truncate: int | None
    ) -> tuple[list[int], list[int] | None]:
        """Return the tokens of a cross-encoder's input, and their types if the model takes any."""
        encoded = self._tokenize([query, document], self._truncation(truncate))
        self.check_tokens(encoded["input_ids"])
        return encoded["input_ids"], encoded.get("token_type_ids")

    def shorten(self, text: str, max_tokens: int) -> str:
        """Return the beginning of `text` that has at most `max_tokens`."""
        limit = min(max_tokens, self.context_length)
        tokens = self._tokenize([text], limit, add_special_tokens=False)["input_ids"]
        with self._lock:
            return text if len(tokens) < limit else self.decode(tokens)

    def encode_chat(self, chat: ChatRequest) -> list[int]:
        """Apply the model's chat template to the messages, and return the tokens."""
        # The status page looks for the words "chat template" in these errors.
        if not self._tokenizer.chat_template:
            message = f"Model '{self.name}' has no chat template. Use /v1/completions."
            raise FmaError("invalid_request", message)
        try:
            text = self._tokenizer.apply_chat_template(
                [message.for_template() for message in chat.messages],
                add_generation_prompt=True,
                tokenize=False,
                **chat.chat_template_kwargs,
            )
        except TemplateError as error:
            message = f"The chat template of model '{self.name}' refused the messages: {error}"
            raise FmaError("invalid_request", message) from error
        tokens = self._tokenize([text], None, add_special_tokens=False)["input_ids"]
        self.check_tokens(tokens)
        return list(tokens)

    def decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def token_text(self, token: int) -> str:
        """Return one token's text, even if it is a special token."""
        return str(self._tokenizer.decode([token], clean_up_tokenization_spaces=False))

    def check_tokens(self, tokens: list[int]) -> None:
        """Raise FmaError unless there is at least one token, and all are in the vocabulary.

        On a GPU, an index out of range would break the CUDA context for every later request.
        """
        if not tokens or not all(0 <= token < self._vocabulary_size for token in tokens):
            message = (
                f"Model '{self.name}' takes tokens from 0 to {self._vocabulary_size - 1}, "
                "but the request has a token outside that range, or an input with no tokens."
            )
            raise FmaError("invalid_request", message)

    def check_length(self, *, prompt_tokens: int, new_tokens: int) -> None:
        """Raise FmaError if a prompt and the tokens to generate do not fit in the context."""
        if prompt_tokens + new_tokens <= self.context_length:
            return
        if new_tokens:
            raise self._too_long_error(
                f"the prompt has {prompt_tokens} and the request asks for {new_tokens} more. "
                "Shorten the prompt, or lower max_tokens"
            )
        raise self._too_long_error(
            f"an input has {prompt_tokens}. Shorten it, or set truncate_prompt_tokens to -1"
        )

    def _truncation(self, truncate: int | None) -> int | None:
        if truncate is None:
            return None
        if truncate == -1:
            return self.context_length
        # The tokenizer does not truncate at all to less than a pair's special tokens.
        least = self._tokenizer.num_special_tokens_to_add(pair=True) + 1
        if not least <= truncate <= self.context_length:
            message = (
                f"Model '{self.name}' takes a truncate_prompt_tokens of -1, "
                f"or from {least} to {self.context_length}."
            )
            raise FmaError("invalid_request", message)
        return truncate

    def _tokenize(self, texts: Sequence[str], limit: int | None, **options: bool) -> dict[str, Any]:
        """Tokenize one text or a pair, and cut the result to `limit` tokens if that is given."""
        max_characters = _MAX_CHARACTERS_PER_TOKEN * self.context_length
        if limit is None and sum(map(len, texts)) > max_characters:
            raise self._too_long_error("the request's text is far longer. Shorten it")
        # In a batch, unlike by itself, an empty document still counts as the second of a pair.
        batch = [[text[:max_characters]] for text in texts]
        with self._lock:
            encoded = self._tokenizer(
                *batch, truncation=bool(limit), max_length=limit, verbose=False, **options
            )
        return {name: rows[0] for name, rows in encoded.items()}

    def _too_long_error(self, problem: str) -> FmaError:
        limit = f"Model '{self.name}' has a context of {self.context_length} tokens"
        return FmaError("context_length_exceeded", f"{limit}, but {problem}.")
