"""Most gateway tests share one server for each file, since starting it takes longer than they do.

A test may not assume which model is awake when it begins.
"""

import pytest_asyncio

from testkit.stack import instant, stack
from testkit.timing import long_timeouts  # noqa: F401


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    models = {"smol": instant(aliases=["gpt-4o-mini"])}
    async with stack(tmp_path_factory.mktemp("gateway"), models) as running:
        yield running
