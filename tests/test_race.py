"""The race's baseline is as good as the docs say, and its chart is true."""

import asyncio
from contextlib import asynccontextmanager
from xml.etree import ElementTree

from benchmarks.race import chart
from benchmarks.race.swapper import Swapper


async def test_the_swapper_runs_one_server_and_serves_a_whole_queue_at_each_switch():
    steps = []

    @asynccontextmanager
    async def start(model):
        steps.append(f"+{model}")
        await asyncio.sleep(0)
        yield model
        steps.append(f"-{model}")

    async def ask(model):
        async with swapper.reach(model) as url:
            await asyncio.sleep(0)
            steps.append(url)

    swapper = Swapper(start)
    await asyncio.gather(*map(ask, "abcaba"))
    await ask("c")
    await swapper.close()
    assert " ".join(steps) == "+a a a a -a +b b b -b +c c c -c"


def test_the_charts_bars_are_to_scale_and_its_text_stays_text():
    picture = ElementTree.fromstring(chart.draw([("Wait", "s")], {"<us>": [5], "them": [50]}, "&"))
    _, ours, theirs = (int(shape.get("width")) for shape in picture.findall("{*}rect"))
    assert theirs == 10 * ours
    assert {"<us>", "&", "5.0 s"} <= {text.text for text in picture.findall("{*}text")}
