"""`fma keys` on a key file. tests/cluster/test_stopping.py runs it against a server."""

import json

from fma_ray.keys import digest
from fma_ray.state import key_file

FILE = ("--file", "keys.yaml")


def test_keys_are_created_listed_and_revoked(fma, tmp_path):
    code, output = fma("keys", "create", "[red]a", "--models", "x, y", "--rpm", "60", *FILE)
    key = output.splitlines()[0]
    assert code == 0
    assert list(key_file.read(tmp_path / "keys.yaml").by_digest) == [digest(key.encode())]
    assert key not in (tmp_path / "keys.yaml").read_text()
    assert fma("keys", "create", "root", "--admin", *FILE).code == 0
    assert "already" in fma("keys", "create", "root", *FILE).output

    rows = [line.split()[:-2] for line in fma("keys", "list", *FILE).output.splitlines()[1:]]
    assert rows == [
        ["[red]a", "inference", "x,", "y", "60", "-"],
        ["root", "admin", "all", "-", "-"],
    ]
    assert fma("keys", "revoke", "root", *FILE).code == 0
    assert fma("keys", "revoke", "root", *FILE).code == 1
    [listed] = json.loads(fma("keys", "list", "--json", *FILE).output)
    assert listed.keys() == {"name", "models", "rpm", "tpm", "admin", "created"}


def test_an_empty_list_of_models_does_not_make_a_key_for_all(fma, tmp_path):
    code, output = fma("keys", "create", "a", "--models", "", *FILE)
    assert (code, "is empty" in output) == (1, True)
    assert not (tmp_path / "keys.yaml").exists()
