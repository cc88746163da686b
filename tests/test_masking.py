"""Secrets in a model's settings stay out of diffs, logs, events and errors."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray import masking
from fma_ray.processes.log import ProcessLog
from testkit.stack import instant, stack

# Each pair is a model's variables and flags, with the secret `hunter22` somewhere in them.
SETTINGS = [
    ({}, "--db-password hunter22"),
    ({}, "--api_key=hunter22"),
    ({}, "--hf-token hunter22"),
    ({}, "llama-server -hft hunter22"),
    ({}, "docker run -e HF_TOKEN=hunter22 image"),
    ({"SCRIPT": "server --api-key 'hunter22' --port 1"}, ""),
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
    """Return the log of a process that has written these chunks of bytes, and then ended."""
    log = ProcessLog(path=None, secrets=secrets)
    for data in writes:
        log.write(data)
    log.flush()
    return log.text()


@pytest.mark.parametrize(("env", "args"), SETTINGS)
def test_a_secret_is_found_by_its_name_or_by_its_place(env, args):
    assert logged(masking.secrets_in(env, args.split()), b"is hunter22.") == "is ***."
    assert "hunter22" not in " ".join(masking.mask_args(args.split()))


@pytest.mark.parametrize("secret", ["hun/ter22", "it's-hunter", "hun\\ter22", "hünter22"])
@pytest.mark.parametrize("printed_with", [str, repr, json.dumps])
def test_a_secret_with_odd_characters_is_masked_however_it_is_printed(secret, printed_with):
    for args in [
        ["--db-password", secret],
        ["--config-a", json.dumps({"password": secret})],
        ["--proxy", f"http://u:{secret}@example.invalid"],
    ]:
        log = logged(masking.secrets_in({}, args), printed_with(secret).encode())
        assert log.strip("'\"") == "***"
        assert "ter" not in masking.mask_args(args)[1]


def test_a_short_password_is_masked_in_its_url_and_nowhere_else():
    secrets = masking.secrets_in({"HTTPS_PROXY": "http://u:pw@host"}, [])
    assert logged(secrets, b"pwd via http://u:pw@host\n") == "pwd via http://***@host\n"


def test_ordinary_settings_are_not_taken_for_secrets():
    env = {"TOKENIZERS_PARALLELISM": "false", "PWD": "/srv/models", "URL": "http://a:80"}
    args = ["--max-num-batched-tokens", "10000000", "--tokenizer", "org/name", "--hf-token", "--x"]
    args += ["http://a:80/b@c", "https://me@example.invalid", "--hf-token", "-tp", "2"]
    assert masking.secrets_in(env, args) == set()
    assert masking.mask_args(args) == args


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    words=st.lists(
        st.sampled_from(["pässword", "word-two", "pä", "word", "-two", " "]), max_size=8
    ),
    chunk_bytes=st.integers(1, 12),
)
def test_no_secret_shows_however_the_output_is_split_into_chunks(words, chunk_bytes):
    secrets = ["pässword", "word-two"]
    data = "".join([*words, "\n"]).encode()
    chunks = [data[start : start + chunk_bytes] for start in range(0, len(data), chunk_bytes)]
    log = logged(secrets, *chunks)
    assert not any(secret in log for secret in secrets)
    # Where the two secrets overlap, the chunks decide which of them is the one that is replaced.
    if b"sword-two" not in data:
        assert log == logged(secrets, data)


def test_a_process_that_dies_in_the_middle_of_a_secret_leaves_none_of_it():
    assert logged(["hunter22"], b"is hunter2") == "is ***"


@pytest.mark.slow
async def test_an_apply_shows_no_secret_whether_it_fails_or_not(tmp_path):
    env = {"HTTPS_PROXY": "http://u:hunter22@127.0.0.1:1"}
    url = "s3://u:hunter22@bucket/m"
    async with stack(tmp_path, {"a": instant()}) as s:

        async def apply(**fields):
            return (await s.apply({"a": instant(**fields)})).text

        await s.ask("a")
        added = await apply(args="--db-password hunter22", env=env)
        assert "--db-password" in added
        changed = await apply(args="--db-password hunter23", env=env, model=url)
        failed = await apply(args="--db-password hunter22 --crash-in start", model=url)
        assert "injected fault" in failed
        await s.ask("a", print="hunter22 hunter23", times=1)

        shown = [added, changed, failed, await s.log("a")]
        shown += [(await s.http.get(f"/fma/v1/{route}")).text for route in ("status", "events")]
        shown += [path.read_text() for path in tmp_path.glob("fma-a-*")]
        assert "hunter2" not in "".join(shown)
