"""A command with `Prefer: respond-async` answers early, and goes on."""

from fma_ray.gateway import async_commands
from testkit.stack import instant, stack

PREFER = {"prefer": "handling=lenient, Respond-Async"}


async def test_a_slow_command_is_accepted_and_a_quick_one_gives_its_outcome(tmp_path, monkeypatch):
    models = {"a": instant(args=f"--hold-start {tmp_path}/start")}
    async with stack(tmp_path, models) as server:

        async def wake(model):
            return await server.http.post("/fma/v1/wake", json={"model": model}, headers=PREFER)

        assert (await wake("unknown")).json()["error"]["code"] == "model_not_found"
        with monkeypatch.context() as patch:
            patch.setattr(async_commands, "PATIENCE_S", 0.05)
            assert (await wake("a")).status_code == 202
        (tmp_path / "start").touch()
        await server.until("a", state="awake")
        assert (await wake("a")).json() == {"model": "a", "state": "awake", "start": "awake"}
