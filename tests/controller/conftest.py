"""Fixtures for the tests of the controller, which run it with no Ray."""

import pytest

from fma_ray.controller.controller import Controller
from fma_ray.tasks import Tasks
from testkit.timing import long_timeouts  # noqa: F401
from tests.scheduling.costs import assume_quick_switches


@pytest.fixture(autouse=True)
def _short_time_slices(monkeypatch):
    assume_quick_switches(monkeypatch)


@pytest.fixture
async def start_controller():
    """Give a function that starts a Controller, and close each one after the test.

    Unless it is given a `cluster`, the controller expects and attaches only `launchers`, by id.
    """
    controllers = []
    attachments = Tasks()

    def start(config, record=None, *, launchers=None, **options):
        controller = Controller(config, record, **options)
        controllers.append(controller)
        if "cluster" not in options:
            controller.launchers.expect(set(launchers or ()))
        for name, launcher in (launchers or {}).items():
            attachments.spawn(controller.attach(name, name, launcher))
        return controller

    yield start
    for controller in controllers:
        await controller.close()
    await attachments.cancel()
