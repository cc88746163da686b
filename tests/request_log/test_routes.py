"""The request log as users see it, through a real gateway, controller and engine."""

import asyncio
from itertools import islice

import pytest

from fma_ray import Client, FmaError
from testkit.stack import TOKEN, eventually, instant, stack
from tests.request_log.records import json_lines


async def ask(server, name, request_id):
    headers = {"x-request-id": request_id}
    return await server.http.post("/v1/completions", json={"model": name}, headers=headers)


async def call(server, use):
    """Return what `use` makes of a Client, which blocks and so needs a thread."""
    with Client(str(server.http.base_url), TOKEN) as client:
        return await asyncio.to_thread(use, client)


async def ids(server, **filters):
    return [each.id for each in await call(server, lambda client: client.requests(**filters))]


async def test_each_request_is_in_the_log_once_from_its_end_until_after_the_stop(tmp_path):
    models = {"a": instant(aliases=["alias"], presets={"cold": {"temperature": 0}})}
    async with stack(tmp_path, models) as server:
        for name in "a", "cold", "unknown":
            await ask(server, name, name)
            assert await ids(server, limit=1) == [name]
        assert await ids(server, model="a") == await ids(server, model="alias") == ["a", "cold"]
        assert await ids(server, model="cold") == await ids(server, id="cold") == ["cold"]
        assert await ids(server, key="nobody") == await ids(server, id="\udcff") == []

        await ask(server, "a", "before-restart")
        await server.restart_controller()
        await ask(server, "a", "after-restart")
        totals = await call(server, lambda client: client.usage("model", since="1d"))
        unknown, served = sorted(totals, key=lambda total: total.requests)
        assert (served.model, served.requests, served.failed) == ("a", 4, 0)
        assert served.gpu_seconds > 0
        assert (unknown.model, unknown.failed, unknown.prompt_tokens) == (None, 1, None)

        with Client(str(server.http.base_url), TOKEN) as client:
            followed = client.follow_requests(model="a", limit=1)
            assert (await asyncio.to_thread(next, followed)).id == "after-restart"
            for request_id in "x", "y":
                await ask(server, "a", request_id)
            records = await asyncio.to_thread(list, islice(followed, 2))
            assert [each.id for each in records] == ["x", "y"]
        await ask(server, "a", "last")

    expected = ["a", "cold", "unknown", "before-restart", "after-restart", "x", "y", "last"]
    assert [line["id"] for line in json_lines(tmp_path / "state")] == expected


async def test_bad_queries_are_refused_and_strangers_leave_no_record(tmp_path):
    async with stack(tmp_path, {"a": instant()}, keys={"FMA_API_KEY": "secret"}) as server:
        assert (await ask(server, "a", "stranger")).status_code == 401
        assert await ids(server) == []
        for route in "requests", "usage":
            as_user = {"authorization": "Bearer secret"}
            assert (await server.http.get(f"/fma/v1/{route}", headers=as_user)).status_code == 403

        server.http.headers["authorization"] = f"Bearer {TOKEN}"
        queries = ["requests?limit=0", "requests?limit=1001", "requests?after=-1"]
        for query in *queries, "usage?by=day", "usage?since=yesterday":
            error = (await server.http.get(f"/fma/v1/{query}")).json()["error"]
            assert error["code"] == "invalid_request"
            assert query.split("?")[1].split("=")[0] in error["message"]


async def test_a_damaged_log_shows_in_the_status_and_does_not_stop_inference(tmp_path):
    damaged = tmp_path / "state" / "requests.db"
    damaged.parent.mkdir()
    damaged.write_bytes(b"not a database" * 100)
    async with stack(tmp_path, {"a": instant()}) as server:

        async def notes():
            return (await server.controller.admin.status()).notes

        assert f"{damaged} is damaged" in (await eventually(notes))[0]
        assert (await ask(server, "a", "held")).status_code == 200
        with pytest.raises(FmaError, match="is damaged"):
            await ids(server)

        damaged.unlink()
        assert await ids(server) == ["held"]

        async def has_no_notes():
            return not await notes()

        await eventually(has_no_notes)


async def test_a_log_that_is_off_writes_nothing_and_says_so(tmp_path):
    async with stack(tmp_path, {"a": instant()}, request_log={"enabled": False}) as server:
        assert (await ask(server, "unknown", "r")).status_code == 404
        with pytest.raises(FmaError, match="The request log is off"):
            await call(server, Client.usage)
    assert list(tmp_path.glob("state/requests*")) == []
