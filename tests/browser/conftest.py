"""These fixtures give each test a tab of headless Chromium."""

import pytest_asyncio

from tests.browser.helpers import TIMEOUT_MS, chromium

# The page polls every second. With faster timers, the tests spend less time waiting for that.
FASTER_TIMERS = "{ const real = setTimeout; setTimeout = (call, ms) => real(call, ms / 5); }"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def tab(browser):
    """A tab with its own storage and cookies."""
    async with await browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        yield await context.new_page()


@pytest_asyncio.fixture(loop_scope="module")
async def page(tab):
    """A tab in which no script may fail, and nothing may break the page's security policy."""
    errors = []
    await tab.add_init_script(FASTER_TIMERS)
    tab.on("pageerror", lambda error: errors.append(error.message))
    tab.on("console", lambda message: errors.append(message.text))
    yield tab
    assert [text for text in errors if not text.startswith("Failed to load resource")] == []
