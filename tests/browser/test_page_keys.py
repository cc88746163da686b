"""What the page shows to each kind of key."""

import pytest
from playwright.async_api import expect

from testkit.stack import ADMIN, instant, stack
from tests.browser.helpers import (
    MARKUP,
    ask,
    assert_accessible,
    button,
    create_key,
    enter_key,
    open_page,
    row,
)

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


async def revoke(server, name):
    response = await server.http.post("/fma/v1/keys/revoke", json={"name": name}, headers=ADMIN)
    response.raise_for_status()


async def test_the_page_asks_for_the_admin_key_and_keeps_it_for_the_tab(page, tmp_path):
    keys = {"FMA_API_KEY": "for-users", "FMA_ADMIN_KEY": "clé-d'admin"}
    async with stack(tmp_path, {"a": instant()}, keys=keys) as server:
        response = await page.goto(f"{server.http.base_url}/ui")
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
        for message, key in [
            ("This page needs a key made with --admin, FMA_ADMIN_KEY, or the local", "wrong"),
            ("The server refused this key.", "for-users"),
            ("This key is for inference only.", "clé-d'admin"),
        ]:
            await expect(page.get_by_role("alert")).to_contain_text(message)
            await page.keyboard.type(f"{key}\n")
        await ask(page, "a")
        await expect(page.locator("#response-facts")).to_contain_text("warm start")

        await page.reload()
        await expect(row(page, "a")).to_contain_text("awake")
        assert await page.context.storage_state() == {"cookies": [], "origins": []}
        await button(page, "Forget the key").click()
        await expect(page.locator("#health")).to_have_text("Locked")
        await expect(page.locator("#models")).to_be_empty()


async def test_named_keys_open_what_they_may_until_they_are_revoked(page, tmp_path):
    headings, reason = page.locator("h2:visible"), page.locator("#key-reason")
    async with stack(tmp_path, {"mine": instant(), "private": instant()}) as server:
        await open_page(page, server)
        await expect(row(page, "private")).to_be_visible()
        admin_key = await create_key(server, "root", admin=True)
        user_key = await create_key(server, MARKUP, models=["mine"], rpm=1)
        await expect(page.locator("#health")).to_have_text("Locked")
        await expect(headings).to_have_count(0)
        await expect(page.get_by_label("Key", exact=True)).to_be_focused()
        await assert_accessible(page)

        await enter_key(page, user_key)
        await expect(headings).to_have_text(["Try a model"])
        await expect(page.get_by_label("Model to ask").locator("option")).to_have_text(["mine"])
        await ask(page, "mine")
        await expect(page.locator("#response-facts")).to_contain_text("total")
        await ask(page, "mine")
        await expect(page.locator("#response .problem")).to_contain_text("a minute")
        await expect(button(page, "See its record")).to_be_hidden()
        await assert_accessible(page)
        await revoke(server, MARKUP)
        await expect(reason).to_contain_text("no longer accepts this key")
        await expect(headings).to_have_count(0)

        await enter_key(page, admin_key)
        await expect(page.locator("#requests .status")).to_have_text(["429", "200"])
        await expect(page.locator("#requests .who")).to_have_text([MARKUP] * 2)
        await expect(page.locator("#usage-by-key tbody th")).to_have_text([MARKUP])
        assert await page.locator("img").count() == 1  # That is the logo.
        await revoke(server, "root")
        await expect(reason).to_contain_text("no longer accepts this key")
        await expect(headings).to_have_count(0)
