"""No spelling of a path gets past the allow-list, through the gateway or through a provider."""

import hashlib

import pytest
import pytest_asyncio
from aiohttp.test_utils import TestClient, TestServer

from k8s_bridge import names
from k8s_bridge.programs.provider import Provider
from testkit.raw_http import CONTROL_SPELLINGS, raw_status
from testkit.stack import instant, stack

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    async with stack(tmp_path_factory.mktemp("paths"), {"a": instant()}) as running:
        yield running


async def test_no_spelling_of_a_path_reaches_a_control_route(server):
    pid = (await server.ask("a")).json()["pid"]
    for target in CONTROL_SPELLINGS:
        assert await raw_status(server.http.base_url, target) in (400, 404), target
    assert await raw_status(server.http.base_url, "/v1/%63ompletions?/../sleep") == 200
    # The double exits if it gets a request while asleep, so the same process means no sleep.
    assert (await server.ask("a")).json()["pid"] == pid


async def test_no_spelling_of_a_path_reaches_a_control_route_through_a_provider(server, tmp_path):
    pid = (await server.ask("a")).json()["pid"]
    [route] = (await server.controller.routing.routes(None)).routes["a"]
    (tmp_path / "url").write_text(route.url)
    (tmp_path / "secret").write_text(route.secret)
    token = {"authorization": f"Bearer {hashlib.sha256(route.secret.encode()).hexdigest()}"}
    async with TestClient(TestServer(Provider(tmp_path).app)) as provider:
        await provider.put(names.PROVIDER_SERVING, headers=token)
        for target in CONTROL_SPELLINGS:
            assert await raw_status(provider.make_url("/"), target) in (400, 404), target
        assert await raw_status(provider.make_url("/"), "/v1/%63ompletions?/../sleep") == 200
    assert (await server.ask("a")).json()["pid"] == pid
