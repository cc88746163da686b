"""The keys' digests in the state directory, and in a key file."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fma_ray import FmaError
from fma_ray.keys import KeySet, KeySettings, Principal, digest
from fma_ray.state import database, key_file, keys

DIGEST = digest(b"key")


def restore(directory, dump):
    with closing(sqlite3.connect(directory / database.FILE_NAME)) as connection:
        connection.executescript((Path(__file__).parent / dump).read_text())


def format_of(directory):
    with closing(sqlite3.connect(directory / database.FILE_NAME)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def applied_state(directory):
    with database.transaction(directory) as transaction:
        return transaction.read()


def test_only_a_key_raises_the_format_that_an_earlier_release_would_open(tmp_path):
    restore(tmp_path, "format-1.sql")
    before = applied_state(tmp_path)
    assert (keys.load(tmp_path), format_of(tmp_path)) == (KeySet(required=False), 1)

    _, key = KeySettings(name="a", models=["x", "y"], rpm=1, tpm=2).generate()
    keys.add(tmp_path, key)
    assert (keys.load(tmp_path), format_of(tmp_path)) == (KeySet.of([key]), 2)
    keys.remove(tmp_path, "a")
    assert applied_state(tmp_path) == before
    assert (keys.load(tmp_path), format_of(tmp_path)) == (KeySet(required=True), 2)


def test_the_second_format_opens(tmp_path):
    restore(tmp_path, "format-2.sql")
    expected = Principal(name="équipe", id=DIGEST[:16], models=frozenset("a"), rpm=6, tpm=70)
    assert keys.load(tmp_path).by_digest[DIGEST].principal == expected


def test_a_damaged_key_is_an_error_and_not_an_open_server(tmp_path):
    restore(tmp_path, "format-2.sql")
    with closing(sqlite3.connect(tmp_path / database.FILE_NAME)) as connection, connection:
        connection.execute("UPDATE keys SET record = '{'")
    with pytest.raises(FmaError, match="is damaged"):
        keys.load(tmp_path)


@pytest.mark.parametrize("name", ["yes", "1.10", "<<", "a: b # c", "日本", "~"])
def test_a_key_file_keeps_any_name(tmp_path, name):
    written = KeySet.of([KeySettings(name=name, models=[name], rpm=1).to_stored("1" * 64, 5)])
    key_file.write(tmp_path / "keys.yaml", written)
    assert key_file.read(tmp_path / "keys.yaml") == written


def test_entries_may_share_settings_and_names_may_look_like_numbers():
    text = f"007: &team {{sha256: {DIGEST}, models: [3.10], rpm: 5}}\n"
    text += f"bo: {{<<: *team, sha256: {digest(b'bo')}}}\n"
    found, problems = key_file.parse(text.encode("utf-16"))
    settings = [(key.name, key.principal.models, key.principal.rpm) for key in found]
    assert (settings, problems) == ([("007", {"3.10"}, 5), ("bo", {"3.10"}, 5)], [])


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("bad: fma-the-key-itself", "Expected `object`"),
        ("bad: {sha256: fma-the-key-itself}", "$.sha256"),
        (f"bad: {{sha256: {digest(b'')}, model: [a]}}", "unknown field `model`"),
        (f"bad:\n  sha256: {digest(b'')}\n  models:\n", "`models` is empty"),
        (f"bad: {{sha256: {DIGEST.upper()}, rpm: '5'}}", "same digest as 'good'"),
        (f"FMA_ADMIN_KEY: {{sha256: {digest(b'')}}}", "the server's own credential"),
    ],
)
def test_a_bad_entry_is_named_and_leaves_the_others(entry, expected):
    [key], [problem] = key_file.parse(f"good: {{sha256: {DIGEST}}}\n{entry}".encode())
    assert key.name == "good"
    assert expected in problem
    assert "fma-the-key-itself" not in problem


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"a: [", "not valid YAML"),
        (b"\xff\x00", "not UTF-8"),
        (b"a: {}\na: {}", "Line 2: a: repeats the key on line 1"),
        (b"a: !!bool maybe", "Expected `object`"),
        (b"- a", "should map"),
        (b"a: {}", "missing required field `sha256`"),
    ],
)
def test_a_bad_key_file_is_refused(tmp_path, content, expected):
    (tmp_path / "keys.yaml").write_bytes(content)
    with pytest.raises(FmaError, match=f"keys.yaml cannot be used.*{expected}"):
        key_file.read(tmp_path / "keys.yaml")
