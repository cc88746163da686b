"""InferenceServerConfigs and LauncherConfigs become models, or errors that name the field."""

import pytest
import yaml

from fma_ray.config import ModelConfig
from fma_ray.config.names import targets
from fma_ray.config.shares import parse_share
from fma_ray.engines.driver_registry import COMMAND, LLAMA_CPP, VLLM
from fma_ray.protocol.routing import Target
from k8s_bridge import names
from k8s_bridge.rules import configs, model_keys
from testkit.control_plane import MANIFESTS
from tests.docs.pages import code_blocks, code_spans


def parse(keys="", **server):
    metadata = {"name": "a", "annotations": {names.MODEL_CONFIG: keys}}
    config = {"metadata": metadata, "spec": {"modelServerConfig": {"port": 8005, **server}}}
    return configs.parse(config, {}, "auto", ())


def parse_launcher(env, pod=None, **container):
    entries = [{"name": name, "value": value} for name, value in env.items()]
    containers = [{"name": names.CONTAINER, "env": entries, **container}]
    containers.append({"name": "state-change-reflector", "image": "theirs"})
    template = {"spec": {"containers": containers, **(pod or {})}}
    return configs.parse_launcher_config({"spec": {"podTemplate": template}})


@pytest.mark.parametrize(
    ("options", "aliases", "args"),
    [
        ("--model org/m --enable-sleep-mode", ["org/m"], []),
        ('--model org/m --x {"a":"b"}', ["org/m"], ["--x", '{"a":"b"}']),
        ('--model org/m --x {"a": "b c"}', ["org/m"], ["--x", '{"a": "b c"}']),
        ("--model org/m --x it's\\d ${A}", ["org/m"], ["--x", "it's\\d", "${A}"]),
        ("vllm serve org/m \\ \r\n# -tp 2\n--seed 1 # 2", ["org/m"], ["--seed", "1"]),
        ("org/m --port 8005 --host=0.0.0.0 -tp 2", ["org/m"], ["-tp", "2"]),
        ("--served_model_name x y --model=org/m \\\n --seed -1", ["x", "y"], ["--seed", "-1"]),
        (
            "--model org/m --chat-template '; rm $HOME'",
            ["org/m"],
            ["--chat-template", "; rm $HOME"],
        ),
    ],
)
def test_options_are_split_into_the_model_its_names_and_arguments(options, aliases, args):
    model = parse(options=options, env_vars={"VLLM_SERVER_DEV_MODE": "1", "A": "b"}).model
    assert (model.model, model.aliases, model.args) == ("org/m", aliases, args)
    assert model.env == {"A": "b"}


@pytest.mark.parametrize(
    ("server", "error"),
    [
        ({"options": ""}, "options: should name one model"),
        ({"options": "--model m --port 9"}, "options: cannot hold --port"),
        ({"options": "--model m --api_key=x"}, "options: cannot hold --api-key"),
        ({"options": "--model m --middlew x"}, "options: cannot hold --middlew"),
        ({"labels": {"a..b/c": "x"}}, "labels: 'a..b/c' is not a valid key"),
        ({"options": "--model 'm"}, "options: No closing quotation"),
        ({"options": "--model m --nnodes 2"}, "options: cannot hold --nnodes"),
        ({"options": "--model m --seed 1 x"}, "options: 'x' is a stray word"),
        ({"options": "--model m -tp 0"}, "options: should give each parallel size"),
        ({"env_vars": {"VLLM_SERVER_DEV_MODE": "0"}}, "env_vars.VLLM_SERVER_DEV_MODE: is set by"),
        ({"env_vars": {"A=B": "1"}}, "env_vars.A=B: should be a variable's name"),
        ({"labels": {names.DUAL: "x"}}, f"labels: the prefix of {names.DUAL} is reserved"),
        ({"annotations": {"kubernetes.io/x": "x"}}, "annotations: the prefix of kubernetes.io/x"),
        ({"labels": {"a b": "x"}}, "labels: 'a b' is not a valid key"),
        ({"labels": {"a": "org/m"}}, "labels.a: 'org/m' is not a valid value"),
    ],
)
def test_a_config_that_is_invalid_names_the_field(server, error):
    parsed = parse(**{"options": "--model m", **server})
    assert parsed.model is None
    [line] = parsed.errors
    assert line.startswith(error)


@pytest.mark.parametrize("change", [{"port": 1}, {"labels": {"a": "b"}}, {"env_vars": {"A": "b"}}])
def test_any_change_to_the_server_config_makes_a_new_revision(change):
    assert (
        parse(options="m").model.settings_digest
        != parse(options="m", **change).model.settings_digest
    )


@pytest.mark.parametrize("env", [True, [1], [{"name": {"a": 1}}], [{"value": None}]])
def test_a_pod_template_of_any_shape_is_parsed_without_raising(env):
    for containers in (1, [2], [{"name": names.CONTAINER, "env": env}]):
        template = {"metadata": {"labels": 3}, "spec": {"containers": containers}}
        assert configs.parse_launcher_config({"spec": {"podTemplate": template}}).labels == {}


def test_a_launcher_config_as_llm_d_writes_it_has_no_errors_and_keeps_the_workers_cache():
    caches = {"HF_HOME": "/tmp", "VLLM_CACHE_ROOT": "/tmp/", "XDG_CACHE_HOME": "/tmp/cache"}
    parsed = parse_launcher(
        caches | {"TRITON_CACHE_DIR": "/tmp"},
        pod={"serviceAccountName": "launcher", "runtimeClassName": "nvidia"},
        image="theirs",
        imagePullPolicy="Always",
        command=["/app/launcher.py"],
        resources={},  # Kubernetes' Go client writes this.
    )
    assert (parsed.errors, parsed.env) == ([], {"TRITON_CACHE_DIR": "/tmp"})


def test_a_cache_on_a_volume_is_kept_and_the_status_asks_for_that_volume():
    env = {"HF_HOME": "/tmpfs/models"}
    parsed = parse_launcher(env, pod={"volumes": [{"name": "m"}]}, volumeMounts=[{"name": "m"}])
    assert parsed.env == env
    [error] = parsed.errors
    assert "podTemplate: spec.volumes, inference-server's volumeMounts. Engines run" in error


@pytest.mark.parametrize(
    "modules",
    [
        "--lora-modules sql=/lora/sql law=org/law",
        '--lora-modules {"name":"sql","path":"/lora/sql"} {"name":"law","path":"org/law"}',
        """--lora_modules '{"name": "sql", "path": "/lora/sql"}' \\\n law=org/law""",
    ],
)
def test_the_adapters_in_vllms_flags_are_names_of_the_model(modules):
    model = parse(options=f"--model org/m --enable-lora {modules} --max-loras 2").model
    assert targets({"a": model}) == {
        **dict.fromkeys(("a", "org/m"), Target(model="a")),
        **{name: Target(model="a", adapter=name, from_flag=True) for name in ("sql", "law")},
    }


def test_the_annotation_is_read_as_a_model_in_a_config_file_is():
    keys = """
        adapters: {sql: /lora/sql}
        presets:
          exact: {model: sql, temperature: 0, user: "7", chat_template_kwargs: {think: false}}
        start_timeout: 20m
    """
    model = parse(keys, options="--model org/m").model
    assert (model.adapters, model.start_timeout) == ({"sql": "/lora/sql"}, 1200)
    assert model.presets["exact"] == {
        "model": "sql",
        "temperature": 0,
        "user": "7",
        "chat_template_kwargs": {"think": False},
    }
    assert model.settings_digest == parse(options="--model org/m").model.settings_digest


@pytest.mark.parametrize(
    ("keys", "options", "driver", "args"),
    [
        ("", "--model org/m-GGUF -c 512 -ngl 9 --enable-sleep-mode", LLAMA_CPP, "-c 512 -ngl 9"),
        ("engine: vllm", "--model org/m-GGUF --seed 1", VLLM, "--seed 1"),
        ("command: serve --port ${PORT}", "--config c --data 2", COMMAND, "--config c --data 2"),
        ('{"command": ["serve", "${MODEL}", "${PORT}"]}', "--model org/m", COMMAND, ""),
    ],
)
def test_the_options_are_the_flags_of_whichever_server_runs(keys, options, driver, args):
    model = parse(keys, options=options).model
    assert (model.driver, model.args) == (driver, args.split())


@pytest.mark.parametrize(
    ("keys", "flags", "share"),
    [("gpu: 20GiB", "", "20GiB"), ("gpu: auto", "", "1"), ("gpu: auto", "-tp 2", "2")],
)
def test_a_share_is_never_planned_because_pods_choose_the_gpus(keys, flags, share):
    model = parse(keys, options=f"--model m {flags}").model
    assert (model.share, model.has_auto_share) == (parse_share(share), False)


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ("- a", "should be a mapping"),
        ("gpu: 1\ngpu: 2", "line 2: gpu: repeats the key"),
        ("# Keys\n---\ngpu: 1\ngpu: 2", "line 4: gpu: repeats the key"),
        ("a: [", "line 1: not valid YAML"),
        ("adaptors: {}", "'adaptors' is an unknown key. Valid keys: engine, command,"),
        (r'use_model_name: "\ud800"', "has an escape for half of a surrogate pair"),
        ("port: 1", "'port' is an unknown key"),
        ("args: --seed 1", "cannot hold args. Write the flags in options"),
        ("gpu: most", "gpu: should be auto, a fraction"),
        ("engine: [a]", "engine: should be"),
        ("command: serve", "command: should hold ${PORT}"),
        ("command: serve ${PORT} | tee", "command: holds '|'"),
        ("command: serve ${PORT} ${FMA_ADMIN_KEY}", "command: the variable FMA_ADMIN_KEY is not"),
        ("presets: {p: {stream: true}}", "presets.p.stream:"),
        ("presets: {p: {model: other}}", "presets.p.model: should be one of the adapters of a"),
        ("adapters: {m: /lora}", "adapters.m: is already a name of the model 'a'"),
    ],
)
def test_a_mistake_in_the_annotation_names_its_key(keys, error, monkeypatch):
    monkeypatch.setenv("FMA_ADMIN_KEY", "secret")
    [line] = parse(keys, options="--model m").errors
    assert line.startswith(f"{names.MODEL_CONFIG}: {error}")


def test_the_manuals_configs_are_valid_and_it_names_each_key_that_is_refused():
    page = "docs/server-configs.md"
    parsed = [
        configs.parse(yaml.safe_load(block), {}, "auto", ())
        for block in code_blocks(page, "yaml kubernetes")
    ]
    assert [each.errors for each in parsed] == [[], []]
    assert ModelConfig.model_fields.keys() - model_keys.KEYS <= set(code_spans(page))


def test_the_example_for_kai_is_of_a_kind_that_kai_does_not_preempt():
    _, requesters = yaml.safe_load_all((MANIFESTS / "requester-kai.yaml").read_text())
    assert requesters["kind"] == "Deployment"
