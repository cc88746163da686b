"""The choice of a port for Ray's dashboard, which binds it only seconds later."""

from contextlib import ExitStack

from fma_ray import ports
from fma_ray.cluster import local
from testkit.processes import unused_port


def test_servers_that_start_together_get_different_ports_that_both_can_bind(monkeypatch):
    usual = unused_port()
    monkeypatch.setattr(local, "_DASHBOARD_PORT", usual)
    with ExitStack() as held:
        first, second = local._dashboard_port(held), local._dashboard_port(held)
        assert first == usual != second
        assert ports.free_port("127.0.0.1", second) == second
    with ExitStack() as held:
        assert local._dashboard_port(held) == usual
