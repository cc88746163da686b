"""Which engines' logs are kept."""

from fma_ray.launcher.logs import Logs


def test_live_engines_keep_their_logs_and_only_the_latest_of_the_others_stay(tmp_path):
    def kept():
        shown = [chunk.log for chunk in logs.read("a", {})]
        assert {path.name for path in tmp_path.iterdir()} == {f"fma-a-{n}.log" for n in shown}
        return "".join(shown)

    logs = Logs(tmp_path)
    made = {name: logs.new("a", name, []) for name in "0123456"}
    for log in made.values():
        log.note("Started.")
    assert kept() == "0123456"
    for name in "51234":
        logs.end("a", name)
    made["5"].note("A late line does not bring its file back.")
    assert kept() == "02346"
    logs.keep_only(set())
    assert kept() == ""
