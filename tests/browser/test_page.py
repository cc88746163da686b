"""The status page in a real browser, on a real gateway, controller and launcher."""

import asyncio
import re
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from playwright.async_api import expect

from fma_ray.status import ModelStatus, Status
from testkit.processes import SMOL, unused_port
from testkit.stack import instant, stack

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

MARKUP = """<img src=x onerror="document.title='x'"></b>"'&amp; ?#/.."""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def row(page, model):
    return page.get_by_role("row").filter(has=button(page, f"Log {model}"))


async def ask(page, model):
    await page.get_by_label("Model to ask").select_option(model)
    await page.get_by_label("Prompt", exact=True).press("Enter")


@asynccontextmanager
async def proxy(http, port):
    """Run a reverse proxy on `port` that serves the server behind `http` under /team/."""

    async def forward(request):
        target = request.path_qs.removeprefix("/team")
        response = await http.request(request.method, target, content=await request.read())
        return web.Response(
            status=response.status_code, body=response.content, headers=response.headers
        )

    app = web.Application()
    app.router.add_route("*", "/team/{rest:.*}", forward)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield
    finally:
        await runner.cleanup()


async def test_a_switch_is_requested_explained_and_drawn(page, tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as server:
        await page.goto(f"{server.http.base_url}/ui")
        bar = page.locator(".bar")
        sleepers = page.locator(".sleepers")
        await expect(bar).to_have_text("free")
        busy = asyncio.create_task(server.ask("a", hold=str(tmp_path / "done")))
        await expect(bar).to_have_text("aawake · 1 in flight")

        await button(page, "Wake b").press("Enter")
        await expect(row(page, "b")).to_contain_text(re.compile(r"1 request waiting .* a is "))
        await page.get_by_label("Filter").fill("waiting")
        await expect(page.get_by_role("rowheader")).to_have_text(["b"])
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
        await page.goto(f"{server.http.base_url}/ui")
        paused = asyncio.create_task(server.ask("a", stream=True, hold=str(tmp_path / "done")))
        await expect(page.locator(".bar")).to_have_text("aawake · 1 in flight")

        await button(page, "Wake b").click()
        await expect(page.locator(".sleepers")).to_have_text("aasleep · 1 paused")
        await expect(row(page, "a")).to_contain_text(
            re.compile("1 request paused .* b is starting")
        )
        await expect(page.locator("#totals")).to_contain_text("1 paused")
        await page.get_by_label("Filter").fill("paused")
        await expect(page.get_by_role("rowheader")).to_have_text(["a"])

        (tmp_path / "start").touch()
        await expect(page.locator(".bar")).to_have_text("aawake · 1 in flight")
        await expect(page.locator(".kind:is(.pause, .resume)")).to_have_text(["resume", "pause"])
        await expect(page.locator(".awake-span")).to_have_text(["a", "b", "a"])
        (tmp_path / "done").touch()
        assert (await paused).status_code == 200


async def test_engines_that_share_a_device_are_drawn_to_scale_and_apart(page, tmp_path):
    async with stack(tmp_path, {"half": instant(gpu=0.5), "quarter": instant(gpu=0.25)}) as server:
        await server.ask("half")
        await server.ask("quarter")
        await page.goto(f"{server.http.base_url}/ui")
        await expect(page.locator(".awake-span")).to_have_text(["half", "quarter"])
        half, quarter, free = [await e.bounding_box() for e in await page.locator(".bar > *").all()]
        assert half["width"] == pytest.approx(2 * quarter["width"], abs=3)
        assert free["width"] == pytest.approx(quarter["width"], abs=3)
        upper, lower = [
            await span.bounding_box() for span in await page.locator(".awake-span").all()
        ]
        assert lower["y"] == pytest.approx(upper["y"] + upper["height"], abs=1)


async def test_real_models_answer_with_or_without_a_chat_template(page, tmp_path, model_directory):
    models = {
        "smol": {"model": model_directory(SMOL), "args": "--max-model-len 48"},
        "gpt2": model_directory("distilbert/distilgpt2"),
    }
    async with stack(tmp_path, models) as server:
        await page.goto(f"{server.http.base_url}/ui")
        for model, remark in [("smol", ""), ("gpt2", "no chat template: text continued")]:
            await ask(page, model)
            facts = re.compile(rf"warm startwaited [\d.]+ \w+{remark}first token")
            await expect(page.locator("#response-facts")).to_contain_text(facts)
            await expect(button(page, "Send")).to_be_visible()
            await expect(page.locator("#response")).not_to_be_empty()
            await expect(page.locator("#response .problem")).to_have_count(0)


async def test_a_prompt_that_waits_can_be_stopped(page, tmp_path):
    async with stack(tmp_path, {"a": instant(args="--hang-in start")}) as server:
        await page.goto(f"{server.http.base_url}/ui")
        await ask(page, "a")
        await expect(row(page, "a")).to_contain_text("its engine is starting")
        await button(page, "Stop").click()
        await expect(page.locator("#response-facts")).to_have_text("stopped")
        await expect(button(page, "Send")).to_be_visible()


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
        await page.goto(f"{server.http.base_url}/ui")
        await ask(page, broken)
        await expect(page.locator("#response")).to_contain_text(broken)
        await expect(row(page, broken)).to_contain_text(f"Model '{broken}' failed to start")
        await expect(page.locator(".sleepers .failed")).to_contain_text(broken)
        await button(page, f"Wake {MARKUP}").click()
        await expect(page.locator(".bar b")).to_have_text(MARKUP)
        await button(page, f"Log {MARKUP}").click()
        await expect(page.locator("#log")).to_contain_text(f"instant engine for {MARKUP}")
        for selector in ("#lanes", "#events", "#notes", "#models small"):
            await expect(page.locator(selector)).to_contain_text(MARKUP)
        assert await page.locator("img").count() == 1  # That is the logo.
        assert await page.title() == "fma-ray"

        await page.set_viewport_size({"width": 360, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_the_page_asks_for_the_admin_key_and_keeps_it_for_the_tab(page, tmp_path):
    keys = {"FMA_API_KEY": "for-users", "FMA_ADMIN_KEY": "clé-d'admin"}
    async with stack(tmp_path, {"a": instant()}, keys=keys) as server:
        response = await page.goto(f"{server.http.base_url}/ui")
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
        for message, key in [
            ("needs the admin key (FMA_ADMIN_KEY) or the local admin token", "wrong"),
            ("missing or wrong", "for-users"),
            ("That key is for inference", "clé-d'admin"),
        ]:
            await expect(page.get_by_role("alert")).to_contain_text(message)
            await page.keyboard.type(f"{key}\n")
        await ask(page, "a")
        await expect(page.locator("#response-facts")).to_contain_text("warm start")

        await page.reload()
        await expect(row(page, "a")).to_contain_text("awake")
        assert await page.context.storage_state() == {"cookies": [], "origins": []}


async def test_behind_a_prefix_the_page_recovers_when_its_server_is_replaced(page, tmp_path):
    port = unused_port()
    async with stack(tmp_path, {"old": instant()}) as server, proxy(server.http, port):
        await page.goto(f"http://127.0.0.1:{port}/team/ui/")
        await button(page, "Wake old").click()
        await expect(page.locator(".bar")).to_have_text("oldawake")
    await expect(page.get_by_role("alert")).to_contain_text("The server does not answer.")

    async with stack(tmp_path, {"new": instant()}) as server, proxy(server.http, port):
        await expect(page.get_by_role("rowheader")).to_have_text(["new"])
        await expect(page.locator("#health")).to_have_text("Ready")
        await expect(page.get_by_role("alert")).to_have_count(0)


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


async def test_kinds_and_shares_are_shown_and_only_chat_models_are_offered(page, tmp_path):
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
        await page.goto(f"{server.http.base_url}/ui")
        await expect(page.locator(".traits")).to_have_text(
            [
                "generate · 18.0 GiB · context 20000, lowered from 131072",
                "embed · 1.3 GiB · context 256",
            ]
        )
        await expect(button(page, "Stop chat")).to_be_visible()
        await expect(button(page, "Sleep minilm")).to_be_visible()
        choices = page.get_by_label("Model to ask").locator("option")
        await expect(choices).to_have_text(["chat", "unknown"])
        await page.get_by_label("Filter").fill("embed")
        await expect(page.get_by_role("rowheader")).to_have_text(["minilm"])

        models[:] = [models[1]]
        await expect(page.get_by_text("There is no model that generates text.")).to_be_visible()
        await expect(button(page, "Send")).to_be_hidden()
