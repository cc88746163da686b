"""The OpenAI requests that the torch engine accepts, and their validation.

An option that is not declared here is refused, so the engine never silently ignores one that would
change the response.
"""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from fma_ray.engines.torch.support import USE_VLLM
from fma_ray.errors import FmaError

# The options that the engine does not support, each with the values that turn it off. Clients
# often send these values by default, so they are accepted.
_OFF_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "continuous_usage_stats": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "priority": (0,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),  # A request that has tools is refused for those.
    "tools": ([],),
}

# The roles and the types of content that vLLM takes, and this engine does not.
_UNSUPPORTED_VALUES = ("tool", "function", "image_url", "input_audio", "audio_url", "video_url")

_Text = Annotated[str, Field(min_length=1)]
_Tokens = Annotated[list[int], Field(min_length=1)]
_Batch = Annotated[list[_Text] | list[_Tokens], Field(min_length=1, max_length=2048)]
_Texts = Annotated[
    list[str],
    Field(min_length=1, max_length=2048),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
# OpenAI allows four forms of prompt: a text, a list of tokens, or a list of either.
Prompts = _Text | _Tokens | _Batch


class _StrictFields(BaseModel):
    """A JSON object that refuses unknown keys. A null, or an option that is off, is left out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    ignored: ClassVar[frozenset[str]] = frozenset()  # The keys that cannot change the response.

    @model_validator(mode="before")
    @classmethod
    def _drop_unset_options(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            key: value
            for key, value in fields.items()
            if not (key in cls.ignored or _is_unset(key, value))
        }


class Request(_StrictFields):
    """The body of a request to any route."""

    # These describe the caller, or are for a provider's records, billing and prompt cache.
    ignored = frozenset(
        {
            *("metadata", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_options"),
            *("prompt_cache_retention", "safety_identifier", "service_tier", "store", "user"),
        }
    )

    model: str


class StreamOptions(_StrictFields):
    """The `stream_options` of a request."""

    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False


class GenerationRequest(Request):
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

    @property
    def logprob_count(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log-probabilities at all."""
        raise NotImplementedError


class CompletionRequest(GenerationRequest):
    """The body of a request to /v1/completions."""

    prompt: Prompts
    max_tokens: int | None = Field(16, ge=1)  # The default is OpenAI's.
    logprobs: Annotated[int, Field(ge=0, le=20, strict=True)] | Literal[False] = False

    @property
    def logprob_count(self) -> int | None:
        return None if self.logprobs is False else self.logprobs


class TextPart(_StrictFields):
    """One part of a chat message's content. The engine takes no images or audio."""

    ignored = frozenset({"cache_control", "id", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _accept_plain_text(cls, part: Any) -> Any:
        return {"type": "text", "text": part} if isinstance(part, str) else part


class ChatMessage(_StrictFields):
    """One of the `messages` in a chat request."""

    # Clients send an earlier answer back with all the fields that it came with.
    ignored = frozenset(
        {
            *("annotations", "cache_control", "provider_specific_fields"),
            *("reasoning", "reasoning_content", "refusal"),
        }
    )

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart] = ""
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
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @property
    def logprob_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _prefer_max_completion_tokens(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class PoolingRequest(Request):
    """The options of the routes that give one result for each input."""

    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # At -1, it is the model's context.


class EmbeddingRequest(PoolingRequest):
    """The body of a request to /v1/embeddings."""

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class ClassifyRequest(PoolingRequest):
    """The body of a request to /classify."""

    input: Prompts
    use_activation: bool = True


class PairsRequest(PoolingRequest):
    """The options of the routes that score pairs of a query and a document."""

    use_activation: bool = True
    max_tokens_per_doc: int = Field(0, ge=0)  # At 0, there is no limit.


class RerankRequest(PairsRequest):
    """The body of a request to /v1/rerank."""

    ignored = Request.ignored | {"return_documents"}  # As in vLLM, they are always returned.

    query: str
    documents: _Texts
    top_n: int = Field(0, ge=0)  # At 0, all are returned.


class ScoreRequest(PairsRequest):
    """The body of a request to /v1/score, in any of vLLM's spellings."""

    queries: _Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: _Texts = Field(
        validation_alias=AliasChoices("documents", "items", "text_2", "data_2")
    )


RequestT = TypeVar("RequestT", bound=Request)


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
    # The types are compared too, because 0 equals False in Python.
    return value is None or any(
        value == off and type(value) is type(off) for off in _OFF_VALUES.get(key, ())
    )


def _explain(error: ValidationError) -> str:
    """Return one sentence for the client about the most specific problem in `error`."""
    # A union reports a problem for each of its forms. The deepest one is about the form that the
    # caller meant.
    problem = max(error.errors(), key=lambda candidate: len(candidate["loc"]))
    location = [str(step) for step in problem["loc"]]
    if problem["type"] == "extra_forbidden":
        return _unsupported(f"the option {location[-1]!r}")
    if problem["type"] == "literal_error" and problem["input"] in _UNSUPPORTED_VALUES:
        return _unsupported(f"a message with the {location[-1]} {problem['input']!r}")
    key = ".".join(step for step in location if not _names_a_type(step)) or "body"
    value = problem["input"]
    contrast = f", not {value[:40]!r}" if isinstance(value, str) else ""
    return f"The request's {key} is not valid: {problem['msg']}{contrast}."


def _unsupported(what: str) -> str:
    return f"The torch engine does not support {what}. Remove it from the request, or {USE_VLLM}."


def _names_a_type(step: str) -> bool:
    """Return whether a step of an error's location is pydantic's name for one form of a union.

    Examples are `str`, `constrained-str` and `list[int]`. They would mean nothing to a client.
    """
    return step == "str" or "[" in step or "-" in step
