"""The status page with shared engines, adapters and presets."""

import time

import pytest
from playwright.async_api import expect

from fma_ray.status import (
    DeviceStatus,
    EngineStatus,
    KeptImageStatus,
    LauncherStatus,
    ModelStatus,
    Span,
    Status,
    Timeline,
)
from testkit.stack import instant, stack
from tests.browser.helpers import MARKUP, PHONE, ask, button, listed_models, open_page, row

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

GIB = 2**30


def crowded_status():
    """Return the status of one engine that 100 models share, of which one has 1,000 adapters."""
    tuned = [MARKUP, *(f"tuned-{number}" for number in range(1, 99))]
    adapters = [f"adapter {MARKUP}", *(f"lora-{number}" for number in range(1, 1000))]
    engine = EngineStatus(
        id="e",
        model="base",
        state="awake",
        devices=["g"],
        share=1,
        state_s=20,
        kept=[
            KeptImageStatus(model=name, tier="disk" if index % 2 else "host", image_bytes=15 * GIB)
            for index, name in enumerate(tuned)
        ],
        loaded_adapters=adapters[:3],
    )
    gpu = DeviceStatus(id="g", kind="gpu", index=0, name="H100", memory_bytes=80 * GIB, portion=1)
    base = ModelStatus(
        name="base", aliases=[], adapters=adapters, presets=["fast"], state="awake", waiting=0
    )
    return Status(
        ready=True,
        models=[base, *(ModelStatus(name=n, aliases=[], state="asleep", waiting=0) for n in tuned)],
        launchers=[LauncherStatus(id="l", node="n", devices=[gpu], engines=[engine], downloads=[])],
        notes=[],
    )


def crowded_timeline():
    """Return 1,000 swaps of that engine, within the last minute."""
    now_s = time.time()
    same = {"engine": "e", "launcher": "l", "devices": ["g"], "share": 1, "began_by": "swap"}
    spans = [
        Span(
            id=str(number),
            model=f"tuned-{number % 99}",
            began=now_s - 0.05 * (number + 1),
            ended=now_s - 0.05 * number,
            began_reason="it is needed",
            ended_by="swap",
            **same,
        )
        for number in range(1000)
    ]
    return Timeline(now=now_s, spans=spans)


async def test_a_swap_is_drawn_and_adapters_and_presets_can_be_asked(page, tmp_path, sharing):
    models = {name: sharing.write_model(tmp_path / name, f"weights of {name}") for name in "ab"}
    models["b"]["adapters"] = {"sql": sharing.write_adapter(tmp_path / "sql", "sql")}
    models["a"]["presets"] = {"twice": {"chunks": 2}}
    async with stack(tmp_path, models) as server:
        await open_page(page, server)
        await ask(page, "twice")
        await expect(page.locator("#response")).to_have_text("weights of aweights of a")
        await ask(page, "sql")
        await expect(page.locator("#response")).to_have_text("weights of b")
        await expect(page.locator("#response-facts")).to_contain_text("sqlhot start")

        await expect(page.locator(".bar")).to_have_text("bawake")
        await expect(page.locator(".sleepers")).to_have_text("akept")
        await expect(row(page, "a")).to_contain_text("asleepshares the engine of b")
        await expect(row(page, "a")).to_contain_text("1 preset")
        await expect(row(page, "b")).to_contain_text("1 of 1 adapter loaded")
        await button(page, "Log b").click()
        await expect(page.locator("#log")).to_contain_text("It has read the weights 'weights of b'")

        await button(page, "Wake a").click()
        await expect(page.locator(".awake-span")).to_have_text(["a", "b", "a"])
        await expect(page.locator(".kind.swap")).to_have_count(2)


async def test_100_fine_tunes_and_1000_adapters_stay_readable_and_stay_text(page, tmp_path):
    status = crowded_status().model_dump()
    timeline = crowded_timeline().model_dump()
    await page.route("**/fma/v1/status?*", lambda route: route.fulfill(json=status))
    await page.route("**/fma/v1/timeline?after=0", lambda route: route.fulfill(json=timeline))
    async with stack(tmp_path, {"base": instant()}) as server:
        await open_page(page, server)
        await expect(page.locator("#totals")).to_contain_text("100 models1000 adapters")
        await expect(page.locator(".sleepers .kept b").first).to_have_text(MARKUP)
        await expect(page.locator(".sleepers > *")).to_have_count(7)
        await expect(page.locator(".sleepers .more")).to_have_text("93 more kept")
        await expect(page.locator("#holders li").last).to_have_text("and 87 more")
        assert 50 <= await page.locator(".awake-span").count() <= 200
        await expect(row(page, "base")).to_contain_text("3 of 1000 adapters loaded · 1 preset")
        await expect(row(page, "tuned-7")).to_contain_text("asleepshares the engine of base")
        choices = page.get_by_label("Model to ask").locator("option")
        await expect(choices).to_have_count(1101)
        await expect(choices.nth(2)).to_have_text(f"adapter {MARKUP} (adapter of base)")
        assert await page.locator("img").count() == 1  # That is the logo.

        await page.get_by_label("Filter").fill("lora-999")
        await expect(listed_models(page)).to_have_text(["base"])
        await page.set_viewport_size(PHONE)
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
