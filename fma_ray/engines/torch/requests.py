"""The requests that the engine takes. An option that is not here is refused, never ignored."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fma_ray.errors import FmaError

# Options that the engine lacks, with the values that ask for nothing. Clients send these freely.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "tool_calls": ([],),
    "tool_choice": ("none",),
    "tools": ([],),
}

Text = Annotated[str, Field(min_length=1)]
Tokens = Annotated[list[int], Field(min_length=1)]
Inputs = Text | Tokens | Annotated[list[Text] | list[Tokens], Field(min_length=1, max_length=2048)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            key: value
            for key, value in fields.items()
            if value is not None
            and not any(value == v and type(value) is type(v) for v in _NEUTRAL.get(key, ()))
        }


class _Request(_Strict):
    model: str
    user: str = ""  # Names the caller; it has no bearing on the answer.


class StreamOptions(_Strict):
    include_usage: bool = False


class Generation(_Request):
    """Where a sampling option is None, the model's own generation config decides."""

    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=16)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Text | Annotated[list[Text], Field(max_length=64)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Completion(Generation):
    prompt: Inputs
    max_tokens: int | None = Field(16, ge=1)


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        parts = self.content
        content = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        message = {"role": "system" if self.role == "developer" else self.role, "content": content}
        return message | {"name": self.name} if self.name else message


class Chat(Generation):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] = {}

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class Embedding(_Request):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"


Request = TypeVar("Request", bound=_Request)


def parse(kind: type[Request], body: bytes) -> Request:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        # Of a union's complaints, the deepest is about the form that the caller meant.
        problem = max(error.errors(), key=lambda found: len(found["loc"]))
        steps = [str(step) for step in problem["loc"]]
        keys = [step for step in steps if not {"[", "-"} & set(step) and step != "str"]
        if problem["type"] == "extra_forbidden":
            message = f"The torch engine does not support the option {steps[-1]!r}."
        else:
            given = problem["input"]
            found = f", not {given[:40]!r}" if isinstance(given, str) else ""
            message = f"{'.'.join(keys) or 'body'}: {problem['msg']}{found}."
        raise FmaError("invalid_request", message) from None


def each(inputs: Inputs) -> list[str | list[int]]:
    """List the texts, or runs of tokens, in any of the four forms that OpenAI allows."""
    many: Any = [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs
    return list(many)
