"""The status page in a real browser, on a real gateway, controller and launcher."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from fma_ray.status import ModelStatus, Status
from testkit.processes import unused_port
from testkit.stack import instant, stack
from tests.browser.helpers import (
    MARKUP,
    PHONE,
    ask,
    assert_accessible,
    button,
    listed_models,
    open_page,
    proxy,
    row,
)

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


async def test_a_switch_is_requested_explained_and_drawn(page, tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as server:
        await open_page(page, server)
        bar = page.locator(".bar")
        sleepers = page.locator(".sleepers")
        await expect(bar).to_have_text("free")
        busy = asyncio.create_task(server.ask("a", hold=str(tmp_path / "done")))
        await expect(bar).to_have_text("aawake · 1 in flight")

        await button(page, "Wake b").press("Enter")
        await expect(row(page, "b")).to_contain_text(re.compile(r"1 request waiting .* a is "))
        await page.get_by_label("Filter").fill("waiting")
        await expect(listed_models(page)).to_have_text(["b"])
        await page.get_by_label("Filter").clear()
        await button(page, "Wake b").focus()
        (tmp_path / "done").touch()
        assert (await busy).status_code == 200
        await expect(bar).to_have_text("bawake")
        await expect(sleepers).to_have_text("aasleep")
        await expect(page.locator(".awake-span")).to_have_text(["a", "b"])
        await expect(page.locator("#events")).to_contain_text("b an administrator woke it")

        # The page has been redrawn many times, and the focus has not moved.
        await expect(button(page, "Wake b")).to_be_focused()
        await page.keyboard.press("Tab")
        await page.keyboard.press("Enter")
        await expect(sleepers).to_have_text("aasleepbasleep")
        assert await server.states() == {"a": "asleep", "b": "asleep"}

        await ask(page, "a")
        await expect(page.locator("#response-facts")).to_contain_text("hot start")


async def test_a_pause_is_shown_and_its_request_is_not_in_flight(page, tmp_path):
    # The device is held by the start of b, so the pause lasts until the test ends that.
    models = {
        "a": instant(args="--pausable"),
        "b": instant(args=f"--hold-start {tmp_path}/start", max_wait=0),
    }
    async with stack(tmp_path, models) as server:
        await open_page(page, server)
        paused = asyncio.create_task(server.ask("a", stream=True, hold=str(tmp_path / "done")))
        await expect(page.locator(".bar")).to_have_text("aawake · 1 in flight")

        await button(page, "Wake b").click()
        await expect(page.locator(".sleepers")).to_have_text("aasleep · 1 paused")
        await expect(row(page, "a")).to_contain_text(
            re.compile("1 request paused .* b is starting")
        )
        await expect(page.locator("#totals")).to_contain_text("1 paused")
        await page.get_by_label("Filter").fill("paused")
        await expect(listed_models(page)).to_have_text(["a"])

        (tmp_path / "start").touch()
        await expect(page.locator(".bar")).to_have_text("aawake · 1 in flight")
        await expect(page.locator(".kind:is(.pause, .resume)")).to_have_text(["resume", "pause"])
        await expect(page.locator(".awake-span")).to_have_text(["a", "b", "a"])
        (tmp_path / "done").touch()
        assert (await paused).status_code == 200


async def test_names_logs_and_errors_stay_text(page, tmp_path):
    broken = f"broken {MARKUP}"
    giant = f"giant {MARKUP}"
    models = {
        "plain": instant(aliases=[f"alias {MARKUP}"]),
        MARKUP: instant(),
        broken: instant(args="--crash-in start"),
        giant: instant(gpu=4),
    }
    async with stack(tmp_path, models) as server:
        await open_page(page, server)
        await ask(page, broken)
        await expect(page.locator("#response")).to_contain_text(broken)
        await expect(row(page, broken)).to_contain_text(f"Model '{broken}' failed to start")
        await expect(page.locator(".sleepers .failed")).to_contain_text(broken)
        await button(page, f"Wake {MARKUP}").click()
        await expect(page.locator(".bar b")).to_have_text(MARKUP)
        await button(page, f"Log {MARKUP}").click()
        await expect(page.locator("#log")).to_contain_text(f"instant engine for {MARKUP}")
        await server.http.post(
            "/v1/completions", json={"model": MARKUP}, headers={"x-request-id": "<img/src=x>"}
        )
        await page.get_by_label("Find a request").fill("<img/src=x>")
        await expect(page.locator("#request")).to_contain_text("<img/src=x>")
        panels = ("lanes", "holders", "events", "notes", "requests", "request", "usage-by-model")
        for selector in ("#models small", "#response-facts", *(f"#{name}" for name in panels)):
            await expect(page.locator(selector)).to_contain_text(MARKUP)
        assert await page.locator("img").count() == 1  # That is the logo.
        assert await page.title() == "fma-ray"

        await page.set_viewport_size(PHONE)
        assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_behind_a_prefix_the_page_recovers_when_its_server_is_replaced(page, tmp_path):
    port = unused_port()
    await page.set_viewport_size(PHONE)
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    kept = {"kept": instant()}
    async with (
        stack(tmp_path / "old", kept | {"old": instant()}) as old,
        stack(tmp_path / "new", kept | {"new": instant()}) as new,
    ):
        # This event has a lower number than the old server's, as when a clock is behind.
        await new.ask("new")
        async with proxy(old.http, port):
            await page.goto(f"http://127.0.0.1:{port}/team/ui/")
            await old.ask("kept")
            await button(page, "Wake old").click()
            await expect(page.locator(".bar")).to_have_text("oldawake")
            await expect(page.locator("#log")).to_contain_text("instant engine for kept")
            await expect(page.locator(".awake-span")).to_have_text(["kept", "old"])
            await expect(page.locator("#requests .what")).to_have_text(["kept"])

        await button(page, "Wake kept").click()
        await expect(row(page, "kept")).to_contain_text("It did not wake. The server does not")
        await ask(page, "kept")
        await expect(page.locator("#response")).to_have_text("The server does not answer.")
        await page.locator("#events").scroll_into_view_if_needed()
        await expect(page.locator("#outage")).to_contain_text("The server does not answer.")
        await expect(page.locator("#outage")).to_be_in_viewport(ratio=1)
        await assert_accessible(page)

        async with proxy(new.http, port):
            await expect(listed_models(page)).to_have_text(["kept", "new"])
            await expect(page.locator("#health")).to_have_text("Ready")
            await expect(page.locator(".problem:visible, #outage:visible")).to_have_count(0)
            await expect(page.locator("#events .name")).to_have_text(["new"])
            await expect(page.locator(".awake-span")).to_have_text(["new"])
            await expect(page.locator("#requests .what")).to_have_text(["new"])
            await expect(page.locator("#log")).to_be_empty()


async def test_an_error_clears_when_the_same_server_is_back(page, tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        await open_page(page, server)
        await expect(row(page, "a")).to_be_visible()
        await page.context.set_offline(True)
        await button(page, "Wake a").click()
        await expect(row(page, "a")).to_contain_text("It did not wake.")
        await expect(page.locator("#outage")).to_be_visible()
        await page.context.set_offline(False)
        await expect(page.locator(".problem:visible, #outage:visible")).to_have_count(0)
        assert await server.states() == {"a": "stopped"}


async def test_wakes_that_wait_leave_the_page_and_the_other_buttons_working(page, tmp_path):
    waiters = [f"waiter-{number}" for number in range(7)]  # A browser opens six connections.
    models = {name: instant(gpu=0.5) for name in ["busy", "idle", *waiters]}
    for name in waiters:
        models[name]["gpu"] = 1
    async with stack(tmp_path, models | {"giant": instant(gpu=4)}) as server:
        await server.ask("idle")
        busy = asyncio.create_task(server.ask("busy", hold=str(tmp_path / "done")))
        await server.until("busy", in_flight=1)
        await open_page(page, server)
        for name in waiters:
            await button(page, f"Wake {name}").dblclick()
        await expect(page.locator("#totals")).to_contain_text("7 waiting")
        await expect(button(page, "Wake waiter-6")).to_be_disabled()

        await button(page, "Wake giant").click()
        await expect(row(page, "giant")).to_contain_text("It did not wake.")
        await button(page, "Log idle").click()
        await expect(page.locator("#log")).to_contain_text("instant engine for idle")
        (tmp_path / "done").touch()
        await busy
        await expect(page.locator("#totals")).to_contain_text("0 waiting")
        assert set(waiters) <= set(await server.engines())


async def test_60_models_are_filtered_by_words_and_skipped_by_keyboard(page, tmp_path):
    families, sizes = ("Qwen3", "Llama-3.1", "gemma"), range(1, 21)
    models = {f"org/{name}-{size}B-Instruct": instant() for name in families for size in sizes}
    async with stack(tmp_path, models) as server:
        await open_page(page, server)
        await expect(listed_models(page)).to_have_count(60)
        await page.get_by_label("Filter").focus()
        for key in ("Tab", "Enter", "Tab"):
            await page.keyboard.press(key)
        await expect(page.get_by_label("Model to ask")).to_be_focused()

        await page.get_by_label("Filter").fill(" 14b  qwen stopped")
        await expect(listed_models(page)).to_have_text(["org/Qwen3-14B-Instruct"])
        await page.get_by_label("Filter").fill("qwen gemma")
        await expect(page.locator("#models")).to_have_text("No model matches.")


async def test_a_page_on_another_local_port_may_infer_but_not_administer(tab, tmp_path):
    call = """async (url) => {
        const headers = { authorization: "Bearer k", "content-type": "application/json" };
        const request = { method: "POST", headers, body: '{"model": "a"}' };
        return fetch(url, request).then((response) => response.headers.get("x-fma-start"), String);
    }"""
    port = unused_port()
    async with stack(tmp_path, {"a": instant()}) as server, proxy(server.http, port):
        await tab.goto(f"http://127.0.0.1:{port}/team/health")
        assert await tab.evaluate(call, f"{server.http.base_url}/v1/completions") == "warm"
        assert "Failed to fetch" in await tab.evaluate(call, f"{server.http.base_url}/fma/v1/stop")
        assert await server.states() == {"a": "awake"}


async def test_kinds_and_shares_are_shown(page, tmp_path):
    lowered = {"share": "18.0 GiB", "max_model_len": 20000, "lowered_from": 131072}
    idle = {"aliases": [], "state": "stopped", "waiting": 0}
    models = [
        ModelStatus(name="chat", kind="generate", can_sleep=False, **lowered, **idle),
        ModelStatus(name="minilm", kind="embed", share="1.3 GiB", max_model_len=256, **idle),
        ModelStatus(name="unknown", **idle),
    ]

    async def send_status(route):
        status = Status(ready=True, models=models, launchers=[], notes=[])
        await route.fulfill(json=status.model_dump())

    await page.route("**/fma/v1/status?*", send_status)
    async with stack(tmp_path, {"a": instant()}) as server:
        await open_page(page, server)
        await expect(page.locator(".traits")).to_have_text(
            [
                "generate · 18.0 GiB · context 20000, lowered from 131072",
                "embed · 1.3 GiB · context 256",
            ]
        )
        await expect(button(page, "Stop chat")).to_be_visible()
        await expect(button(page, "Sleep minilm")).to_be_visible()
        await page.get_by_label("Filter").fill("embed")
        await expect(listed_models(page)).to_have_text(["minilm"])

        models.clear()
        await expect(page.get_by_text("There is no model to ask.")).to_be_visible()
        await expect(button(page, "Send")).to_be_hidden()
