"""The gateway refuses to embed token ids, unless the client says that they are the model's own.

Clients written for OpenAI send the ids of OpenAI's tokenizer, tiktoken. Another model reads those
as other words, and returns a vector that looks fine and means nothing.
"""

import re

import msgspec

from fma_ray import asgi
from fma_ray.errors import FmaError

TOKEN_IDS_HEADER = "x-fma-token-ids"

# This matches an array, or an array of arrays, whose first value is a number.
_STARTS_WITH_A_NUMBER = re.compile(rb"\[[\s\[\],]*+[-0-9]")


class _EmbeddingBody(msgspec.Struct):
    input: msgspec.Raw = msgspec.Raw()  # A raw field is not parsed, however large it is.


_decode = msgspec.json.Decoder(_EmbeddingBody).decode


def check_embedding_input(body: bytes, headers: asgi.Headers) -> None:
    """Raise an error if `input` holds token ids of unknown origin. `body` must be valid JSON."""
    if asgi.header(headers, TOKEN_IDS_HEADER.encode()).lower() == b"model":
        return
    if _STARTS_WITH_A_NUMBER.match(memoryview(_decode(body).input)):
        message = (
            "`input` holds token ids, which give a wrong vector unless they come from this model's "
            "tokenizer. Send text: with LangChain's OpenAIEmbeddings, set "
            "check_embedding_ctx_length=False. If they are the model's own ids, add the header "
            f"`{TOKEN_IDS_HEADER}: model`."
        )
        raise FmaError("invalid_request", message)
