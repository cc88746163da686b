"""A launcher keeps the logs of running engines, and the latest few of those that have ended."""

from fma_ray.config import ModelConfig
from fma_ray.launcher.log_store import LogStore
from fma_ray.protocol.revision import Revision


def test_running_engines_keep_their_logs_and_only_the_latest_of_the_others_stay(tmp_path):
    store = LogStore(tmp_path, env={})
    revision = Revision(name="a", config=ModelConfig(model="m"))

    def kept_ids():
        ids = [chunk.log for chunk in store.read("a", offsets={})]
        assert {path.name for path in tmp_path.iterdir()} == {f"fma-a-{each}.log" for each in ids}
        return "".join(ids)

    logs = {log_id: store.create(revision, log_id) for log_id in "0123456"}
    for log in logs.values():
        log.note("Started.")
    assert kept_ids() == "0123456"

    for log_id in "51234":
        store.mark_ended("a", log_id)
    logs["5"].note("A late line does not bring a deleted file back.")
    assert kept_ids() == "02346"

    store.keep_only(set())
    assert kept_ids() == ""
