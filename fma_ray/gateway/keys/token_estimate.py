"""This module estimates a request's tokens from its body, for a key that has a limit on tokens.

The estimate stands while the request runs, and afterwards if its engine does not count tokens.
"""

import msgspec

from fma_ray.gateway import model_kinds
from fma_ray.protocol.profile import ModelKind
from fma_ray.protocol.request_metrics import RequestOutcome
from fma_ray.records.record import RequestRecord

_BYTES_PER_TOKEN = 4
_UNSTATED_TOKENS = 256  # For an answer of no stated length, and for an image or a recording.
# Clients state far more than they use, and one answer seldom grows by more than this in a minute.
_MAX_ANSWER_TOKENS = 4096
# These precede base64: in a data URL, or in Anthropic's `source` or OpenAI's `input_audio`.
_FILE_MARKERS = (b";base64,", b'"data":"', b'"data": "')
_MAX_FILES = 100
_SERVED = (RequestOutcome.OK, RequestOutcome.CANCELLED)
# These routes only run the tokenizer.
_FREE_SUFFIXES = ("tokenize", "/count_tokens", "/render")


class _Lengths(msgspec.Struct):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    n: int | None = None


_decode_lengths = msgspec.json.Decoder(_Lengths).decode


class TokenEstimate(msgspec.Struct, frozen=True, kw_only=True):
    """The tokens that a request is expected to use."""

    prompt_tokens: int
    completion_tokens: int

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def tokens_to_charge(self, record: RequestRecord) -> int:
        """Return the record's tokens. The estimate stands in for those that were not counted.

        It does not after an error, or an engine's failure would use up the limit for the retry.
        """
        prompt, completion = record.prompt_tokens, record.completion_tokens
        if record.start is None or record.outcome not in _SERVED:
            return (prompt or 0) + (completion or 0)
        prompt = self.prompt_tokens if prompt is None else prompt
        return prompt + (self.completion_tokens if completion is None else completion)


def estimate(path: str, body: bytes) -> TokenEstimate:
    """Return the estimate for a request to one of the inference paths."""
    if path.endswith(_FREE_SUFFIXES):
        return TokenEstimate(prompt_tokens=0, completion_tokens=0)
    kind = model_kinds.serving(path)[0]
    if kind is ModelKind.TRANSCRIBE:
        return TokenEstimate(prompt_tokens=_UNSTATED_TOKENS, completion_tokens=_UNSTATED_TOKENS)
    completion_tokens = _completion_tokens(body) if kind is ModelKind.GENERATE else 0
    return TokenEstimate(prompt_tokens=_prompt_tokens(body), completion_tokens=completion_tokens)


def _prompt_tokens(body: bytes) -> int:
    """Count the body as text, but for the images and recordings that it has in base64."""
    file_bytes: dict[int, int] = {}  # By where the file ends, since two markers may precede it.
    for marker in _FILE_MARKERS:
        end = 0
        while len(file_bytes) < _MAX_FILES and (found := body.find(marker, end)) >= 0:
            start = found + len(marker)
            end = max(body.find(b'"', start), start)
            file_bytes[end] = end - start
    text_bytes = len(body) - sum(file_bytes.values())
    return text_bytes // _BYTES_PER_TOKEN + len(file_bytes) * _UNSTATED_TOKENS


def _completion_tokens(body: bytes) -> int:
    try:
        lengths = _decode_lengths(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _UNSTATED_TOKENS  # It is for the engine to judge the body.
    stated = lengths.max_completion_tokens or lengths.max_output_tokens or lengths.max_tokens or 0
    each = min(stated, _MAX_ANSWER_TOKENS) if stated > 0 else _UNSTATED_TOKENS
    return each * max(1, lengths.n or 1)
