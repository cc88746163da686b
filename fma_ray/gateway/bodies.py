"""What the gateway reads in a request's body: the model's name, and the form of an input."""

import re

import msgspec
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from fma_ray import asgi
from fma_ray.errors import FmaError

TOKEN_IDS_HEADER = "x-fma-token-ids"

_FORM = b"multipart/form-data"
_MAX_FORM_PARTS = 1000


class _Named(msgspec.Struct):
    model: str


class _Embedding(msgspec.Struct):
    input: msgspec.Raw = msgspec.Raw()


# They check the rest of the body, but build no objects for it.
_decode = msgspec.json.Decoder(_Named).decode
_decode_embedding = msgspec.json.Decoder(_Embedding).decode
_HALF_A_PAIR = re.compile(rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.I)
_STARTS_WITH_A_NUMBER = re.compile(rb"\[[\s\[\],]*+[-0-9]")


def is_form(content_type: bytes) -> bool:
    return content_type[: len(_FORM)].lower() == _FORM


def model_name(body: bytes, content_type: bytes) -> str:
    if is_form(content_type):
        return _from_form(body, content_type)
    try:
        return _decode(body).model
    except msgspec.ValidationError as error:
        message = f"The body should be a JSON object that names a model. {error}."
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"The body is not valid JSON: {str(error).removeprefix('JSON is malformed: ')}."
        if _HALF_A_PAIR.search(body):  # The decoder may call that truncated.
            message += " A string holds half of a surrogate pair, as from cutting an emoji in two."
    except RecursionError:
        message = "The body's JSON is nested too deeply."
    raise FmaError("invalid_request", message)


def check_embedding_input(body: bytes, headers: asgi.Headers) -> None:
    """Refuse token ids in a valid JSON body, unless the client says that they are the model's own.

    Clients written for OpenAI send tiktoken's ids. Another model reads those as other words, and
    returns a vector that looks fine and means nothing.
    """
    if asgi.header(headers, TOKEN_IDS_HEADER.encode()).lower() == b"model":
        return
    if _STARTS_WITH_A_NUMBER.match(memoryview(_decode_embedding(body).input)):
        message = (
            "`input` holds token ids, which give a wrong vector unless they come from this model's "
            "tokenizer. Send text: with LangChain's OpenAIEmbeddings, set "
            "check_embedding_ctx_length=False. If they are the model's own ids, add the header "
            f"`{TOKEN_IDS_HEADER}: model`."
        )
        raise FmaError("invalid_request", message)


def _from_form(body: bytes, content_type: bytes) -> str:
    parts: list[Field | File] = []

    def keep(part: Field | File) -> None:
        parts.append(part)
        if len(parts) > _MAX_FORM_PARTS:
            raise FmaError("invalid_request", f"The form has over {_MAX_FORM_PARTS} parts.")

    try:
        parser = FormParser(
            _FORM.decode(),
            on_field=keep,
            on_file=keep,
            boundary=parse_options_header(content_type)[1].get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": asgi.MAX_BODY_BYTES},  # So that none goes to disk.
        )
        parser.write(body)
    except FormParserError as error:
        message = f"The body is not a valid multipart form: {str(error)[:200]}."
        raise FmaError("invalid_request", message) from None
    for part in reversed(parts):  # Of a repeated field, the engine takes the last.
        if isinstance(part, Field) and part.field_name == b"model":
            return (part.value or b"").decode(errors="replace")
    raise FmaError("invalid_request", "The form has no `model` field.")
