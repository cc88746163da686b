"""These fixtures run headless Chromium, which can reach nothing but loopback."""

import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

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


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("There is no `chromium` on PATH. On Debian: apt-get install chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def tab(browser):
    """A tab with its own storage and cookies."""
    async with await browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        yield await context.new_page()


@pytest.fixture
def page(tab):
    """A tab in which no script may fail, and nothing may break the page's security policy."""
    errors = []
    tab.on("pageerror", lambda error: errors.append(error.message))
    tab.on("console", lambda message: errors.append(message.text))
    yield tab
    assert [text for text in errors if not text.startswith("Failed to load resource")] == []
