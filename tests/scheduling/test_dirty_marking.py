"""No change goes unplanned, although the planner visits only what is marked as dirty."""

import ast
from copy import copy
from pathlib import Path

import pytest

from fma_ray import scheduling
from fma_ray.protocol.engine import EngineStats
from fma_ray.scheduling import events
from fma_ray.scheduling.planner import device_planner
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.history import ModelHistory
from tests.scheduling.random_history import RandomHistory
from tests.scheduling.sharing_history import SharingHistory
from tests.scheduling.sizing_history import SizingAndSharingHistory

PACKAGE = Path(scheduling.__file__).parent
MUTATING_METHODS = {
    *("add", "append", "clear", "discard", "extend", "insert"),
    *("pop", "remove", "set", "setdefault", "sort", "update"),
}


@pytest.fixture(autouse=True)
def fixed_estimates(monkeypatch):
    """A measurement moves the ends of time slices on other devices too, and marks nothing."""
    monkeypatch.setattr(ModelHistory, "record_cost", lambda *_, **__: None)
    monkeypatch.setattr(ModelHistory, "record_work", lambda *_: None)


class MarkCheckingHistory(RandomHistory):
    """Checks that each handler's changes are marked, and that planning leaves no step untaken."""

    def handle(self, event):
        scheduler = self.scheduler
        before = {record: fields_of(record) for record in records_of(scheduler._state)}

        def record_and_check(event):
            type(scheduler)._record(scheduler, event)
            if not isinstance(event, events.Tick):  # A tick goes to the planner, not to a handler.
                self.check_marks(before, event)

        scheduler._record = record_and_check
        waits = self.waits()
        super().handle(event)
        changed = {name for name, wait in self.waits().items() if wait != waits.get(name)}
        assert changed <= set(scheduler.changed_waits)

    def waits(self):
        waiting = (m.name for m in self.scheduler._state.models if m.waiters or m.device_waiters)
        return {name: self.scheduler.queries.wait_of(name) for name in waiting}

    def send(self, event):
        super().send(event)
        self.check_nothing_left_to_plan()

    def check_marks(self, before, event):
        state, changes = self.scheduler._state, self.scheduler._changes
        for record in records_of(state):
            if isinstance(event, EngineStats) and not getattr(record, "load_matters", True):
                continue  # `check_nothing_left_to_plan` shows that these need no plan.
            if before.get(record) != fields_of(record):
                model = getattr(record, "model", record)
                assert model in changes.dirty_models, f"{model.name} is not marked"
                for portion in getattr(record, "portions", ()):
                    assert portion in changes.dirty_portions, f"{portion.device.id} is not marked"

    def check_nothing_left_to_plan(self):
        state = self.scheduler._state
        for portion in state.topology.portions:
            if portion.node.moving_engine:  # Its next plan waits for the move, on purpose.
                continue
            linked = device_planner.linked_portions(portion)
            plan = device_planner.plan(linked, state.limits, self.now_s)
            assert plan.transitions + plan.ready + plan.handovers + [*plan.replacements] == [], (
                f"{portion.device.id} is not planned"
            )


class MarkCheckingSharingHistory(MarkCheckingHistory, SharingHistory):
    pass


class MarkCheckingSizingHistory(MarkCheckingHistory, SizingAndSharingHistory):
    pass


def records_of(state):
    return [*state.models, *state.engines, *state.reservations]


def fields_of(record):
    """Copy the record's fields, but for the changes that call for no plan."""
    fields = {
        name: copy(value) if isinstance(value, list | dict) else value
        for name, value in vars(record).items()
    }
    if "waiters" in fields:
        # Later requests share the oldest one's activation.
        fields["waiters"] = next(iter(record.waiters), None)
        # A lost launcher is dropped from these, and matters only to the models that were on it.
        del fields["fetched_on"], fields["fetching_on"]
    return fields


def run_history(seed, kind=MarkCheckingHistory):
    history = kind(seed)
    for _ in range(300):
        history.step()


@pytest.mark.parametrize(
    "kind", [MarkCheckingHistory, MarkCheckingSharingHistory, MarkCheckingSizingHistory]
)
@pytest.mark.parametrize("seed", range(8))
def test_every_change_is_marked_and_a_further_plan_finds_nothing_to_do(seed, kind):
    run_history(seed, kind)


@pytest.mark.parametrize("method", ["mark", "mark_model", "mark_portions"])
def test_a_missing_mark_is_noticed(monkeypatch, method):
    monkeypatch.setattr(ChangeSet, method, lambda *_: None)
    with pytest.raises(AssertionError, match=r"is not (marked|planned)"):
        run_history(seed=1)


def writes_in(source):
    """Return the code that changes an attribute of any object but `self` and its plan."""
    changed = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                changed.append(node)
            case ast.Subscript(ctx=ast.Store() | ast.Del(), value=ast.Attribute() as container):
                changed.append(container)
            case ast.Call(func=ast.Attribute(value=ast.Attribute() as container, attr=method)):
                if method in MUTATING_METHODS:
                    changed.append(container)
    own = {"self", "self.plan", "self._plan"}
    return [ast.unparse(node) for node in changed if ast.unparse(node.value) not in own]


def test_only_the_state_package_writes_the_state():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "state"]
    writes = {str(path.relative_to(PACKAGE)): writes_in(path.read_text()) for path in paths}
    assert "handlers/requests.py" in writes
    assert {path: found for path, found in writes.items() if found} == {}


@pytest.mark.parametrize(
    "code",
    [
        "engine.pinned = True",
        "del model.waiters[key]",
        "portion.activations.append(activation)",
        "self._state.initial_sync_done = True",
    ],
)
def test_a_direct_write_is_noticed(code):
    assert writes_in(code)
