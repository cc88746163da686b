"""The page on keys is run on a server of its own, because its first key closes that for good."""

import asyncio

from testkit.stack import TOKEN, instant, stack
from testkit.timing import long_timeouts  # noqa: F401
from tests.docs.pages import examples
from tests.docs.test_examples import URL_IN_PAGES, assert_shows, run


async def test_the_commands_print_what_the_page_shows(tmp_path):
    steps = examples("docs/keys.md")
    script = "; echo; ".join(step.command for step in steps)  # One shell keeps the key's variable.
    async with stack(tmp_path, {"smol": instant(), "smol-360m": instant()}) as server:
        url = str(server.http.base_url)
        command = ["bash", "-ec", script.replace(URL_IN_PAGES, url)]
        variables = {"FMA_URL": url, "FMA_ADMIN_KEY": TOKEN, "COLUMNS": "200"}
        output = await asyncio.to_thread(run, command, tmp_path, **variables)
    assert_shows("".join(step.output for step in steps), output)
