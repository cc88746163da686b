"""Every way of naming an adapter leads to the `adapters` of its base."""

import asyncio
import json

import pytest

from fma_ray.config import ConfigError, from_arguments, from_data, from_mapping
from fma_ray.config.loader import from_text
from fma_ray.protocol.routing import Target
from testkit.doubles.hub import model_hub


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """Keep the hub's library from calling the real hub, whichever endpoint it is given."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def adapter_config(base):
    return json.dumps({"peft_type": "LORA", "base_model_name_or_path": base})


@pytest.fixture
def adapter(tmp_path):
    """Give a function that writes an adapter's folder beside the config."""

    def write(base, name="sql"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").write_text(adapter_config(base))
        (tmp_path / name / "adapter_model.safetensors").touch()
        return tmp_path / name

    return write


def adapters_of(config):
    return {name: model.adapters for name, model in config.models.items()}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("./sql", "{}/sql"),
        ("sql/", "{}/sql"),
        ("sql/adapter_model.safetensors", "{}/sql"),
        ("~/elsewhere", "~/elsewhere"),
        ("https://huggingface.co/org/sql/tree/v2", "org/sql@v2"),
        ("org/sql@main", "org/sql"),
    ],
)
def test_an_adapter_takes_the_forms_of_a_model(read, adapter, tmp_path, written, meant):
    adapter("org/a")
    config = read(f"models: {{a: {{model: org/a, adapters: {{x: '{written}'}}}}}}")
    assert adapters_of(config.with_absolute_paths(tmp_path)) == {"a": {"x": meant.format(tmp_path)}}


@pytest.mark.parametrize(
    ("base", "declared"),
    [
        ("Org/Base", "hf.co/org/base"),
        ("/trainer/hub/models--org--base/snapshots/abc123", "org/base"),
        ("{}/base/", "./base"),
        ("base", "./link"),
        ("/on/the/workers/", "/on/the/workers"),
    ],
)
def test_an_adapter_given_as_a_model_joins_its_base(read, adapter, tmp_path, base, declared):
    (tmp_path / "base").mkdir()
    (tmp_path / "link").symlink_to("base")
    adapter(base.format(tmp_path))
    config = read(f"models: {{x: ./sql, other: org/other, a: {declared}}}")
    assert adapters_of(config) == {"other": {}, "a": {"x": "./sql"}}
    assert (
        config.models["a"].settings_digest
        == read(f"models: {{a: {declared}}}").models["a"].settings_digest
    )


def test_a_base_that_is_not_declared_comes_along_with_the_adapters_settings(read, adapter):
    adapter("org/base")
    adapter("org/base", name="legal")
    config = read("models: {x: ./sql, y: {model: ./legal, gpu: 0.5, replicas: {max: 2}}}")
    assert adapters_of(config) == {"org/base": {"x": "./sql", "y": "./legal"}}
    assert (config.models["org/base"].gpu, config.models["org/base"].replicas.max) == ("0.5", 2)


def test_its_aliases_and_presets_stay_with_it(read, adapter):
    adapter("org/base")
    names = read(
        "models:\n  a: {model: org/base, gpu: 0.5, presets: {p: {model: x}}}\n"
        "  x: {model: ./sql, gpu: 0.5, aliases: y, presets: {q: {seed: 1}}}"
    ).names()
    assert names["p"] == names["y"] == Target(model="a", adapter="x", preset={})
    assert names["q"] == Target(model="a", adapter="x", preset={"seed": 1})


@pytest.mark.parametrize(
    ("base", "models", "expected"),
    [
        ("org/m", "x: ./sql, a: org/m, b: org/m", "models.x.model: .* served as a, b. List it"),
        ("/gone", "x: ./sql", "of /gone, which is not on this machine"),
        (None, "x: ./sql", "names no base"),
        ("org/m", "x: ./sql, org/m: org/other", "that name cannot be given to its base"),
        ("org/m", "a: org/m, x: {model: ./sql, gpu: 0.5}", "models.x.gpu: differs from that of a"),
        ("org/m", "x: {model: ./sql, adapters: {y: ./y}}", "models.x.adapters: cannot be set"),
    ],
)
def test_what_cannot_join_is_refused_with_the_reason(read, adapter, base, models, expected):
    adapter(base)
    with pytest.raises(ConfigError, match=f"c.yaml:1: .*{expected}"):
        read(f"models: {{{models}}}")


def test_a_folder_with_whole_weights_too_is_a_model(read, adapter):
    folder = adapter("org/base")
    (folder / "config.json").touch()
    assert list(read("models: {x: ./sql}").models) == ["org/base"]
    (folder / "model.safetensors").touch()
    assert list(read("models: {x: ./sql}").models) == ["x"]


def test_every_way_of_giving_a_config_joins_alike(adapter):
    folder = str(adapter("org/base"))
    given = {"models": {folder: folder}}
    configs = [
        from_arguments([folder]).config,
        from_mapping(given),
        from_data(given),
        from_text(json.dumps(given)),
    ]
    assert [adapters_of(config) for config in configs] == [{"org/base": {folder: folder}}] * 4


def test_an_adapters_own_config_is_not_taken_for_a_config_file(adapter):
    file = adapter("org/base") / "adapter_config.json"
    assert list(from_arguments([str(file)]).config.models) == ["org/base"]


async def test_the_hub_is_asked_only_if_wanted_and_only_once_for_an_adapter(tmp_path, monkeypatch):
    async def models_of(model, **options):
        given = {"models": {"x": model}}
        return adapters_of(await asyncio.to_thread(from_mapping, given, **options))

    async with model_hub(tmp_path / "cache") as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        files = {"adapter_config.json": adapter_config("org/base").encode()}
        commit = hub.push_files("org/sql", files)
        hub.push("org/whole", "weights")
        assert await models_of("org/sql") == {"x": {}}
        for model in ("org/whole", "org/unknown"):
            assert await models_of(model, ask_hub=True) == {"x": {}}
        assert await models_of("org/sql", ask_hub=True) == {"org/base": {"x": "org/sql"}}
    # The hub has stopped.
    assert await models_of("org/sql", ask_hub=True) == {"org/base": {"x": "org/sql"}}
    assert await models_of(f"org/sql@{commit}") == {"org/base": {"x": f"org/sql@{commit}"}}
    assert await models_of("org/whole", ask_hub=True) == {"x": {}}


@pytest.mark.parametrize(
    ("own_env", "gets_a_token"),
    [
        ({}, True),
        ({"HF_TOKEN": "hush", "HF_ENDPOINT": "{}"}, True),
        ({"HF_TOKEN": ""}, False),
        ({"HF_ENDPOINT": "{}"}, False),
    ],
)
async def test_a_model_with_its_own_hub_or_token_is_not_looked_up_with_the_servers_token(
    tmp_path, monkeypatch, own_env, gets_a_token
):
    async with model_hub(tmp_path / "cache") as hub:
        for name, value in (hub.env | {"HF_TOKEN": "hush"}).items():
            monkeypatch.setenv(name, value)
        hub.push_files("org/sql", {"adapter_config.json": adapter_config("org/base").encode()})
        hub.tokens["org/sql"] = "hush"
        env = {name: value.format(hub.url) for name, value in own_env.items()}
        given = {"models": {"x": {"model": "org/sql", "env": env}}}
        config = await asyncio.to_thread(from_mapping, given, ask_hub=True)
    assert ("org/base" in config.models) == gets_a_token


def test_the_adapters_of_the_flag_get_only_names_that_are_free_or_their_bases(read):
    config = read(
        "models:\n  a:\n    model: m\n    aliases: own\n    args: |\n"
        """      --lora-modules x=./x own=./y b=./z '{"name": "j", "path": "./j"}'\n  b: m"""
    )
    assert config.names() == {
        "a": Target(model="a"),
        "b": Target(model="b"),
        **{name: Target(model="a", adapter=name, from_flag=True) for name in ("x", "own", "j")},
    }
