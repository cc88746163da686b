"""The chart renders its values correctly, and agrees with fma-ray's code and manual."""

import json
import os
import tomllib
from importlib.metadata import version

import jsonschema
import pytest
import yaml

from charts import generate
from fma_ray.cluster import names
from fma_ray.cluster.local import private_environment
from fma_ray.cluster.serve_env import fast_path_env
from fma_ray.config import ConfigError, from_data, from_mapping, load
from fma_ray.config.loader import from_text
from fma_ray.config.yaml_document import Document
from fma_ray.errors import FmaError
from fma_ray.state.key_secret import KeySecret
from testkit.control_plane import CHART, IMAGE, run
from testkit.helm import EXAMPLES, Release
from testkit.processes import ROOT
from tests.docs.pages import PAGES, code_blocks, uses_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Using extra keyword")]

ONE_MODEL = {"models": {"a": "org/a"}}


def config_of(release):
    return from_text(release.order["config"])


def test_the_generated_files_and_the_versions_are_current():
    for path, generated_text in generate.FILES.items():
        assert path.read_text() == generated_text(), "Run `python -m charts.generate`."
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert chart["appVersion"] == project["version"]
    assert chart["annotations"]["fma-ray/ray-version"] == version("ray")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_lints_and_suits_fma_ray_serve_and_the_autoscaler(example):
    from ray.autoscaler._private.kuberay import autoscaling_config
    from ray.serve.schema import ServeDeploySchema

    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, IMAGE, "-f", example)
    release = Release("-f", example)
    assert config_of(release).launchers.cpu_devices == int(example.stem == "cpu-trial")
    [application] = ServeDeploySchema.model_validate(release.serve_config).applications
    assert (application.name, application.import_path) == (names.APPLICATION, names.BUILDER)
    metadata = {"name": "a", "namespace": "b"}
    derive = autoscaling_config._derive_autoscaling_config_from_ray_cr
    seen = derive({"metadata": metadata, "spec": release.cluster})["available_node_types"]
    gpus = {name: kind["resources"].get("GPU", 0) for name, kind in seen.items()}
    assert gpus == {
        name: int(group["rayStartParams"]["num-gpus"]) for name, group in release.groups.items()
    }


def test_the_manuals_values_render():
    found = [block for page in PAGES for block in code_blocks(page, "yaml values")]
    assert found
    for block in found:
        config_of(Release(values=ONE_MODEL | yaml.safe_load(block)))


def test_the_manuals_helm_commands_render(monkeypatch):
    monkeypatch.chdir(ROOT)
    found = [words for page in PAGES for words, is_pasted in uses_of("helm", page) if is_pasted]
    found = [words for verb, *words in found if verb in ("install", "template")]
    assert found
    for words in found:
        filled = (word.replace("$REPOSITORY", "registry.example/a") for word in words)
        assert "kind:" in run("helm", "template", *filled, KUBECONFIG=os.devnull)


def test_a_config_file_is_a_values_file():
    path = ROOT / "configs/gpu.yaml"
    found = config_of(Release("-f", path))
    expected = load(path)
    assert (found.models, found.budgets) == (expected.models, expected.budgets)


def test_origins_comments_defaults_and_a_bare_off_arrive_as_in_a_file(tmp_path):
    (tmp_path / "v.yaml").write_text(
        "cors_origins: [https://Chat.example.com/]\n"
        "kubernetes: {enabled: true, fraction_annotations: off}\n"
        "models:\n  a:\n    model: hf.co/org/a\n    env: {A: '${B:-c} $${D}'}\n    args: |\n"
        f"      --seed 1  # not --port 1\n      # --api-key ${{KEY}} {'--x ' * 60}\n      -O3\n"
    )
    found = config_of(Release("-f", tmp_path / "v.yaml"))
    model = found.models["a"]
    assert found.cors_origins == ["https://chat.example.com"]
    assert found.kubernetes.fraction_annotations == "off"
    assert (model.model, model.env) == ("org/a", {"A": "c ${D}"})
    assert model.args == ["--seed", "1", "-O3"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("${DIR}/m", r"holds \$\{DIR\}, but Helm's values have no variables"),
        ({"model": "m", "args": "--seed ${N}"}, r"holds \$\{N\}"),
        ({"model": "m", "args": "--seed 1 # --seed 2 -O3 --x\n"}, r"Write `args: \|`"),
        ({"model": "m", "presets": {"p": {False: 2}}}, "presets.p: Helm reads the key n as false"),
        ({"model": "m", "adapters": {"a": "org/l"}}, "adapters: a is already a name"),
        ({"command": "server --port 80"}, r"command: should hold \$\{PORT\}"),
        ({"command": "server ${PORT} ${MODEL}"}, "model: is required"),
        ({"command": ["server", "${PORT}", "${KEY}"]}, r"holds \$\{KEY\}"),
    ],
)
def test_what_helm_cannot_pass_on_is_refused_as_it_renders(model, message):
    with pytest.raises(RuntimeError, match=message):
        Release(values={"models": {"a": model}})


def test_commands_and_automatic_shares_arrive_as_in_a_file():
    models = {
        "a": {"model": "org/a", "gpu": "auto"},
        "b": {"command": "server --host 127.0.0.1\n# ${OLD}\n--port ${PORT}", "health": "none"},
        "c": {
            "command": ["server", "${MODEL}", "-c", 8],
            "args": "--port ${PORT}",
            "model": "/weights/c",
            "use_model_name": "${MODEL}",
            "gpu": 0.5,
        },
    }
    found = config_of(Release(values={"models": models}))
    assert found.models == from_mapping({"models": models}).models


def test_adapters_and_presets_arrive_as_in_a_file():
    fields = {"temperature": 0, "seed": 10**12, "min_p": 1e-7, "logit_bias": {"50256": -100}}
    model = {
        "model": "org/a",
        "adapters": {"sql": "/lora/sql", "legal": "org/legal@v2"},
        "presets": {
            "plain": None,
            "short": fields | {"chat_template_kwargs": {"enable_thinking": False}},
            "the-last": {"model": "sql", "stop": ["no", "1.10", "\n"]},
        },
    }
    values = {"models": {"a": model}}
    assert config_of(Release(values=values)).models == from_mapping(values).models


def test_any_name_and_text_arrive_as_typed():
    name = "org/it's: {{ a }} #1 é\U0001f600"
    model = {"model": "3.10", "args": ["--x", 'a "b"\nc'], "env": {"A": "no"}, "priority": 10**8}
    found = config_of(Release(values={"models": {name: model}}))
    assert found.models == from_data({"models": {name: model}}).models


def test_rays_variables_are_those_of_fma_serve(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "given")
    no_usage_stats = {k: v for k, v in private_environment(tmp_path).items() if "USAGE_STATS" in k}
    release = Release("-f", CHART / "examples/gpu-pool.yaml")
    for group in release.groups:
        expected = no_usage_stats | (fast_path_env(8000) if group == "headgroup" else {})
        assert release.env(group).items() >= expected.items()
    autoscaler_env = release.cluster["autoscalerOptions"]["env"]
    assert {entry["name"]: entry["value"] for entry in autoscaler_env} == no_usage_stats
    [(name, text)] = release.one("ConfigMap", "fma-ray-bootstrap")["data"].items()
    assert text == (tmp_path / name).read_text().strip()


def test_each_secret_goes_only_where_it_is_used():
    release = Release("-f", CHART / "examples/gpu-pool.yaml")
    held = {
        group: sorted(key for key, value in release.env(group).items() if "secretKeyRef" in value)
        for group in release.groups
    }
    assert held == {"headgroup": [], "gateway": [], "gpu": ["HF_TOKEN"]}
    mounts = [g for g in release.groups if any("secret" in v for v in release.pod(g)["volumes"])]
    assert mounts == ["headgroup"]
    tokens = [g for g in release.groups if release.pod(g)["automountServiceAccountToken"]]
    assert tokens == ["headgroup"]
    assert not Release(values=ONE_MODEL).pod("headgroup")["automountServiceAccountToken"]


@pytest.mark.parametrize("insecure", [False, True])
def test_a_gateway_serves_without_a_key_only_if_the_values_say_so(insecure, monkeypatch):
    from actors.app import Arguments, GatewayDeployment

    release = Release(values=ONE_MODEL | {"keys": {"insecure": insecure}})
    monkeypatch.setattr("actors.app.patch_serve_replica", lambda *_: None)
    arguments = Arguments.model_validate(release.serve_config["applications"][0]["args"])
    access = GatewayDeployment(arguments)._access
    assert access.requires_key() != insecure
    assert KeySecret.from_env(release.env("headgroup"))._insecure == insecure
    with pytest.raises(FmaError, match="admin credential is missing"):
        access.check_administration([(b"host", b"10.0.0.1")])


def test_a_gateway_that_takes_its_keys_from_variables_does_not_start_without_one(monkeypatch):
    from actors.app import Arguments, GatewayDeployment

    monkeypatch.setenv("FMA_API_KEY", "\n")  # A Secret made from a blank file gives this.
    monkeypatch.setattr("actors.app.patch_serve_replica", lambda *_: None)
    with pytest.raises(FmaError, match="no FMA_API_KEY"):
        GatewayDeployment(Arguments())


def test_only_a_change_of_models_or_sizes_keeps_the_same_ray_cluster():
    def as_kuberay_compares(values):
        always = {"autoscaling": {"enabled": True}, "gateway": {"replicas": 2}}
        release = Release(values=ONE_MODEL | always | values)
        for name, group in release.groups.items():
            for key in ("replicas", "minReplicas", "maxReplicas"):
                group.pop(key, None)
            release.pod(name).pop("tolerations", None)
        return release.cluster

    first = as_kuberay_compares({})
    for change in (
        {"models": {"b": {"model": "org/b", "gpu": 0.5}}},
        {"workers": {"gpu": {"replicas": 2, "maxReplicas": 3}}, "gateway": {"replicas": 3}},
        {"service": {"type": "NodePort"}, "disruptionBudget": {"enabled": False}},
    ):
        assert as_kuberay_compares(change) == first, change
    for change in (
        {"budgets": {"sleepers_per_gpu": 0}},
        {"request_log": {"max_age": "7d"}},
        {"workers": {"gpu": {"podSpec": {"tolerations": [{"operator": "Exists"}]}}}},
    ):
        assert as_kuberay_compares(change) != first, change


def test_a_worker_can_own_borrow_claim_or_share_its_gpus():
    workers = {
        "owned": {"gpus": 4},
        "borrowed": {"gpus": 4, "borrowed": True},
        "dra": {"gpus": 4, "claimTemplate": "four"},
        "half": {"gpus": "0.5"},  # This is what `--set` gives.
    }
    release = Release(values={"workers": workers, "kubernetes": {"enabled": True}})

    def gpu_settings(name):
        resources = release.pod(name)["containers"][0]["resources"]
        num_gpus = release.groups[name]["rayStartParams"]["num-gpus"]
        return num_gpus, resources["limits"], "claims" in resources

    assert {name: gpu_settings(name) for name in workers} == {
        "owned": ("4", {"memory": "256Gi", "nvidia.com/gpu": "4"}, False),
        "borrowed": ("4", {"memory": "256Gi"}, False),
        "dra": ("4", {"memory": "256Gi"}, True),
        "half": ("1", {"memory": "32Gi"}, False),
    }
    assert [n for n in workers if "FMA_BORROWED_GPUS" in release.env(n)] == ["borrowed"]
    assert [n for n in workers if "NVIDIA_VISIBLE_DEVICES" in release.env(n)] == ["borrowed"]
    asked = release.groups["half"]["template"]["metadata"]["annotations"]["gpu-fraction"]
    assert asked == release.env("half")["FMA_GPU_SHARE"] == "0.5"


def test_monitoring_has_one_target_and_the_files_unchanged():
    release = Release("-f", CHART / "examples/gpu-pool.yaml")
    selector = release.one("PodMonitor")["spec"]["selector"]["matchLabels"]
    labels = {name: g["template"]["metadata"]["labels"] for name, g in release.groups.items()}
    assert [name for name in labels if labels[name].items() >= selector.items()] == ["headgroup"]
    alerts = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert release.one("PrometheusRule")["spec"] == alerts
    [dashboard] = release.one("ConfigMap", "fma-ray-dashboard")["data"].values()
    assert dashboard == (CHART / "files/dashboard.json").read_text()


def test_prometheus_gets_the_admin_key_only_if_the_values_ask_for_the_names_of_keys():
    def key_for(**monitoring):
        release = Release(values=ONE_MODEL | {"monitoring": {"podMonitor": True, **monitoring}})
        [endpoint] = release.one("PodMonitor")["spec"]["podMetricsEndpoints"]
        return endpoint["authorization"]["credentials"]["key"]

    assert (key_for(), key_for(keyNames=True)) == ("api-key", "admin-key")


# For each key, these are values of which the config accepts some and refuses the rest.
FORMS = {
    "models.a.gpu": [0, 0.5, 1, 1.5, 2, -1, "1/3", "50%", "20GiB", "20 gb", "half", "", "20KiB"],
    "models.a.max_wait": [0, 1.5, -1, 10**7, "500ms", "1h30m", "1h 30m", "1d", "soon", ""],
    "models.a.idle_sleep": [0, 5, "5m", "never"],
    "models.a.engine": ["torch", "my.engines:Mine", "sglang", ""],
    "models.a.aliases": ["b", ["b", "c"], ["-b"], [""]],
    "budgets.host_memory": ["70%", "100%", "200GiB", "200", "most"],
    "budgets.sleeper_gpu_memory": ["auto", "10%", "0%", "100%", 0.1, "1GiB"],
    "budgets.disk": ["50%", "0%", "100%", "2TiB", "200", "most"],
    "launchers.gpus": ["all", 0, 0.5, 2, 1.5, "some"],
    "cors_origins": ["*", ["https://a.example", "http://[::1]:3000/"], ["a.example"], []],
    "autoscaling.cooldown": ["1m", "a while"],
}


@pytest.mark.parametrize("key", FORMS)
def test_the_values_schema_accepts_exactly_what_the_config_accepts(key):
    schema = json.loads((CHART / "values.schema.json").read_text()) | {"required": []}
    for form in FORMS[key]:
        section = values = {"models": {"a": {"model": "org/a"}}}
        *path, last = key.split(".")
        for step in path:
            section = section.setdefault(step, {})
        section[last] = form
        try:
            accepted = bool(from_data(Document.parse(yaml.safe_dump(values)).data))
        except ConfigError:
            accepted = False
        assert jsonschema.Draft202012Validator(schema).is_valid(values) == accepted, form
