"""The OpenAI requests that the torch engine accepts, and their validation.

An option that is not declared here is refused, so the engine never silently ignores one.
"""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fma_ray.errors import FmaError

# The options that the engine does not support, each with the value that turns it off. Clients
# often send these values by default, so they are accepted.
_OFF_VALUES: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "logprobs": False,
    "response_format": {"type": "text"},
    "store": False,
    "tool_calls": [],
    "tool_choice": "none",
    "tools": [],
}

_Text = Annotated[str, Field(min_length=1)]
_Tokens = Annotated[list[int], Field(min_length=1)]
_Batch = Annotated[list[_Text] | list[_Tokens], Field(min_length=1, max_length=2048)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
# OpenAI allows four forms of prompt: a text, a list of tokens, or a list of either.
Prompts = _Text | _Tokens | _Batch


class _StrictFields(BaseModel):
    """A JSON object that refuses unknown keys. A null, or an option that is off, is left out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset_options(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if not _is_unset(key, value)}


class _OpenAiRequest(_StrictFields):
    model: str
    user: str = ""  # This only names the caller, and does not affect the response.


class StreamOptions(_StrictFields):
    """The `stream_options` of a request."""

    include_usage: bool = False


class GenerationRequest(_OpenAiRequest):
    """The options that chat and completion requests share.

    Where a sampling option is None, the model's own generation config decides.
    """

    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=16)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: _Text | Annotated[list[_Text], Field(max_length=64)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(GenerationRequest):
    """The body of a request to /v1/completions."""

    prompt: Prompts
    max_tokens: int | None = Field(16, ge=1)  # The default is OpenAI's.


class TextPart(_StrictFields):
    """One part of a chat message's content. The engine takes no images or audio."""

    type: Literal["text"]
    text: str


class ChatMessage(_StrictFields):
    """One of the `messages` in a chat request."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        """Return the message as chat templates expect it: one text, and no `developer` role."""
        if isinstance(self.content, str):
            text = self.content
        else:
            text = "\n".join(part.text for part in self.content)
        message = {"role": "system" if self.role == "developer" else self.role, "content": text}
        if self.name:
            message["name"] = self.name
        return message


class ChatRequest(GenerationRequest):
    """The body of a request to /v1/chat/completions."""

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] = {}

    @model_validator(mode="after")
    def _prefer_max_completion_tokens(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class EmbeddingRequest(_OpenAiRequest):
    """The body of a request to /v1/embeddings."""

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"


RequestT = TypeVar("RequestT", bound=_OpenAiRequest)


def parse_request(request_type: type[RequestT], body: bytes) -> RequestT:
    """Validate a request's JSON body. Raise FmaError with the option that is wrong, if one is."""
    try:
        return request_type.model_validate_json(body)
    except ValidationError as error:
        raise FmaError("invalid_request", _explain(error)) from None


def list_prompts(prompts: Prompts) -> list[str | list[int]]:
    """Return a list of texts or of token lists, whichever of the four forms `prompts` has."""
    is_single = isinstance(prompts, str) or isinstance(prompts[0], int)
    batch: Any = [prompts] if is_single else prompts
    return list(batch)


def _is_unset(key: str, value: object) -> bool:
    """Return whether `value` is null, or turns an unsupported option off."""
    off_value = _OFF_VALUES.get(key)
    # The types are compared too: `logprobs: 0` equals False in Python, but asks for something.
    return value is None or (value == off_value and type(value) is type(off_value))


def _explain(error: ValidationError) -> str:
    """Return one sentence for the client about the most specific problem in `error`."""
    # A union reports a problem for each of its forms. The deepest one is about the form that the
    # caller meant.
    problem = max(error.errors(), key=lambda candidate: len(candidate["loc"]))
    location = [str(step) for step in problem["loc"]]
    if problem["type"] == "extra_forbidden":
        return (
            f"The torch engine does not support the option {location[-1]!r}. "
            "Remove it from the request."
        )
    key = ".".join(step for step in location if not _names_a_type(step)) or "body"
    value = problem["input"]
    contrast = f", not {value[:40]!r}" if isinstance(value, str) else ""
    return f"The request's {key} is not valid: {problem['msg']}{contrast}."


def _names_a_type(step: str) -> bool:
    """Return whether a step of an error's location is pydantic's name for one form of a union.

    Examples are `str`, `constrained-str` and `list[int]`. They would mean nothing to a client.
    """
    return step == "str" or "[" in step or "-" in step
