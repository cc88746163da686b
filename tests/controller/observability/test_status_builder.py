"""The status says which models share an engine, and what has become of adapters."""

import pytest

from testkit.stack import eventually, instant, stack


@pytest.mark.slow
async def test_a_model_with_only_a_kept_image_is_asleep_until_it_is_stopped(tmp_path, sharing):
    models = {name: sharing.write_model(tmp_path / name, name) for name in "ab"}
    models["b"]["adapters"] = {n: sharing.write_adapter(tmp_path / n, n) for n in ("x", "y")}
    models["b"]["presets"] = {"on-x": {"model": "x"}}
    async with stack(tmp_path, {**models, "alone": instant()}) as server:
        for name in ("alone", "a", "y"):
            await server.ask(name)
        a, b, alone = (await server.controller.admin.status()).models
        assert (a.state, b.state) == ("asleep", "awake")
        assert a.group == b.group != alone.group is None
        assert (b.adapters, b.presets, a.adapters, a.presets) == (["x", "y"], ["on-x"], [], [])
        engine = (await server.engines())["b"]
        assert [dict(image) for image in engine.kept] == [
            {"model": "a", "tier": "host", "image_bytes": 2**20}
        ]
        assert engine.loaded_adapters == ["y"]

        assert await server.controller.admin.sleep("a") == "asleep"
        assert await server.controller.admin.stop("a") == "stopped"
        assert (await server.until("b", state="awake", pid=engine.pid)).kept == []


async def test_the_notes_name_only_the_first_few_bad_adapters(tmp_path, sharing):
    model = sharing.write_model(tmp_path / "a", "a")
    model["adapters"] = {f"x{number}": str(tmp_path / f"gone-{number}") for number in range(100)}
    async with stack(tmp_path, {"a": model}) as server:

        async def notes():
            return (await server.controller.admin.status()).notes

        *named, last = await eventually(notes)
    assert [note.partition(":")[0] for note in named] == [
        f"Adapter 'x{number}' cannot be served" for number in range(5)
    ]
    assert last.startswith("95 more adapters cannot be served.")
