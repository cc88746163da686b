"""`args` that were pasted from a shell or a manifest are understood, or the error says why not."""

import json
import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fma_ray.config import Config, ConfigError, from_data, from_mapping, shell_words
from fma_ray.engines.vllm import flag_table
from testkit.vllm_scripts import run_in_vllm
from tests.test_parsers import seeded

JSON = '{"temperature": 0.1, "stop": ["a # b", "it\'s"]}'
EXPECTED_ARGS = ["--max-model-len", "256", "--enforce-eager"]


def config_text(args, other_keys=""):
    """Return a config whose one model has `args` as its YAML text, indented to fit."""
    return f"models:\n  a:\n    model: org/m\n{other_keys}    args: " + args.replace(
        "\n", "\n      "
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "args",
    [
        "|\n--max-model-len 256\n# --max-model-len 128\n# -tp 2\n--enforce-eager",
        "|\n--max-model-len 256  # it's enough, --port 1\n--enforce-eager #--nnodes 2",
        "|\n--max-model-len 256 \\\n  # --max-model-len 128 \\\n  --enforce-eager \\",
        "|\n--max-model-len 256 \\  \n--enforce-eager",
        "|\n--max-model-len 256\\\n--enforce-eager",
        "|\n--max-model-len 256 \\ # short\n--enforce-eager\n# --seed ${NOT_SET}",
        ">\n--max-model-len 256\n# --max-model-len 128\n--enforce-eager",
        ">-\n--max-model-len # not 128\n256 # short\n--enforce-eager",
        ">\n--max-model-len 256 \\\n--enforce-eager",
        "--max-model-len 256 \\\n--enforce-eager",
        "--max-model-len 256\\\n--enforce-eager # --seed 1",
        '"--max-model-len 256\n# --max-model-len 128\n--enforce-eager"',
        "|\nvllm serve org/m \\\n  --max-model-len 256 --enforce-eager",
        "[vllm, serve, org/m, --max-model-len, 256, --enforce-eager]",
        "\n- --max-model-len 256 \\\n# - --seed 1\n- '# --seed 2'\n- ' --enforce-eager '",
        "[--max-model-len 256 --enforce-eager]",
    ],
)
def test_comments_and_continued_lines_are_as_in_a_shell(read, args, newline):
    model = read(config_text(args).replace("\n", newline)).models["a"]
    assert (model.args, model.share.devices) == (EXPECTED_ARGS, 1)


@pytest.mark.parametrize(
    "args",
    [
        f"|\n--override-generation-config {JSON} --seed 1",
        f"|\n--override-generation-config {shlex.quote(JSON)} --seed 1",
        f"|\n--override-generation-config {json.dumps(JSON)} --seed 1",
        f"|\n--override-generation-config={JSON} --seed 1",
        f"|\n--override-generation-config {json.dumps(json.loads(JSON), indent=2)}\n--seed 1",
        json.dumps([f"--override-generation-config {JSON}", "--seed 1"]),
        json.dumps([f"--override-generation-config={JSON} --seed=1"]),
        json.dumps([f"--override-generation-config={shlex.quote(JSON)}", "--seed=1"]),
        json.dumps(["--override-generation-config", JSON, "--seed", 1]),
        f"[--override-generation-config, {JSON}, --seed, 1]",
        f"\n- --override-generation-config\n- {JSON}  # comment\n- --seed 1",
    ],
)
def test_json_arrives_whole(read, args):
    words = []
    for word in read(config_text(args)).models["a"].args:
        words += word.split("=", 1) if word.startswith("--") else [word]
    flag, value, *rest = words
    assert (flag, rest) == ("--override-generation-config", ["--seed", "1"])
    assert json.loads(value) == json.loads(JSON)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ('\n- --hf-overrides {"a": 1}  # comment\n# more\n- -O3', '--hf-overrides|{"a": 1}|-O3'),
        ("|\n--chat-template a#b --response-role '# x'", "--chat-template|a#b|--response-role|# x"),
        ('|\n--allowed-origins ["a", "b"]', '--allowed-origins|["a", "b"]'),
        ("[--chat-template, '{# a #} b', --seed, -1]", "--chat-template|{# a #} b|--seed|-1"),
        ("--lora-modules a=./a b=./b --hf-token", "--lora-modules|a=./a|b=./b|--hf-token"),
        ("-cc.mode 0 -O 2 --no-enable-lora", "-cc.mode|0|-O|2|--no-enable-lora"),
        ("--of-a-later-release a b", "--of-a-later-release|a|b"),
        ("-n 1 --distributed-executor-backend mp", "-n|1|--distributed-executor-backend|mp"),
    ],
)
def test_unusual_values_are_not_split_or_refused(read, args, expected):
    assert read(config_text(args)).models["a"].args == expected.split("|")


@pytest.mark.parametrize(
    "args", ["[-tp 2]", "[-tp=2 -O3]", "--tensor-parallel 2", "[--tensor_parallel_size=2 -O3]"]
)
def test_each_spelling_of_a_parallel_size_counts(read, args):
    assert read(config_text(args)).models["a"].share.devices == 2


def test_a_mapping_may_hold_numbers_and_json_as_python_values():
    model = {"model": "m", "args": ["--seed", 1, "--hf-overrides", {"a": True}]}
    found = from_mapping({"models": {"a": model}}).models["a"].args
    assert found == ["--seed", "1", "--hf-overrides", '{"a": true}']


def test_a_comment_that_a_program_has_wrapped_stays_a_comment(read):
    args = f"--max-model-len 256\n# {'a long comment ' * 20}\n--enforce-eager\n"
    text = yaml.safe_dump({"models": {"a": {"model": "m", "args": args}}})
    assert read(text).models["a"].args == EXPECTED_ARGS


# Each `args`, with a piece of text that its error must contain.
MISTAKES = {
    "--max-model-len 256 stray": "'stray' is a stray word: --max-model-len takes one value",
    "--max_model_len=256 stray": "'stray' is a stray word",
    "--max-model-l 256 stray": "'stray' is a stray word",
    "--lora-modules=a b": "'b' is a stray word",
    "[--enforce-eager, stray]": "'stray' is a stray word: --enforce-eager takes no value",
    "--enable-prefix-caching false": "Write it alone to turn it on, or leave it out",
    "--no-enable-prefix-caching=true": "takes no value",
    "-O3 stray": "'stray' is a stray word",
    "max-model-len 256": "'max-model-len' is not a flag",
    "vllm serve org/other --seed 1": "put the model in `model`",
    "--max-model-len --enforce-eager": "--max-model-len needs a value",
    "\n- --max-model-len: 256": "'--max-model-len:' is not a flag's name",
    "{max-model-len: 256}": "should be flags, in a string or a list",
    "\u2013max-model-len 256": "typographic dash",
    "--seed 1 \u2014enforce-eager": "typographic dash",
    '|\n--hf-overrides \u2018{"a": 1}\u2019': "curly quotes",
    "|\n--hf-overrides {\u201ca\u201d: 1}": "curly quotes",
    "--dtype \u201chalf\u201d": "curly quotes",
    "|\n--hf-overrides {'a': True}": "--hf-overrides is not valid JSON",
    "[--hf-overrides, {a: 1}]": "--hf-overrides is not valid JSON",
    "--download-dir $HOME/x": "write ${HOME}",
    '--hf-overrides {"a": 1}': "write `args: |`",
    '[--hf-overrides {"a": 1}]': "write `args: |`",
    "--seed 1\n# --seed 2\n--enforce-eager": "write `args: |`",
    "--config vllm.yaml": "Write that file's keys as flags",
    "--served-model-name b": "Write further names in `aliases`",
    "-asc 2": "cannot hold --api-server-count",
}


@pytest.mark.parametrize("args", MISTAKES)
def test_a_mistake_is_named(refusal, args):
    assert MISTAKES[args] in refusal(config_text(args))


@pytest.mark.parametrize("args", ["--hf-token hunter 22", "--hf-token hunter22 --seed 'x"])
def test_an_error_does_not_repeat_a_token(refusal, args):
    assert not {"hunter", "22"} & set(refusal(config_text(args)).replace("'", " ").split())


@pytest.mark.parametrize(
    "args",
    [
        "--nnodes 2",
        "--nnode=2",
        "-n 2",
        "-n2",
        "--node_rank 1",
        "--distributed-executor-backend ray",
        "--distributed_executor_backend=external_launcher",
        "--distributed-executor-backend vllm.v1.executor.ray_executor.RayDistributedExecutor",
        "-dp 2 -dpb ray",
        "-dp 4 --data-parallel-size-local 2",
        "-dp 2 --data-parallel-rank 1",
        "-dp 2 --data-parallel-address 192.0.2.1",
        "--enable-elastic-ep",
    ],
)
def test_flags_that_would_use_uncounted_gpus_are_refused(refusal, args):
    assert "GPUs that fma-ray does not count" in refusal(config_text(args))
    with pytest.raises(ConfigError, match="does not count"):
        from_data({"models": {"a": {"model": "m", "args": args}}})


def test_a_custom_engines_arguments_are_not_checked_as_vllms(read):
    found = read(config_text("run --nnodes 2 x {a} # no", "    engine: my.engines:Mine\n"))
    assert found.models["a"].args == ["run", "--nnodes", "2", "x", "{a}"]


def test_a_stored_config_skips_the_checks_and_the_expansion_that_a_file_gets():
    args = ["#", "--nnodes", "2", "-tp 2", "{temperature:", "0.1}", "${A}", "--tensor-par", "2"]
    model = {"model": "llama3:8b", "args": args, "env": {"A": "${A}", "B": "$HOME"}}
    stored = Config.model_validate_json(json.dumps({"models": {"a": model}}))
    assert stored.models["a"].model_dump(include=set(model)) == model


@seeded
@given(st.lists(st.text("ab-=#'\"\\ {}[]:,$", max_size=8), max_size=4))
def test_what_is_quoted_for_a_shell_reads_back(words):
    assert shell_words.split(shlex.join(words)) == words


LIST_VLLM_FLAGS = """
import json
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

actions = make_arg_parser(FlexibleArgumentParser())._actions
print(json.dumps([(a.option_strings, a.nargs) for a in actions if a.option_strings]))
"""


@pytest.mark.slow
def test_the_table_of_flags_is_that_of_vllms_own_parser():
    counts_by_nargs = {0: (0, 0), "?": (0, 1), None: (1, 1), "+": (1, float("inf"))}
    value_counts = {}
    long_names = {}
    for names, nargs in run_in_vllm(LIST_VLLM_FLAGS):
        long_name = next(name for name in names if name.startswith("--"))
        for name in names:
            if name == long_name or name in flag_table.VALUE_COUNTS:
                value_counts[name] = counts_by_nargs[nargs]
            if not name.startswith("--"):
                long_names[name] = long_name
    assert value_counts == flag_table.VALUE_COUNTS
    assert long_names == flag_table.LONG_NAMES
