"""The page's Requests and Usage panels, and the whole of a busy page on every screen."""

import asyncio
import re

import pytest
import pytest_asyncio
from playwright.async_api import expect

from testkit.stack import TOKEN, eventually, instant, stack
from tests.browser.helpers import (
    PHONE,
    ask,
    assert_accessible,
    button,
    create_key,
    open_page,
    row,
)

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

UNKNOWN = "\N{EN DASH}"
SMALL_TARGETS = """() => [...document.querySelectorAll("button, select, nav a, label, #filter")]
    .filter((target) => target.checkVisibility())
    .filter((target) => Math.min(target.offsetWidth, target.offsetHeight) < 44)
    .map((target) => target.outerHTML)"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(browser, tmp_path_factory):
    """A server that two keys have used. The request `slow` has waited for the model `a`."""
    directory = tmp_path_factory.mktemp("requests")
    models = {"a": instant(), "b": instant(), "crashes": instant(args="--crash-in start")}
    async with stack(directory, models) as server:
        keys = {name: await create_key(server, name) for name in ("ann", "bob")}

        async def send(key, request_id, model, **fields):
            headers = {"authorization": f"Bearer {keys[key]}", "x-request-id": request_id}
            body = {"model": model, "prompt": "three short words", **fields}
            await server.http.post("/v1/completions", json=body, headers=headers)

        async def has_waited():
            status = await server.controller.admin.status()
            return any((model.waited_s or 0) > 0.3 for model in status.models)

        await send("bob", "failed", "crashes")
        await send("bob", "uncounted", "b", uncounted=True)
        held = asyncio.create_task(send("ann", "held", "a", chunks=5, hold=f"{directory}/done"))
        await server.until("a", in_flight=1)
        slow = asyncio.create_task(send("bob", "slow", "b", stream=True, chunks=2, interval_s=0.1))
        await eventually(has_waited)
        (directory / "done").touch()
        await asyncio.gather(held, slow)
        yield server


async def test_requests_are_broken_down_and_usage_is_summed(page, server):
    rows, details = page.locator("#requests tr"), page.locator("#request")
    await open_page(page, server, TOKEN)
    await expect(rows.locator(".what")).to_have_text(["b", "a", "b", "crashes"])
    await expect(rows.locator(".status")).to_have_text(["200", "200", "200", "503"])
    await expect(rows.locator(".tokens")).to_have_text(["3 + 2", "3 + 5", UNKNOWN, UNKNOWN])
    await page.get_by_label("Period of the usage").select_option("All time")
    await expect(page.locator("#usage-by-key tbody :is(th, td)")).to_have_text(
        ["ann", "1", "0", "3", "5", "bob", "3", "1", "≥ 3", "≥ 2"]
    )
    by_model = page.locator("#usage-by-model tbody :is(th, td)")
    await expect(by_model).to_contain_text(["a", "1", "0", "3", "5", re.compile(r"\d m?s"), "b"])

    await rows.first.click()
    query = {"headers": {"x-api-key": TOKEN}, "params": {"id": "slow"}}
    [record] = (await server.http.get("/fma/v1/requests", **query)).json()["requests"]
    await expect(details.locator(".explanation")).to_have_text(record["explanation"])
    await expect(details.locator(".times dt")).to_contain_text(["Waiting for a", "Answering"])
    segments = details.locator(".time-bar span")
    parts = await segments.evaluate_all("all => all.map(e => parseFloat(e.style.width) / 100)")
    assert sum(parts) == pytest.approx(1, abs=0.02)  # Parts too small to see are left out.
    assert pytest.approx(record["waits_ms"]["room"] / record["total_ms"], abs=0.001) in parts

    # The list stands still while a request is chosen, and the prompt box leads to its own record.
    await expect(page.get_by_label("Follow")).not_to_be_checked()
    await ask(page, "b")
    await expect(page.locator("#usage-by-key")).to_contain_text("local-admin-token")
    await expect(rows).to_have_count(4)
    await button(page, "See its record").click()
    await expect(details).to_contain_text("/v1/chat/completions")
    await expect(rows).to_have_count(1)

    await page.get_by_label("Find a request").clear()
    await page.get_by_label("Key whose requests").select_option("bob")
    await expect(rows.locator(".what")).to_have_text(["b", "b", "crashes"])
    await page.get_by_label("Model whose requests").select_option("a")
    await expect(rows).to_have_text(["No request matches."])


async def test_a_busy_page_is_accessible_in_light_and_dark_and_on_a_phone(page, server):
    await open_page(page, server, TOKEN)
    await ask(page, "crashes")
    await expect(page.locator("#response .problem")).to_be_visible()
    await expect(row(page, "crashes")).to_contain_text("See its log")
    await expect(page.locator("#usage-by-model")).to_contain_text("crashes")
    await expect(page.locator("#request .time-bar")).to_be_visible()
    await assert_accessible(page)
    await page.emulate_media(color_scheme="dark")
    await assert_accessible(page)

    await page.set_viewport_size(PHONE)
    await assert_accessible(page)
    assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert await page.evaluate(SMALL_TARGETS) == []


async def test_a_server_without_a_request_log_says_so_and_shows_the_rest(page, tmp_path):
    async with stack(tmp_path, {"a": instant()}, request_log={"enabled": False}) as server:
        await open_page(page, server)
        await expect(page.get_by_role("alert")).to_contain_text(["request_log"] * 2)
        await expect(page.locator("#health")).to_have_text("Ready")
        await expect(row(page, "a")).to_be_visible()
