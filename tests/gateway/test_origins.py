"""Which web pages may call the gateway."""

from contextlib import asynccontextmanager

import httpx
import pytest

from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access

pytestmark = pytest.mark.asyncio(loop_scope="module")

SITE = "https://example.com"
BODY = '{"model": "smol"}'
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,x-stainless-os",
}


@asynccontextmanager
async def page_client(
    server, origin, keys=None, cors_origins=(), url="http://127.0.0.1:8000", insecure=False
):
    """Yield a client that calls a new gateway as a web page at `origin` would."""
    access = Access.from_env(keys or {}, insecure)
    gateway = Gateway(
        server.controller.routing,
        server.controller.admin,
        server.config.names(),
        access,
        cors_origins,
    )
    headers = {"origin": origin, "content-type": "text/plain"}
    try:
        transport = httpx.ASGITransport(gateway)
        yield httpx.AsyncClient(transport=transport, base_url=url, headers=headers)
    finally:
        await gateway.close()


@pytest.mark.parametrize(
    ("origin", "options"),
    [
        ("http://localhost:3000", {}),
        ("http://127.0.0.1:5173", {}),
        ("http://[::1]:3000", {}),
        ("http://tauri.localhost", {}),
        (SITE, {"cors_origins": [SITE]}),
        (SITE, {"cors_origins": ["*"]}),
        (SITE, {"keys": {"FMA_API_KEY": "k"}}),
    ],
)
async def test_an_allowed_page_may_infer_and_read_errors_but_never_administer(
    server, origin, options
):
    async with page_client(server, origin, **options) as http:
        preflight = await http.options("/v1/completions", headers=PREFLIGHT)
        assert preflight.status_code == 204
        assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
        keyless = await http.post("/v1/completions", content="{")
        assert keyless.status_code == (401 if "keys" in options else 400)
        http.headers["authorization"] = "Bearer k"
        served = await http.post("/v1/completions", content=BODY)
        assert served.status_code == 200
        for response in (preflight, keyless, served, await http.get("/v1/models")):
            assert response.headers["access-control-allow-origin"] == origin
        exposed = served.headers["access-control-expose-headers"].split(", ")
        assert {"x-request-id", *(h for h in served.headers if h.startswith("x-fma-"))} <= {
            *exposed
        }
        for method in ("OPTIONS", "GET"):
            refused = await http.request(method, "/fma/v1/status")
            assert refused.status_code == 403
            assert "access-control-allow-origin" not in refused.headers


@pytest.mark.parametrize(
    ("origin", "options"),
    [
        (SITE, {}),
        (SITE, {"insecure": True}),
        (SITE, {"keys": {"FMA_ADMIN_KEY": "k"}}),  # Inference has no key to guard it.
        (f"{SITE}.other.example", {"cors_origins": [SITE]}),
        ("http://localhost.example.com", {}),
        ("http://127.0.0.1.example.com", {}),
        ("null", {}),
        ("http://rebound.example:8000", {"url": "http://rebound.example:8000"}),
    ],
)
async def test_any_other_page_is_refused(server, origin, options):
    async with page_client(server, origin, **options) as http:
        for response in (
            await http.options("/v1/completions", headers=PREFLIGHT),
            await http.post("/completions/", content=BODY),
            await http.get("/metrics"),
        ):
            assert (response.status_code, "cors_origins" in response.text) == (403, True)
            assert "access-control-allow-origin" not in response.headers


async def test_a_host_name_works_for_programs_and_for_our_own_page_client(server):
    own = "http://host.docker.internal:8000"
    async with page_client(server, own, url=own, insecure=True) as http:
        assert (await http.post("/v1/completions", content=BODY)).status_code == 200
    async with page_client(server, own, url=own, keys={"FMA_ADMIN_KEY": "k"}) as http:
        assert (await http.get("/ui/main.js")).status_code == 200
        response = await http.post("/v1/completions", content=BODY, headers={"x-api-key": "k"})
        assert response.status_code == 200
        del http.headers["origin"]
        assert (await http.post("/v1/completions", content=BODY)).status_code == 200
