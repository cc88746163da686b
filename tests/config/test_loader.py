"""A config file is read as its writer meant it, or each mistake is named with its line."""

import codecs
import re

import pytest

from fma_ray.config import Config, ConfigError, from_arguments, load
from testkit.processes import ROOT

MODEL = "models:\n  a:\n    model: m\n"
# Each config, with the pieces of text that its error must contain.
MISTAKES = {
    MODEL + "    prelod: true": ["c.yaml:4: models.a.prelod", "Did you mean preload?", "aliases"],
    MODEL + "budget: {}": ["c.yaml:4: budget", "budgets, launchers, engines"],
    MODEL + "    ttl: 300": ["c.yaml:4: models.a.ttl", "Write idle_sleep"],
    MODEL + "    keep_alive: 5m": ["`idle_sleep: 5m`"],
    MODEL + "    cmd: vllm serve m": ["Write it as `command`"],
    MODEL + "    max_model_len: 8": ["Write `args: --max-model-len VALUE`"],
    MODEL + "    trust-remote-code: true": ["Write `args: --trust-remote-code`"],
    MODEL + "    port: 8001": ["Give the address to `fma serve`"],
    MODEL + "    idleSleep: 5m": ["Did you mean idle_sleep?"],
    MODEL + "    idle_sleep: 0": ["such as 5m, or never"],
    MODEL + "healthCheckTimeout: 60": ["Write start_timeout in the model"],
    "model_list: []": ["Write `models:`"],
    MODEL + "    model: n": ["c.yaml:4: models.a.model", "repeats the key on line 3"],
    MODEL + "  a: other": ["c.yaml:4: models.a", "repeats the key on line 2"],
    MODEL + "    engine: vlm": ["c.yaml:4: models.a.engine", "auto, vllm, torch", "'vlm'"],
    MODEL + "    preload: maybe": ["c.yaml:4", "true or false"],
    MODEL + "    drain_timeout: 2 weeks": ["c.yaml:4", "30s, 5m"],
    MODEL + "    start_timeout: 0": ["c.yaml:4", "greater than 0"],
    MODEL + "    args: --chat-template 'x": ["c.yaml:4: models.a.args", "No closing quotation"],
    MODEL + "    args: --port=1 --api_key k": ["c.yaml:4", "--api-key, --port"],
    MODEL + "    args: --gpu-memory-utilization 90": ["c.yaml:4", "at most 1"],
    MODEL + "    env:\n      CUDA_VISIBLE_DEVICES: 1": ["c.yaml:5", "set by fma-ray"],
    MODEL + "    aliases:\n    - x\n    - b\n  b: n": ["c.yaml:6: models.a.aliases[1]", "'b'"],
    MODEL + "    adapters:\n      a: ./x": ["c.yaml:5: models.a.adapters.a", "a name of the model"],
    MODEL + "    adapters: {x: ./x}\n    presets: {x: {}}": ["c.yaml:5", "already an adapter"],
    MODEL + "    presets: {x: {}}\n  b: {model: n, aliases: x}": ["c.yaml:5", "already a preset"],
    MODEL + "    adapters: [./x]": ["c.yaml:4: models.a.adapters", "`name: value` lines"],
    MODEL + "    adapters: {x: s3://b/x}": ["models.a.adapters.x", "object store"],
    MODEL + "    lora: ./x": ["Write `adapters: {NAME: ./folder}`"],
    MODEL + "    temperature: 0": ["`presets: {NAME: {temperature: 0}}`"],
    MODEL + "  --help: m": ["c.yaml:4", "not start with a dash"],
    MODEL + "  b:": ["c.yaml:4: models.b", "a hub name, a directory or a mapping"],
    MODEL + "  b: {args: x}": ["c.yaml:4: models.b.model: is required"],
    MODEL + "launchers: {gpus: 1.5}": ["c.yaml:4: launchers.gpus", "a fraction of one"],
    MODEL + "launchers:\n  per_node: 2": ["c.yaml:5: launchers.per_node", "give gpus a number"],
    MODEL + "budgets: {sleeper_gpu_memory: 10}": ["c.yaml:4", "such as 10%"],
    MODEL + "budgets: {sleepers_per_gpu: -1}": ["c.yaml:4", "greater than or equal to 0"],
    MODEL + "engines: {vllm: {pyton: x}}": ["c.yaml:4", "Did you mean python?"],
    "models:\n\ta: m": ["c.yaml:2: not valid YAML", "not tabs"],
    MODEL + "    args: --len\xa08": ["c.yaml:4", "no-break space"],
    MODEL + "    preload:": ["c.yaml:4: models.a.preload: has no value"],
    "models: [a, b]": ["c.yaml:1: models", "mapping"],
    "models: {}": ["c.yaml:1: models: should not be empty"],
    "": ["c.yaml:1: models: is required"],
    "- a": ["the file: should be a mapping with the keys models"],
    "models: &a {a: *a}": ["too large"],
    "[" * 5000: ["nested too deeply"],
    "models:\n  a: \x01": ["c.yaml:2", "control character"],
    b"models:\n  caf\xe9: m": ["c.yaml:2", "UTF-8"],
}


@pytest.mark.parametrize("text", MISTAKES, ids=lambda text: MISTAKES[text][-1])
def test_a_mistake_is_named_with_its_line_and_what_is_valid(refusal, text):
    message = refusal(text)
    for expected in MISTAKES[text]:
        assert expected in message


def test_every_mistake_is_reported_at_once_in_the_order_of_the_file(read):
    with pytest.raises(ConfigError, match=r"(?s):1: budgets.x.*:5: models.a.preload"):
        read("budgets: {x: 1}\n" + MODEL + "    preload: 7")


def test_an_error_does_not_repeat_a_variables_value(refusal):
    assert "secret" not in refusal(MODEL + '    env: {HF_TOKEN: "secret\\0"}')


def test_yaml_aliases_that_expand_to_billions_are_refused(read):
    levels = [f"l{i}: &l{i} [{', '.join([f'*l{i - 1}'] * 9)}]" for i in range(1, 12)]
    with pytest.raises(ConfigError, match="too large"):
        read("l0: &l0 x\n" + "\n".join(levels))


def test_scalars_stay_as_they_were_typed(read):
    config = read("models:\n  3.10: m\n  no:\n    model: m\n    env: {A: no, B: 010, C: 1.50}")
    assert list(config.models) == ["3.10", "no"]
    assert config.models["no"].env == {"A": "no", "B": "010", "C": "1.50"}


@pytest.mark.parametrize(
    "args",
    [
        "--len 8 --stop 'a b'",
        "[--len, 8, --stop, a b]",
        "[--len 8, --stop 'a b']",
        "|\n      --len 8 \\\n      --stop 'a b'",
    ],
)
def test_args_may_be_a_string_or_a_list(read, args):
    assert read(f"{MODEL}    args: {args}").models["a"].args == ["--len", "8", "--stop", "a b"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("500ms", 0.5), ("1.5m", 90), ("1h 30m", 5400), ("0", 0), ("never", None)],
)
def test_a_duration_may_have_units(read, text, seconds):
    assert read(f"{MODEL}    drain_timeout: {text}").models["a"].drain_timeout == seconds


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text + "budgets:\n#  sleepers_per_gpu: 2\n",
    ],
)
def test_encodings_line_ends_and_emptied_sections_change_nothing(read, save):
    assert read(save(MODEL)) == read(MODEL)


def test_merged_keys_may_be_overridden(read):
    config = read("models:\n  a: &a {model: m, preload: true}\n  b: {<<: *a, model: n}")
    assert (config.models["b"].model, config.models["b"].preload) == ("n", True)


def test_models_may_be_named_in_place_of_a_file():
    config = from_arguments(["org/a", "./b"]).config
    assert list(config.names()) == ["org/a", "./b"]


def test_a_missing_file_is_not_taken_for_a_model():
    with pytest.raises(ConfigError, match=r"nothing\.yaml: No such file"):
        from_arguments(["nothing.yaml"])


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name
)
def test_each_example_loads_and_is_unchanged_by_being_sent_to_the_cluster(path):
    config = load(path)
    assert Config.model_validate(config.model_dump()) == config


# The text that must come before a key of these sections. Any other section needs only its name.
SECTIONS = {
    "models": "models:\n  a:\n    model: m\n    ",
    "engines": "models: {a: m}\nengines:\n  vllm:\n    ",
    "kubernetes": "kubernetes:\n  namespace: n\n  provider_image: i\n  ",
}


def documented_defaults():
    """Yield each default in the docs' tables, as the text before its key and as its own line."""
    page = (ROOT / "docs/configuration.md").read_text()
    for section, text in re.findall(r"(?ms)^## `(\w+)`(.*?)(?=^## |\Z)", page):
        for key, default in re.findall(r"(?m)^\| `(\w+)` \| `([^`]+)` \|", text):
            yield SECTIONS.get(section, f"models: {{a: m}}\n{section}:\n  "), f"{key}: {default}"


def test_each_default_that_the_docs_show_may_be_written_out_and_changes_nothing(read):
    def meaning(config):
        shares = {name: model.share for name, model in config.models.items()}
        return config.model_dump(exclude={"models": {"a": {"gpu"}}}), shares

    defaults = list(documented_defaults())
    assert "idle_sleep: never" in [line for _, line in defaults]
    for section, line in defaults:
        assert meaning(read(section + line)) == meaning(read(section)), line
