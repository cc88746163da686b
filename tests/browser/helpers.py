"""What the tests of the status page share: the browser, ways to use the page, and a proxy."""

import re
import shutil
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from axe_playwright_python.async_playwright import Axe
from playwright.async_api import async_playwright, expect

from testkit.stack import ADMIN

# Chromium resolves no name, so that neither a page nor its own services can leave loopback.
CHROMIUM_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
TIMEOUT_MS = 120_000
MARKUP = """<img src=x onerror="document.title='x'"></b>"'&amp; ?#/.."""
PHONE = {"width": 360, "height": 700}


@asynccontextmanager
async def chromium():
    """Run headless Chromium, which can reach nothing but loopback. Without one, skip the test."""
    if not (path := shutil.which("chromium")):
        pytest.skip("There is no `chromium` on PATH. On Debian: apt-get install chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def row(page, model):
    return page.get_by_role("row").filter(has=button(page, f"Log {model}"))


def listed_models(page):
    return page.locator("#models").get_by_role("rowheader")


async def create_key(server, name, **settings):
    response = await server.http.post(
        "/fma/v1/keys", json={"name": name, **settings}, headers=ADMIN
    )
    return response.raise_for_status().json()["key"]


async def open_page(page, server, key=None):
    await page.goto(f"{server.http.base_url}/ui")
    if key:
        await enter_key(page, key)


async def enter_key(page, key):
    await page.get_by_label("Key", exact=True).fill(key)
    await button(page, "Use this key").click()


async def ask(page, model):
    await page.get_by_label("Model to ask").select_option(model)
    await button(page, "Send").click()


async def transcribe_on_the_page(url, model, wav):
    """Have a speech model transcribe `wav`, for a test that already runs one in vLLM."""
    async with chromium() as browser:
        page = await browser.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        await page.goto(f"{url}/ui")
        await page.get_by_label("Model to ask").select_option(model)
        audio = {"name": "speech.wav", "mimeType": "audio/wav", "buffer": wav}
        await page.get_by_label("Audio file").set_input_files(audio)
        await button(page, "Send").click()
        await expect(page.locator("#response-facts")).to_contain_text(re.compile("total|failed"))
        assert await page.locator("#response .problem").all_text_contents() == []
        assert await page.locator("#response").text_content()
        await button(page, "See its record").click()
        await expect(page.locator("#requests .status")).to_have_text(["200"])
        await expect(page.locator("#request")).to_contain_text("/v1/audio/transcriptions")


async def assert_accessible(page):
    """Check the page as it stands against axe's default rules, and the size of its targets."""
    options = {"resultTypes": ["violations"], "preload": False}
    results = await Axe().run(page, options=options | {"rules": {"target-size": {"enabled": True}}})
    assert results.violations_count == 0, results.generate_report()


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
