"""Configs and chart values of release 0.1.0 mean what they meant.

`released/` has copies of them, and meanings.json has what that release's own code made of each.
Never regenerate it.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from fma_ray.config import load
from fma_ray.config.loader import from_text
from k8s_bridge.rules import configs
from testkit.control_plane import CHART, IMAGE, run
from testkit.helm import Release

RELEASED = Path(__file__).with_name("released")
MEANINGS = json.loads((RELEASED / "meanings.json").read_text())


def under(folder):
    return [name for name in MEANINGS if name.startswith(f"{folder}/")]


def keys_of(then, now):
    """`now`, without the keys that have been added since."""
    return {key: keys_of(then[key], now[key]) for key in then} if isinstance(then, dict) else now


def assert_same_meaning(config, name):
    then = MEANINGS[name]
    assert keys_of(then["config"], config.model_dump(mode="json")) == then["config"]
    assert {key: model.revision for key, model in config.models.items()} == then["revisions"]


@pytest.mark.parametrize("name", under("configs"))
def test_a_config(name):
    assert_same_meaning(load(RELEASED / name), name)


def test_a_reserve_that_was_written_out_stays():
    """meanings.json leaves it out, since its default has changed. CHANGELOG.md has the step."""
    assert load(RELEASED / "configs/gpu.yaml").budgets.reserve(24 * 2**30) == 0.1


@pytest.mark.parametrize("name", under("kubernetes"))
def test_an_inference_server_config(name):
    objects = yaml.safe_load_all((RELEASED / name).read_text())
    [config] = [thing for thing in objects if thing["kind"] == "InferenceServerConfig"]
    launchers = {config["spec"].get("launcherConfigName"): configs.Launcher()}
    assert configs.parse(config, launchers, "auto", ()).model.revision == MEANINGS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", under("chart"))
def test_chart_values(name):
    release = Release("-f", RELEASED / "chart-defaults.yaml", "-f", RELEASED / name)
    assert_same_meaning(from_text(release.order["config"]), name)
    pods = {group: release.pod(group)["containers"][0]["resources"] for group in release.groups}
    assert pods == MEANINGS[name]["pods"]


@pytest.mark.slow
def test_the_chart_renders_with_only_the_old_defaults_as_under_reuse_values(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(RELEASED / "chart-defaults.yaml", chart / "values.yaml")
    values = ("-f", RELEASED / "chart/gpu-pool.yaml")
    assert "RayService" in run(
        "helm", "template", "a", chart, IMAGE, *values, KUBECONFIG=os.devnull
    )
