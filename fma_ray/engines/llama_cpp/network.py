"""Reads the numbers that describe a model's network from the metadata of its GGUF file."""

from collections.abc import Mapping
from typing import Any

_MAX_NUMBER = 2**31  # No real size comes near this.
_MAX_LAYERS = 1024
_OTHER_ENCODERS = ("t5encoder", "gemma-embedding")  # Their headers do not say that they are.


class Network:
    """A model's settings, by their keys without the architecture's name in front.

    A value that is absent, or makes no sense, reads as its default: llama-server will say what is
    wrong with such a file.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.architecture = str(metadata.get("general.architecture", ""))
        self.layers = min(self.number("block_count"), _MAX_LAYERS)
        self.width = self.number("embedding_length")
        self.context = self.number("context_length")

    @property
    def is_encoder(self) -> bool:
        """Whether each token attends to the whole text, so that the model has no KV cache."""
        return self.get("attention.causal") is False or self.architecture in _OTHER_ENCODERS

    @property
    def vocabulary_size(self) -> int:
        return _as_number(self._metadata.get("tokenizer.ggml.tokens"))

    def get(self, key: str) -> Any:
        return self._metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, default: int = 0) -> int:
        """Return a whole number. Of a list, which has one for each layer, return the largest."""
        value = self.get(key)
        numbers = value if isinstance(value, list) else [value]
        return max(map(_as_number, numbers), default=0) or default

    def by_layer(self, key: str, default: int) -> list[int]:
        """Return a number for each layer, from a setting that is one number or a list of them."""
        value = self.get(key)
        if isinstance(value, list) and len(value) == self.layers:
            return list(map(_as_number, value))
        return [default if value is None else self.number(key)] * self.layers


def _as_number(value: object) -> int:
    return int(value) if isinstance(value, int) and 0 < value < _MAX_NUMBER else 0
