"""Configs and chart values of release 0.1.0 still mean what they meant in that release.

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


def released_files(directory):
    return [name for name in MEANINGS if name.startswith(f"{directory}/")]


def without_new_keys(current, released):
    """Return `current` without the keys that have been added since the release."""
    if not isinstance(released, dict):
        return current
    return {key: without_new_keys(current[key], released[key]) for key in released}


def assert_same_meaning(config, name):
    released = MEANINGS[name]
    current = config.model_dump(mode="json")
    for key, model in config.models.items():
        if "drain_timeout" not in model.model_fields_set:  # Its default has gone. See CHANGELOG.md.
            assert model.drain_timeout is None
            current["models"][key]["drain_timeout"] = 120
    assert without_new_keys(current, released["config"]) == released["config"]
    assert {key: model.settings_digest for key, model in config.models.items()} == released[
        "revisions"
    ]


@pytest.mark.parametrize("name", released_files("configs"))
def test_a_config_keeps_its_settings_and_revisions(name):
    assert_same_meaning(load(RELEASED / name), name)


def test_a_reserve_that_was_written_out_stays():
    """meanings.json leaves this key out, because its default has changed. See CHANGELOG.md."""
    assert load(RELEASED / "configs/gpu.yaml").budgets.reserve(24 * 2**30) == 0.1


@pytest.mark.parametrize("name", released_files("kubernetes"))
def test_an_inference_server_config_keeps_its_revision(name):
    manifests = yaml.safe_load_all((RELEASED / name).read_text())
    [config] = [manifest for manifest in manifests if manifest["kind"] == "InferenceServerConfig"]
    launchers = {config["spec"].get("launcherConfigName"): configs.ParsedLauncherConfig()}
    assert configs.parse(config, launchers, "auto", ()).model.settings_digest == MEANINGS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", released_files("chart"))
def test_chart_values_keep_their_config_and_pod_resources(name):
    tag = "--set=image.tag=0.1.0"  # By default, it follows the chart's version.
    release = Release("-f", RELEASED / "chart-defaults.yaml", "-f", RELEASED / name, tag)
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
