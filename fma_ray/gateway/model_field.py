"""This module reads the `model` field of a request's body, which is JSON or a multipart form."""

import re

import msgspec
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from fma_ray import asgi
from fma_ray.errors import FmaError

_FORM = b"multipart/form-data"
_MAX_FORM_PARTS = 1000
_UNPAIRED_SURROGATE = re.compile(rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.IGNORECASE)


class _BodyWithModel(msgspec.Struct):
    model: str


# The decoder checks the syntax of the other fields, but builds no objects for them.
_decode = msgspec.json.Decoder(_BodyWithModel).decode


def is_form(content_type: bytes) -> bool:
    return content_type[: len(_FORM)].lower() == _FORM


def from_json(body: bytes) -> str:
    """Return the model's name in a JSON body, or raise an error that says what is wrong with it."""
    try:
        return _decode(body).model
    except msgspec.ValidationError as error:
        message = f"The body should be a JSON object that names a model. {error}."
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"The body is not valid JSON: {str(error).removeprefix('JSON is malformed: ')}."
        if _UNPAIRED_SURROGATE.search(body):  # The decoder may report this as truncated input.
            message += " A string holds half of a surrogate pair, as from cutting an emoji in two."
    except RecursionError:
        message = "The body's JSON is nested too deeply."
    raise FmaError("invalid_request", message)


def from_form(body: bytes, content_type: bytes) -> str:
    """Return the model's name in a multipart form. A large form is slow, so call it in a thread."""
    # If the field is repeated, the engine takes the last one.
    for part in reversed(parse_form(body, content_type)):
        if isinstance(part, Field) and part.field_name == b"model":
            return (part.value or b"").decode(errors="replace")
    raise FmaError("invalid_request", "The form has no `model` field.")


def parse_form(body: bytes, content_type: bytes) -> list[Field | File]:
    """Return the parts of a multipart form, or raise an error that says what is wrong with it."""
    parts: list[Field | File] = []

    def add_part(part: Field | File) -> None:
        parts.append(part)
        if len(parts) > _MAX_FORM_PARTS:
            raise FmaError("invalid_request", f"The form has over {_MAX_FORM_PARTS} parts.")

    try:
        _, options = parse_options_header(content_type)
        parser = FormParser(
            _FORM.decode(),
            on_field=add_part,
            on_file=add_part,
            boundary=options.get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": asgi.MAX_BODY_BYTES},  # No file is written to disk.
        )
        parser.write(body)
    except FormParserError as error:
        message = f"The body is not a valid multipart form: {str(error)[:200]}."
        raise FmaError("invalid_request", message) from None
    return parts
