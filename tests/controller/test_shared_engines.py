"""The models of a group take turns in one engine, behind a real gateway, controller and launcher.

Each model's weights are its name in capitals, and every answer says which weights gave it.
"""

import asyncio
import random
import shutil

import psutil
import pytest

from testkit.doubles import sharing
from testkit.stack import eventually, stack
from testkit.streams import open_stream

pytestmark = pytest.mark.slow

GIB = 2**30


@pytest.fixture
def group(tmp_path, sharing):
    """Return a function that writes the checkpoints of one group, and returns its models."""

    def write(names, **fields):
        return {name: sharing.write_model(tmp_path / name, name.upper()) | fields for name in names}

    return write


async def ask(server, model, weights=None, **fields):
    """Return the model's answer, after checking that its own weights gave it."""
    response = await server.ask(model, **fields)
    assert response.is_success, response.text
    answer = response.json()
    assert (answer["model"], answer["weights"]) == (model, weights or model.upper())
    return answer | {"start": response.headers["x-fma-start"]}


async def ask_each(server, models):
    """Ask the models in turn, and return the one process that has answered them all."""
    [pid] = {(await ask(server, model))["pid"] for model in models}
    return pid


async def kept_models(server):
    """Return the models whose images are kept, by the model whose engine keeps them."""
    engines = await server.engines()
    return {model: {kept.model for kept in engine.kept} for model, engine in engines.items()}


async def test_concurrent_requests_for_many_models_get_only_their_own_weights(tmp_path, group):
    names = "abcdefgh"
    async with stack(tmp_path, group(names, args="--pausable")) as server:
        pid = await ask_each(server, names)
        assert (await ask(server, "a"))["start"] == "hot"

        async def client(seed):
            choices = random.Random(seed)
            for _ in range(25):
                fields = {"chunks": choices.randrange(3), "interval_s": 0.002}
                assert (await ask(server, choices.choice(names), **fields))["pid"] == pid

        await asyncio.gather(*map(client, range(8)))
        [(model, kept)] = (await kept_models(server)).items()
        assert kept == set(names) - {model}


async def test_a_kill_during_a_swap_fails_no_request(tmp_path, group):
    hold = tmp_path / "hold"
    async with stack(tmp_path, group("abc", args=f"--hold-swap {hold}")) as server:
        pid = await ask_each(server, "ab")
        hold.touch()
        swapping = asyncio.create_task(ask(server, "c"))

        async def has_read():
            return "It has read the weights 'C'." in await server.log("c")

        await eventually(has_read)
        queued = [asyncio.create_task(ask(server, model)) for model in "ab"]
        psutil.Process(pid).kill()
        hold.unlink()
        assert pid not in {answer["pid"] for answer in await asyncio.gather(swapping, *queued)}


async def test_a_model_whose_files_are_bad_does_not_keep_harming_its_group(tmp_path, group):
    models = group("abcd")
    async with stack(tmp_path, {"a": models["a"]}) as server:
        pid = await ask_each(server, "a")
        sharing.write_model(tmp_path / "d", "broken")
        assert (await server.apply(models)).is_success
        sharing.write_model(tmp_path / "b", "something else")
        shutil.rmtree(tmp_path / "c")
        for model in "bc":
            assert f"Model '{model}' cannot start" in (await server.ask(model)).text
        assert await ask_each(server, "a") == pid

        # Only a load can find this fault, so it costs the engine, but only once.
        assert "Model 'd' failed to start" in (await server.ask("d")).text
        pid = await ask_each(server, "a")
        assert (await server.ask("d")).is_error
        assert await ask_each(server, "a") == pid


async def test_a_new_controller_adopts_the_kept_images_and_their_weights(tmp_path, group):
    async with stack(tmp_path, group("abcd")) as server:
        pid = await ask_each(server, "abc")
        sharing.write_model(tmp_path / "a", "something else")
        await server.restart_controller()
        await server.ready()
        assert await kept_models(server) == {"c": {"a", "b"}}
        assert await ask_each(server, "abcd") == pid
        await server.controller.admin.stop("a")
        assert "its files have changed" in (await server.ask("a")).text


async def test_an_apply_removes_or_replaces_present_and_kept_models_alike(tmp_path, group):
    models = group("abcde")
    async with stack(tmp_path, models) as server:
        pid = await ask_each(server, "abcde")
        del models["a"], models["e"]
        assert (await server.apply(models)).is_success
        assert await ask_each(server, "bcd") == pid
        assert (await ask(server, "d"))["images"] == ["host:B", "host:C", "host:D"]

        for model in "db":  # The first is the engine's present model, and the second a kept one.
            sharing.write_model(tmp_path / model, f"new {model}")
            assert (await server.apply(models)).is_success
            await ask(server, model, f"new {model}")
        for model, weights in [("c", "C"), ("b", "new b"), ("d", "new d"), ("c", "C")]:
            answer = await ask(server, model, weights)
            assert answer["start"] == "hot"
            assert not {"host:B", "host:D"} & set(answer["images"])


async def test_a_stop_frees_one_models_image_and_leaves_the_engine_to_the_rest(tmp_path, group):
    async with stack(tmp_path, group("abc")) as server:
        admin = server.controller.admin
        pid = await ask_each(server, "abc")
        assert await admin.sleep("a") == "asleep"
        assert await server.states() == {"a": "asleep", "b": "asleep", "c": "awake"}
        assert await admin.stop("a") == "stopped"
        assert await admin.stop("c") == "stopped"
        assert await server.states() == {"a": "stopped", "b": "asleep", "c": "stopped"}
        answer = await ask(server, "b")
        assert (answer["pid"], answer["images"]) == (pid, ["host:B"])
        assert await admin.sleep("b") == "asleep"
        assert await ask_each(server, "acb") == pid


async def test_images_are_dropped_one_by_one_to_fit_host_memory(tmp_path, group):
    models = group("abcde", args=f"--image-bytes {GIB}")
    async with stack(tmp_path, models, budgets={"host_memory": "3.5GiB", "disk": "1MiB"}) as server:
        pid = await ask_each(server, "abc")
        for model in "deabcde":
            answer = await ask(server, model)
            assert (answer["pid"], len(answer["images"])) == (pid, 3)


async def test_a_model_gets_an_engine_of_its_own_beside_a_long_stream(tmp_path, group):
    go = tmp_path / "go"
    async with stack(tmp_path, group("ab", args="--pausable", max_wait=1)) as server:
        pid = await ask_each(server, "aba")
        async with open_stream(server.http, "a", chunks=2, hold=str(go)) as stream:
            assert (await ask(server, "b"))["pid"] != pid
            go.touch()
            assert await stream.end() == "whole"
        assert {(event["pid"], event["weights"]) for event in stream.events} == {(pid, "A")}


async def test_each_model_of_an_engine_has_only_its_own_adapters(tmp_path, group):
    models = group("abc")
    adapters = {name: sharing.write_adapter(tmp_path / name, name.upper()) for name in "xyz"}
    models["a"]["adapters"] = {"x": adapters["x"]}
    models["b"]["adapters"] = {"y": adapters["y"]}

    async def weights_of(name):
        answer = (await server.ask(name)).json()
        return answer["weights"], answer["adapter"]

    async with stack(tmp_path, models) as server:
        pid = await ask_each(server, "abc")
        for _ in range(2):
            assert await weights_of("x") == ("A", "X")
            assert await weights_of("c") == ("C", None)
            assert await weights_of("y") == ("B", "Y")
        assert (await server.engines())["b"].loaded_adapters == ["y"]

        # One name moves to another base while that is kept, and the present model gets a new one.
        models["a"]["adapters"] = {"y": adapters["y"]}
        models["b"]["adapters"] = {"z": adapters["z"]}
        assert (await server.apply(models)).is_success

        async def knows_new_names():
            return (await server.ask("z")).is_success

        await eventually(knows_new_names)
        assert await weights_of("z") == ("B", "Z")
        assert await weights_of("y") == ("A", "Y")
        assert await ask_each(server, "abc") == pid


async def test_a_sleep_measures_host_memory_again_after_an_adapter_has_loaded(tmp_path, group):
    models = group("a", adapters={"x": sharing.write_adapter(tmp_path / "x", "large")})

    async def host_bytes_asleep_after(name):
        assert (await server.ask(name)).is_success
        await server.controller.admin.sleep("a")
        return (await server.engines())["a"].host_bytes

    async with stack(tmp_path, models) as server:
        without = await host_bytes_asleep_after("a")
        assert await host_bytes_asleep_after("x") > without + 2**25
