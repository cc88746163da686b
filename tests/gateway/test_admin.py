"""How the admin API reads its queries and bodies."""

import pytest

from testkit.stack import ADMIN

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_log_is_followed_without_repeats_across_engines(server):
    await server.ask("smol")
    query = {"model": "smol"}
    query["cursor"] = (await server.http.get("/fma/v1/logs", params=query)).json()["cursor"]
    assert (await server.http.get("/fma/v1/logs", params=query)).json()["text"] == ""
    await server.controller.admin.stop("smol")
    await server.ask("smol")
    text = (await server.http.get("/fma/v1/logs", params=query)).json()["text"]
    assert text.count("instant engine for smol") == 1


async def test_events_are_filtered_by_alias_and_by_number(server):
    async def events(**query):
        return (await server.http.get("/fma/v1/events", params=query)).json()["events"]

    await server.ask("smol")
    everything = await events()
    assert everything
    assert await events(model="gpt-4o-mini") == await events(model="", after="") == everything
    assert await events(after=everything[0]["number"]) == everything[1:]


async def test_a_malformed_query_or_body_is_a_400_that_says_why(server):
    response = await server.http.get("/fma/v1/events?after=last")
    assert (response.status_code, "`after` should be" in response.text) == (400, True)
    response = await server.http.post("/fma/v1/apply", json={"models": {}}, headers=ADMIN)
    assert (response.status_code, "with `config`" in response.text) == (400, True)
