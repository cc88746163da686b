"""The page's Devices and Timeline panels, with fractions, several launchers and long names."""

import asyncio
from contextlib import asynccontextmanager
from itertools import combinations

import pytest
from playwright.async_api import expect

from fma_ray import devices
from fma_ray.launcher.launcher import Launcher
from testkit.processes import environment
from testkit.stack import instant, stack
from tests.browser.helpers import PHONE, listed_models, open_page

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

# Returns the characters of each element that no ancestor cuts off or covers with an ellipsis.
VISIBLE_TEXTS = """(elements) => elements.map((element) => {
    const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    let seen = "";
    while (texts.nextNode()) {
        const text = texts.currentNode;
        let edge = Infinity;
        for (let box = text.parentElement; box; box = box.parentElement) {
            const style = getComputedStyle(box);
            const isCut = style.textOverflow === "ellipsis" && box.scrollWidth > box.clientWidth;
            const right = box.getBoundingClientRect().right - (isCut ? 14 : 0);
            if (style.overflowX !== "visible") edge = Math.min(edge, right);
        }
        for (let index = 0; index < text.length; index++) {
            const range = new Range();
            range.setStart(text, index);
            range.setEnd(text, index + 1);
            if (range.getBoundingClientRect().right <= edge + 1) seen += text.data[index];
        }
    }
    return seen;
})"""


@asynccontextmanager
async def second_launcher(server, slots):
    """Attach a launcher on another node for the duration of the block."""
    directory = server.directory / "second"
    directory.mkdir()
    launcher = Launcher(
        server.config,
        devices.cpu_slots(slots, "second"),
        address="127.0.0.1",
        env=environment(),
        log_directory=directory,
        directory=directory,
    )
    attached = asyncio.create_task(server.controller.attach("second", "other-node", launcher))
    try:
        yield
    finally:
        attached.cancel()
        await launcher.close()


async def boxes(locator):
    return await locator.evaluate_all("all => all.map(e => e.getBoundingClientRect().toJSON())")


async def test_fractions_are_drawn_to_scale_and_never_overlap(page, tmp_path):
    shares = {"first": 0.25, "middle": 0.25, "last": 0.25, "half": 0.5}
    async with stack(tmp_path, {name: instant(gpu=gpu) for name, gpu in shares.items()}) as server:
        for name in ("first", "middle", "last"):
            await server.ask(name)
        await server.controller.admin.sleep("middle")
        await open_page(page, server)
        await page.get_by_label("Period of the timeline").select_option("Last minute")
        await expect(page.locator(".bar b")).to_have_text(["first", "last"])
        first, last, free = await boxes(page.locator(".bar > *"))
        assert [first["width"], last["width"]] == pytest.approx([free["width"] / 2] * 2, abs=3)

        # The free half is now in two quarters, so `last` has to move up in its lane.
        await server.ask("half")
        spans = page.locator(".awake-span")
        await expect(spans).to_have_text(["first", "middle", "last", "last", "half"])
        await expect(page.locator("#holders .name")).to_have_count(4)
        track, *drawn = await boxes(page.locator(".track, .awake-span"))
        heights = [box["height"] / track["height"] for box in drawn]
        assert heights == pytest.approx([0.25, 0.25, 0.25, 0.25, 0.5], abs=0.01)
        assert max(box["bottom"] for box in drawn) <= track["bottom"] + 1
        for a, b in combinations(drawn, 2):
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
            assert across <= 2 or down <= 1  # A box is at least 2 pixels wide.
        assert "sleep: an administrator" in await spans.nth(1).get_attribute("title")


async def test_each_launchers_devices_have_their_own_lanes(page, tmp_path):
    async with stack(tmp_path, {"one": instant(), "two": instant(gpu=2)}) as server:
        await server.ask("one")
        await open_page(page, server)
        lanes = page.locator(".lane")
        async with second_launcher(server, slots=2):
            await expect(lanes).to_have_count(3)
            await server.ask("two")
            await expect(lanes).to_have_text(
                ["CPU 0launcherone", "CPU 0secondtwo", "CPU 1secondtwo"]
            )
            await expect(page.locator(".launcher").last.locator(".bar b")).to_have_text(["two"] * 2)
            await expect(page.locator("#totals")).to_contain_text("3 devices")

        # What a launcher ran stays in the timeline when the launcher is gone.
        await expect(lanes).to_have_text(["CPU 0one", "Removedsecondtwo", "Removedsecondtwo"])
        await expect(page.locator(".awake-span.awake")).to_have_text(["one"])


async def test_long_names_that_differ_only_at_the_end_can_be_told_apart(page, tmp_path):
    stem = "neuralmagic-experimental/Meta-Llama-3.1-70B-Instruct-quantized-"
    names = [f"{stem}w8a8", f"{stem}w4a16"]
    async with stack(tmp_path, {name: instant(gpu=0.4) for name in names}) as server:
        await asyncio.gather(*(server.ask(name) for name in names))
        await open_page(page, server)

        async def assert_apart(locator):
            await expect(locator).to_have_count(2)
            for size in (PHONE, {"width": 1100, "height": 900}):
                await page.set_viewport_size(size)
                seen = await locator.evaluate_all(VISIBLE_TEXTS)
                assert sorted(text[-4:] for text in seen) == ["4a16", "w8a8"]

        await assert_apart(listed_models(page))
        for panel in (".bar", "#holders", "#requests", "#usage-by-model", "#events"):
            await assert_apart(page.locator(f"{panel} b"))
        for name in names:
            await server.controller.admin.sleep(name)
        await assert_apart(page.locator(".sleepers b"))
