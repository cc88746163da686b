import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

# It resolves no name, so that no page and no service of its own reaches beyond loopback.
FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
PATIENCE_MS = 120_000


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("There is no `chromium` on PATH. On Debian: apt-get install chromium")
    expect.set_options(timeout=PATIENCE_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def tab(browser):
    async with await browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        yield await context.new_page()


@pytest.fixture
def page(tab):
    """A tab in which no script may fail, and nothing may break the page's security policy."""
    complaints = []
    tab.on("pageerror", lambda error: complaints.append(error.message))
    tab.on("console", lambda message: complaints.append(message.text))
    yield tab
    assert [text for text in complaints if not text.startswith("Failed to load resource")] == []
