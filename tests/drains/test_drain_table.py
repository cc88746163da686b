"""When a draining node is evacuated, and when it may end."""

from collections import defaultdict

import pytest

from fma_ray.controller.launchers.drain_table import NOTICE_S, RESTART_S, SILENCE_S, DrainTable
from fma_ray.errors import FmaError
from fma_ray.gateway.draining import clients
from fma_ray.protocol.drain import DrainReport, DrainRequest
from fma_ray.scheduling import NodeWork

NODES = ("head", "one", "two")


class Cluster:
    """A table at 100 s, whose nodes all have gateways and no work."""

    def __init__(self, created_s=0):
        self.now_s = 100
        self.work = defaultdict(NodeWork)
        self.table = DrainTable(self.work.__getitem__, created_s)
        self.table.record_nodes(NODES, "head")

    def poll(self, *nodes):
        for node in nodes:
            self.table.record_gateway(node, self.now_s)

    def report(self, *nodes, elapsed_s=10, has_left=True, has_queue=False, whole_cluster=False):
        """Have these gateways report in turn, and return what the last one waits for."""
        request = DrainRequest(grace_period_s=60, whole_cluster=whole_cluster)
        for node in nodes:
            report = DrainReport(
                node=node,
                gateway=node,
                request=request,
                elapsed_s=elapsed_s,
                has_left=has_left,
                requests=int(has_queue),
            )
            self.table.record_report(report, self.now_s, has_queue=has_queue)
            self.table.update(self.now_s)
            waiting_for = self.table.waiting_for(node, self.now_s)
            self.table.record_answer(node, may_end=waiting_for is None)
        return waiting_for


@pytest.fixture
def cluster():
    cluster = Cluster()
    cluster.poll(*NODES)
    return cluster


def test_workers_are_evacuated_after_the_notice_and_pins_get_half_the_grace_period(cluster):
    cluster.report("one", "two", elapsed_s=0, has_left=False)
    assert cluster.table.evacuated == {}
    cluster.now_s += NOTICE_S
    assert cluster.report("one", "two", elapsed_s=NOTICE_S) is None
    assert (cluster.table.evacuated, cluster.table.closing) == ({"one": 130, "two": 130}, False)


def test_a_worker_first_serves_its_own_gateways_queue_for_a_quarter_of_the_grace_period(cluster):
    cluster.work["one"] = cluster.work["two"] = NodeWork(waiting=1)
    cluster.report("one", "two", has_left=False)
    cluster.report("one", "two", has_queue=True)
    assert cluster.table.evacuated == {}
    cluster.report("one")  # What still waits for it has come through other gateways.
    assert cluster.table.evacuated.keys() == {"one"}
    cluster.now_s += 5
    cluster.report("two", has_queue=True)
    assert cluster.table.evacuated.keys() == {"one", "two"}


def test_only_the_head_can_drain_the_whole_cluster(cluster):
    cluster.report("one", whole_cluster=True)
    assert (cluster.table.closing, cluster.table.request_for("two")) == (False, None)
    cluster.report("head", whole_cluster=True)
    assert cluster.table.closing
    assert cluster.table.request_for("two").whole_cluster


def test_a_closing_cluster_keeps_its_workers_until_no_more_requests_can_come(cluster):
    cluster.report(*NODES, elapsed_s=0, has_left=False)
    cluster.now_s += 10
    cluster.work["two"] = NodeWork(waiting=1)
    assert cluster.report("two", "one") == "the other Pods that may be ending"
    assert cluster.report("head") == "2 other nodes to drain"
    assert (cluster.report("one"), cluster.table.evacuated.keys()) == (None, {"head", "one"})


def test_a_worker_whose_hook_came_early_serves_the_queue_of_a_closing_cluster(cluster):
    cluster.work["one"] = NodeWork(engines=("e",), requests=1)
    cluster.report("one")
    assert "one" in cluster.table.evacuated
    cluster.report("two", "head", elapsed_s=0, has_left=False)
    assert (cluster.table.closing, cluster.table.evacuated) == (True, {})


def test_the_head_does_not_wait_for_a_node_that_has_fallen_silent_or_is_gone(cluster):
    cluster.report("one", "two", has_left=False)
    cluster.report("head")
    cluster.table.record_nodes(["head", "one"], "head")
    assert cluster.report("head") is not None
    cluster.now_s += SILENCE_S
    assert cluster.report("head") is None


def test_a_new_controller_does_not_take_the_first_gateway_that_it_hears_for_the_only_one():
    cluster = Cluster(created_s=100)
    assert (cluster.report("head") is None, cluster.table.closing) == (False, False)
    cluster.poll("one")
    cluster.now_s += RESTART_S
    assert (cluster.report("head"), cluster.table.closing) == (None, False)


def test_clients_that_never_leave_are_refused_in_the_end(monkeypatch):
    monkeypatch.setattr(clients, "REFUSE_AFTER_S", 0)
    stubborn = clients.Clients()
    stubborn.begin_drain()
    stubborn.check("/metrics", is_inference=False)
    with pytest.raises(FmaError, match="Connect again"):
        stubborn.check("/v1/completions", is_inference=True)
