"""Finding the model's name in a request, which is otherwise left as it came."""

import re

import msgspec

from fma_ray.errors import FmaError


class _Named(msgspec.Struct):
    model: str


# It checks the rest of the body, but builds no objects for it.
_decode = msgspec.json.Decoder(_Named).decode
_BOUNDARY = re.compile(rb'boundary=(?:"([^"]+)"|([^;\s]+))', re.I)
_MODEL_FIELD = re.compile(
    rb'content-disposition:[^\r]*;\s*name=(?:"model"|model\s*(?:;|\r|$))', re.I
)


def model_name(body: bytes, content_type: bytes) -> str:
    if content_type[:19].lower() == b"multipart/form-data":
        return _from_form(body, content_type)
    try:
        return _decode(body).model
    except msgspec.ValidationError as error:
        message = f"The body should be a JSON object that names a model. {error}."
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"The body is not valid JSON: {str(error).removeprefix('JSON is malformed: ')}."
    except RecursionError:
        message = "The body's JSON is nested too deeply."
    raise FmaError("invalid_request", message)


def _from_form(body: bytes, content_type: bytes) -> str:
    if boundary := _BOUNDARY.search(content_type):
        for part in body.split(b"--" + (boundary[1] or boundary[2]), 1000):
            head, _, value = part[:4096].partition(b"\r\n\r\n")
            if _MODEL_FIELD.search(head):
                return value.removesuffix(b"\r\n").decode(errors="replace")
    raise FmaError("invalid_request", "The form has no `model` field.")
