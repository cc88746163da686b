"""The keys follow the chart's Secret, and a mistake in it costs only the entry that has it."""

import pytest

from fma_ray import FmaError
from fma_ray.keys import ADMIN_KEY_NAME, API_KEY_NAME, digest
from fma_ray.state import key_secret
from fma_ray.state.key_secret import KeySecret
from testkit.doubles.projection import project
from tests.docs.pages import code_blocks

BUILT_IN = {"api-key": "api\n", "admin-key": "admin"}
ANA = f"ana: {{sha256: {digest(b'ana')}, models: [a], rpm: 1, tpm: 2}}\n"
BO = f"bo: {{sha256: {digest(b'bo')}, admin: true}}\n"


class Mounted:
    """A mounted Secret, and the store of a controller that reads it."""

    def __init__(self, directory):
        self.directory = directory
        self.restart()

    def restart(self, *, insecure=False):
        self.store = KeySecret(self.directory / "keys", self.directory / "state", insecure=insecure)
        self.updates = self.store.watch()

    async def change(self, entries):
        """Give the Secret these entries. Return the name that each of the test's keys then has."""
        project(self.directory / "keys", entries)
        self.keys = await anext(self.updates)
        found = {
            k: self.keys.by_digest.get(digest(k.encode())) for k in ("api", "admin", "ana", "bo")
        }
        return {key: stored.name for key, stored in found.items() if stored}


@pytest.fixture
def secret(tmp_path, monkeypatch):
    monkeypatch.setattr(key_secret, "POLL_S", 0.001)
    return Mounted(tmp_path)


async def test_every_entry_can_change(secret):
    assert await secret.change(BUILT_IN) == {"api": API_KEY_NAME, "admin": ADMIN_KEY_NAME}
    assert list(await secret.change({"admin-key": "api", "keys.yaml": ANA + BO})) == [
        "api",
        "ana",
        "bo",
    ]
    by_name = {key.name: key.principal for key in secret.keys.by_digest.values()}
    ana = by_name["ana"]
    assert (ana.models, ana.rpm, ana.tpm, ana.is_admin) == ({"a"}, 1, 2, False)
    assert by_name["bo"].is_admin
    assert secret.store.notes == []


async def test_keys_that_are_set_aside_count_and_those_that_a_rollback_wrote_do_not(secret):
    kept = {"api-key.kept": "ana", "admin-key.kept": "bo"}
    assert await secret.change(BUILT_IN | kept) == {"ana": API_KEY_NAME, "bo": ADMIN_KEY_NAME}
    [note] = secret.store.notes
    assert "set aside for a `helm rollback`" in note


async def test_the_manuals_file_is_valid(secret):
    [example] = code_blocks("docs/deploy.md", "yaml keys")
    await secret.change({"keys.yaml": example})
    assert (secret.keys.names, secret.store.notes) == ({"ana", "ops"}, [])


async def test_the_other_entries_of_a_secret_are_no_keys(secret):
    assert list(await secret.change({"api-key": "api", "token": "ana"})) == ["api"]
    assert secret.store.notes == []
    await secret.change({"api-key": "api", "keys.yml": ANA})
    assert "keys.yml is not read" in secret.store.notes[0]


@pytest.mark.parametrize(
    "entry", ["bo: {sha256: bo}", BO.replace("admin", "model"), BO.replace("admin: true", "rpm: 0")]
)
async def test_a_bad_named_key_is_refused_and_shown_and_the_others_work(secret, entry):
    await secret.change(BUILT_IN | {"keys.yaml": ANA + BO})
    found = await secret.change(BUILT_IN | {"keys.yaml": ANA + entry})
    [note] = secret.store.notes
    assert list(found) == ["api", "admin", "ana"]
    assert "Key 'bo'" in note
    assert digest(b"bo") not in note


async def test_a_file_that_is_not_yaml_leaves_the_last_named_keys_even_after_a_restart(secret):
    await secret.change(BUILT_IN | {"keys.yaml": ANA + BO})
    await secret.change(BUILT_IN | {"keys.yaml": ANA})
    for _ in range(2):
        assert list(await secret.change({"api-key": "api", "keys.yaml": "["})) == ["api", "ana"]
        assert "the last valid named keys stay" in secret.store.notes[0]
        secret.restart()
    await secret.change(BUILT_IN)
    secret.restart()
    assert list(await secret.change(BUILT_IN | {"keys.yaml": "["})) == ["api", "admin"]


@pytest.mark.parametrize("value", ["", " \n", "api\nadmin", "\ufeffapi"])
async def test_an_api_key_that_nobody_could_send_is_shown_and_opens_nothing(secret, value):
    assert list(await secret.change(BUILT_IN | {"api-key": value})) == ["admin"]
    assert len(secret.keys.by_digest) == 1
    assert secret.keys.required
    assert "api-key is empty or is not one line" in secret.store.notes[0]


@pytest.mark.parametrize("named", [ANA, "", "[", "ana: 1"])
async def test_an_insecure_server_needs_a_key_once_there_is_any_file_of_named_keys(secret, named):
    secret.restart(insecure=True)
    await secret.change({"admin-key": "admin"})
    assert (secret.keys.required, secret.store.notes) == (False, [])
    await secret.change({"keys.yaml": named})
    assert secret.keys.required


async def test_a_secret_that_is_not_mounted_gives_no_keys_rather_than_an_empty_set(secret):
    with pytest.raises(FmaError, match="No such file"):
        await anext(secret.updates)
    assert "cannot be read" in secret.store.notes[0]
