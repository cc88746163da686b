"""Secrets in a model's settings stay out of diffs, logs, events and errors."""

import json
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray import masking
from fma_ray.processes.log import Log
from testkit.stack import instant, stack

SETTINGS = [
    ({}, "--db-password hunter22"),
    ({}, "--api_key=hunter22"),
    ({}, "--hf-token hunter22"),
    ({}, '--model-loader-extra-config {"aws_secret_access_key":"hunter22"}'),
    ({}, "--otlp-traces-endpoint https://me:hunter22@example.invalid"),
    ({}, "--tokenizer https://example.invalid/t?a=1&sig=hunter22"),
    ({"HTTPS_PROXY": "http://u:hunter22@example.invalid:3128"}, ""),
    ({"HTTPS_PROXY": "http://me@example.invalid:hunter22@example.invalid:3128"}, ""),
    ({"URLS": "redis://u:other-one@example.invalid,redis://u:hunter22@example.invalid"}, ""),
    ({}, '--config-a {"url":"https://example.invalid/m?sv=1&sig=hunter22"}'),
    ({}, '--config-a {"url":"http://u:hunter22@example.invalid","mail":"a@example.invalid"}'),
    ({}, '--config-a {"api_keys":["another","hunter22"]}'),
    ({}, f"--kv-transfer-config.{'extra_config.' * 5}access_token hunter22"),
    ({}, "--api-keys another hunter22 -tp 2"),
    ({"HEADER": "X-Api-Key: hunter22"}, ""),
    ({"all_proxy": "u:hunter22@example.invalid"}, ""),
    ({"DATABASE": "postgres://u:hunt%65r22@example.invalid/db"}, ""),
    ({"OTEL_EXPORTER_OTLP_HEADERS": "team=a,authorization=hunter22"}, ""),
    ({"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer hunter22"}, ""),
    ({"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Basic%20hunter22"}, ""),
    ({"HEADER": "Authorization: Bearer hunter22"}, ""),
    ({"HF_TOKEN": "hunter22\n"}, ""),
    ({"API_KEYS": "hunter22"}, ""),
    ({"PASS": "hunter22"}, ""),
    ({"WANDB_API_KEY": "hunter22"}, ""),
]


def logged(secrets, *writes):
    log = Log(None, secrets)
    for data in writes:
        log.write(data)
    log.flush()
    return log.read()[0]


@pytest.mark.parametrize(("env", "args"), SETTINGS)
def test_a_secret_is_found_by_its_name_or_by_its_place(env, args):
    assert logged(masking.secrets_in(env, args.split()), b"is hunter22.") == "is ***."
    assert "hunter22" not in " ".join(masking.mask_args(args.split()))


@pytest.mark.parametrize("secret", ["hun/ter22", "it's-hunter", "hun\\ter22", "hünter22"])
@pytest.mark.parametrize("spell", [str, repr, json.dumps])
def test_a_secret_with_odd_characters_is_hidden_however_it_is_printed(secret, spell):
    for args in [
        ["--db-password", secret],
        ["--config-a", json.dumps({"password": secret})],
        ["--proxy", f"http://u:{secret}@example.invalid"],
    ]:
        assert logged(masking.secrets_in({}, args), spell(secret).encode()).strip("'\"") == "***"
        assert "ter" not in masking.mask_args(args)[1]


def test_only_its_owner_may_read_a_logs_file(tmp_path):
    Log(tmp_path / "log").note("Somebody's prompt.")
    assert stat.S_IMODE((tmp_path / "log").stat().st_mode) == 0o600


def test_a_short_password_is_hidden_in_its_url_and_garbles_nothing_else():
    secrets = masking.secrets_in({"HTTPS_PROXY": "http://u:pw@host"}, [])
    assert logged(secrets, b"pwd via http://u:pw@host\n") == "pwd via http://***@host\n"


def test_ordinary_settings_are_no_secrets():
    args = ["--max-num-batched-tokens", "10000000", "--tokenizer", "org/name", "--hf-token", "--x"]
    args += ["http://a:80/b@c", "https://me@example.invalid", "--hf-token", "-tp", "2"]
    assert masking.secrets_in(
        {"TOKENIZERS_PARALLELISM": "false", "PWD": "/srv/models", "URL": "http://a:80"}, args
    ) == (set())
    assert masking.mask_args(args) == args


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from(["pässword", "word-two", "pä", "word", "-two", " "]), max_size=8),
    st.integers(1, 12),
)
def test_no_secret_shows_however_a_logs_reads_are_split(words, size):
    data, secrets = "".join([*words, "\n"]).encode(), ["pässword", "word-two"]
    split = logged(secrets, *(data[at : at + size] for at in range(0, len(data), size)))
    if b"sword-two" not in data:  # Where two overlap, either may be the one that is replaced.
        assert split == logged(secrets, data)
    assert not any(secret in split for secret in secrets)


def test_a_process_that_dies_in_the_middle_of_a_secret_leaves_none_of_it():
    assert logged(["hunter22"], b"is hunter2") == "is ***"


@pytest.mark.slow
async def test_an_apply_shows_no_secret_whether_it_fails_or_not(tmp_path):
    env = {"HTTPS_PROXY": "http://u:hunter22@127.0.0.1:1"}
    args, changed = "--db-password hunter22", "--db-password hunter23"
    async with stack(tmp_path, {"a": instant()}) as s:
        await s.ask("a")
        models = [
            instant(args=args, env=env),
            instant(args=changed, env=env, model="s3://u:hunter22@bucket/m"),
            instant(args=f"{args} --crash-in start", model="s3://u:hunter22@bucket/m"),
        ]
        shown = [(await s.apply({"a": model})).text for model in models]
        assert ("--db-password" in shown[0], "injected fault" in shown[2]) == (True, True)
        await s.ask("a", print="hunter22 hunter23", times=1)
        shown += [(await s.http.get(f"/fma/v1/{route}")).text for route in ("status", "events")]
        shown += [await s.log("a"), *(path.read_text() for path in tmp_path.glob("fma-a-*"))]
        assert "hunter2" not in "".join(shown)
