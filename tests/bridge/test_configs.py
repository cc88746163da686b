"""InferenceServerConfigs and LauncherConfigs become models, or errors that name the field."""

import pytest

from k8s_bridge import names
from k8s_bridge.rules import configs


def parse(**server):
    config = {"metadata": {"name": "a"}, "spec": {"modelServerConfig": {"port": 8005, **server}}}
    return configs.parse(config, {}, "auto", ())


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
