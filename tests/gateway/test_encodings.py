"""What HTTP clients ordinarily do to a body. The engine gets plain UTF-8 JSON, labelled as such."""

import codecs
import gzip
import zlib

import pytest

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEXT = '{"model": "smol", "echo": "café"}'
PLAIN = TEXT.encode()


async def in_chunks(body):
    for start in range(0, len(body), 2):
        yield body[start : start + 2]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (PLAIN, {}),
        (PLAIN, {"content-type": "application/x-www-form-urlencoded"}),
        (PLAIN, {"content-type": "Application/JSON; charset=UTF-8"}),
        (PLAIN, {"content-type": "text/plain; charset=ISO-8859-1"}),
        (TEXT.encode("latin-1"), {"content-type": 'application/json; charset="ISO-8859-1"'}),
        (codecs.BOM_UTF8 + PLAIN, {}),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), {}),
        (TEXT.encode("utf-16"), {"content-type": "application/json; charset=utf-8"}),
        (TEXT.encode("utf-16-le"), {}),
        (TEXT.encode("utf-32"), {}),
        (PLAIN, {"content-encoding": "identity"}),
        (gzip.compress(codecs.BOM_UTF8 + PLAIN), {"content-encoding": "GZIP"}),
        (gzip.compress(PLAIN[:9]) + gzip.compress(PLAIN[9:]), {"content-encoding": "x-gzip"}),
        (zlib.compress(PLAIN), {"content-encoding": "deflate"}),
        (zlib.compress(PLAIN, wbits=-15), {"content-encoding": "deflate"}),
    ],
    ids=lambda value: "-".join(value.values()) if isinstance(value, dict) else "",
)
async def test_the_engine_gets_plain_json(server, body, headers):
    for content in (body, in_chunks(body)):
        seen = (await server.http.post("/v1/completions", content=content, headers=headers)).json()
        assert seen["body"].encode("latin-1") == PLAIN
        assert seen["headers"]["content-type"] == "application/json"
        assert "content-encoding" not in seen["headers"]
    assert (
        await server.http.post("/fma/v1/wake", content=body, headers=headers)
    ).status_code == 200


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        (PLAIN, {"content-encoding": "gzip"}, "not valid gzip"),
        (gzip.compress(PLAIN)[:-4], {"content-encoding": "gzip"}, "ends too early"),
        (b"", {"content-encoding": "deflate"}, "ends too early"),
        (PLAIN, {"content-encoding": "br"}, "Use gzip, deflate or none"),
        (TEXT.encode("utf-16")[:-1], {}, "cannot be read as 'utf-16'"),
        (b'{"\xe9"}', {"content-type": "text/plain; charset=unknown"}, "Send it as UTF-8"),
        (b'{"\xe9"}', {"content-type": "text/plain; charset=unicode_escape"}, "Send it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_body_that_cannot_be_decoded_is_a_400_that_says_why(
    server, body, headers, expected
):
    response = await server.http.post("/v1/completions", content=body, headers=headers)
    assert response.status_code == 400
    assert expected in response.json()["error"]["message"]
