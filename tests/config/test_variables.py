"""`${NAME}` is expanded once, by the command that reads the config. No error shows its value."""

import pytest

from fma_ray.config import ConfigError, from_data, from_mapping
from fma_ray.config.loader import from_text

SECRET = "s3cr3t ${OTHER} 'x # y"
ENVIRONMENT = {
    "TOKEN": SECRET,
    "DIR": "/my models",
    "EMPTY": "",
    "N": "2",
    "FLAGS": "-tp 2 -O3",
    "WORD": "s3cr3t",
    "WORDS": "--seed 1 s3cr3t",
}
MODEL = "models:\n  a:\n    model: m\n    "


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("UNSET", raising=False)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${TOKEN}", SECRET),
        ("a${N}b${N}", "a2b2"),
        ("${EMPTY}", ""),
        ("${N:-3}", "2"),
        ("${UNSET:-a b}", "a b"),
        ("${EMPTY:-a}", "a"),
        ("${UNSET:-${N}}", "2"),
        ('${UNSET:-{"a":1}}', '{"a":1}'),
        ("$${TOKEN}", "${TOKEN}"),
        ("a%2Fb%20 %(NAME)s", "a%2Fb%20 %(NAME)s"),
        ("$$ORIGIN/lib", "$ORIGIN/lib"),
        ("pa$$word$X 5$ $ecret", "pa$$word$X 5$ $ecret"),
    ],
)
def test_a_value_is_expanded_alike_in_a_file_and_in_a_mapping(read, written, value):
    config = read(f"{MODEL}env:\n      A: {written}")
    assert config.models["a"].env == {"A": value}
    assert from_mapping({"models": {"a": {"model": "m", "env": {"A": written}}}}) == config


def test_every_string_is_expanded(read):
    config = read(
        "models:\n  m${N}: ${DIR}/small\n  b:\n    model: m\n    gpu: ${N}\n"
        "    preload: ${UNSET:-true}\n    aliases: ['b${N}']\n"
        "engines:\n  vllm:\n    python: ${DIR}/python"
    )
    b = config.models["b"]
    assert (config.models["m2"].model, b.gpu, b.preload) == ("/my models/small", "2", True)
    assert (b.aliases, config.engines.vllm.python) == (["b2"], "/my models/python")


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("--hf-token ${TOKEN} --seed=${N}", ["--hf-token", SECRET, "--seed=2"]),
        ("['--hf-token', '${TOKEN}']", ["--hf-token", SECRET]),
        ("--download-dir '${DIR}'/x", ["--download-dir", "/my models/x"]),
        ("${FLAGS} ${EMPTY} ${UNSET:---seed 1}", ["-tp", "2", "-O3", "--seed", "1"]),
        ("['${FLAGS}', '${UNSET:-}']", ["-tp", "2", "-O3"]),
        ('|\n      --hf-overrides {"a": ${N}}', ["--hf-overrides", '{"a": 2}']),
        ("--chat-template '$${{ price }}'", ["--chat-template", "${{ price }}"]),
    ],
)
def test_a_value_in_args_is_one_word_unless_it_holds_flags(read, args, expected):
    assert read(f"{MODEL}args: {args}").models["a"].args == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("env: {A: '${UNSET}'}", "c.yaml:4: models.a.env.A: the variable UNSET is not set"),
        ("args: --seed ${UNSET}", "c.yaml:4: models.a.args: the variable UNSET is not set"),
        ("gpu: ${UNSET}", "c.yaml:4: models.a.gpu: the variable UNSET is not set"),
        ("env: {A: $TOKEN}", "write ${TOKEN} for the variable"),
        ("env: {A: '/opt/bin:$PATH'}", "write ${PATH} for the variable"),
        ("env: {A: $(TOKEN)}", "write ${TOKEN} for the variable"),
        ("env: {A: '%TOKEN%'}", "write ${TOKEN} for the variable"),
        ("env: {A: os.environ/TOKEN}", "write ${TOKEN} for the variable"),
        ("args: [--hf-token, $(TOKEN)]", "write ${TOKEN} for the variable"),
        ("env: {A: '${TOKEN'}", "not ${NAME} or ${NAME:-default}"),
        ("env: {A: '${TOKEN:?needed}'}", "not ${NAME} or ${NAME:-default}"),
        ("env: {A: ${TOKEN}}", "put quotes around a value that has ${NAME}"),
        ("gpu: ${TOKEN}", "(found '${TOKEN}')"),
        ("args: --enforce-eager ${WORD}", "'${WORD}' is a stray word"),
        ("args: ${WORDS}", "'${WORDS}' is a stray word"),
        ("\n  b: ${TOKEN}", "(found '${TOKEN}')"),
        ("\n  b: ${UNSET}/small", "c.yaml:5: models.b.model: the variable UNSET is not set"),
        ("\n  b: $HOME/x", "write ${HOME} for the variable"),
        ("\n  b: https://me:s3cr3t@example.com/m", "https://***@example.com"),
    ],
)
def test_an_error_is_one_line_that_names_the_variable_and_not_its_value(refusal, line, expected):
    message = refusal(MODEL + line)
    assert expected in message
    assert "s3cr3t" not in message
    assert "\n" not in message


def test_the_server_expands_nothing():
    model = {"model": "m", "env": {"A": "${TOKEN}", "B": "$${N}"}}
    assert from_data({"models": {"a": model}}).models["a"].env == model["env"]


def test_helms_values_cannot_read_the_heads_variables():
    assert from_text(MODEL + "env: {A: '${N:-3} $${N}'}").models["a"].env == {"A": "3 ${N}"}
    with pytest.raises(ConfigError, match=r"TOKEN is not set\. Helm's values have no variables"):
        from_text(MODEL + "env: {A: '${TOKEN}'}")
