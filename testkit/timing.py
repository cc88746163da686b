"""Keeps the machine's speed from deciding what a controller, gateway or launcher does in a test.

These reach only the parts that run in the test's own process.
"""

import pytest

from fma_ray.controller.launchers.pool import LauncherPool
from fma_ray.launcher.profiler import SummaryReader

_LONG_S = 60.0
# After each of these, a part goes on without an answer or gives a different one.
_TIMEOUTS = (
    "controller.adapter_search._TIMEOUT_S",
    "controller.apply.preflight.INSPECT_TIMEOUT_S",
    "controller.apply.rollout._DRY_RUN_JOIN_TIMEOUT_S",
    "controller.gateways.routing_service._DOWNLOAD_REPORT_TIMEOUT_S",
    "controller.observability.scraper.LOAD_TIMEOUT_S",
    "controller.request_log._CLOSE_TIMEOUT_S",
    "controller.request_log._QUERY_FLUSH_TIMEOUT_S",
    "controller.sizing.sizer.PATIENCE_S",
    "gateway.admin.READ_TIMEOUT_S",
    "gateway.async_commands.PATIENCE_S",
    "gateway.keys.cache._CHANGE_TIMEOUT_S",
    "gateway.model_list.PATIENCE_S",
    "gateway.proxy.controller_queue._PROGRESS_TIMEOUT_S",
    "gateway.proxy.controller_queue._WITHDRAWAL_TIMEOUT_S",
    "gateway.proxy.wait_comments.FIRST_COMMENT_S",
    "gateway.request_routes._FLUSH_TIMEOUT_S",
    "gateway.route_cache._REFRESH_TIMEOUT_S",
    "gateway.unread_body._DISCARD_TIMEOUT_S",
    "launcher.engine_load.LOAD_TIMEOUT_S",
    "launcher.engine_reports._GATE_TIMEOUT_S",
    "launcher.fetcher.HUB_WAIT_S",
    "launcher.launcher._ADAPTERS_WAIT_S",
)


@pytest.fixture(scope="module", autouse=True)
def long_timeouts():
    """Lengthen the timeouts that a loaded machine may exceed. Import it into a `conftest.py`.

    A test that needs one of them to pass shortens it again.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name in _TIMEOUTS:
            patch.setattr(f"fma_ray.{name}", _LONG_S)
        for function in (LauncherPool.ask_all, SummaryReader.read):
            patch.setattr(function, "__defaults__", (_LONG_S,))
        yield
