"""Ray's real dashboard shows the state of a real `fma serve`, here on two simulated GPUs."""

import re
import socket

import pytest
from playwright.async_api import expect

from testkit.processes import ROOT, environment, serving
from testkit.stack import instant

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

TOKEN = "a-token-for-this-test"


@pytest.fixture
def server(tab, tmp_path):
    """A running `fma serve`. It depends on `tab`, so that no Ray starts if there is no browser."""
    env = environment(
        PYTHONPATH=f"{ROOT / 'testkit/doubles/nvml'}:{ROOT}",
        RAY_OVERRIDE_RESOURCES='{"GPU": 2}',
        RAY_AUTH_TOKEN=TOKEN,
    )
    models = {"big": instant(gpu=2), "<i>small": instant()}
    with serving(tmp_path, {"models": models}, env=env) as program:
        yield program


async def test_the_dashboard_shows_the_launcher_its_gpus_its_models_and_their_logs(server, tab):
    await tab.goto(f"{server.url}/ui")
    await tab.get_by_role("button", name="Wake big").click()
    await expect(tab.locator(".bar .awake b")).to_have_text(["big", "big"])

    dashboard = server.expect(r"Ray dashboard +(\S+)")[1]
    await tab.goto(f"{dashboard}/#/actors")
    await tab.get_by_role("textbox", name="Authentication Token").fill(TOKEN)
    await tab.get_by_role("button", name="Submit").click()
    rows = tab.get_by_role("row")
    hostname = socket.gethostname()
    await expect(rows.filter(has_text="fma-controller")).to_contain_text("ALIVE")
    launcher = rows.filter(has_text=f"fma-launcher-{hostname}")
    await expect(launcher).to_contain_text(f"launcher on {hostname}: GPU 0, 1 (Simulated 24G)")

    await launcher.get_by_role("link").first.click()
    await tab.get_by_text("Tasks History").click()
    running = rows.filter(has_text="RUNNING")
    await expect(running.filter(has_text="big: awake on GPU 0, 1")).to_have_count(1)
    assert (await tab.request.post(f"{server.url}/fma/v1/wake", data={"model": "<i>small"})).ok
    task_names = [r"<i>small: awake on GPU \d", "big: asleep on GPU 0, 1"]
    for task_name in task_names:
        await expect(running.filter(has_text=re.compile(task_name))).to_have_count(1)
    # Neither the tasks for earlier states nor the controller's polls are listed as running.
    await expect(running).to_have_count(2)
    await tab.reload()
    engines = re.compile(f"Engines: {'; '.join(task_names)}")
    await expect(tab.locator("body")).to_contain_text(engines)

    await tab.goto(f"{dashboard}/#/serve")
    await expect(rows.filter(has_text="gateway")).to_contain_text("HEALTHY")

    await tab.goto(f"{dashboard}/#/logs")
    await tab.get_by_role("link", name="127.0.0.1").click()
    await tab.get_by_role("link", name=re.compile(r"fma-big-(?!download)")).click()
    await expect(tab.locator("body")).to_contain_text("instant engine for big")
