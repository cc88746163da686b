"""Adapters get from the config to the engines, which all serve the same weights until an apply.

The engine is a double whose adapters are texts. Its driver has vLLM's rules for ranks.
"""

import asyncio
import json
import shutil
import socket
from pathlib import Path

import pytest

from fma_ray import devices
from fma_ray.controller.controller import Controller
from fma_ray.engines import driver_registry
from fma_ray.engines.vllm import lora_flags
from fma_ray.gateway.proxy import reverse_proxy
from fma_ray.launcher import lora_ranks
from fma_ray.launcher.launcher import Launcher
from fma_ray.protocol.engine_http import ADAPTER_HEADER
from testkit.doubles import sharing
from testkit.doubles.hub import model_hub
from testkit.processes import environment
from testkit.stack import ADMIN, eventually, stack
from testkit.streams import engine_client
from tests.controller.doubles import MemoryStore

pytestmark = pytest.mark.slow


class RankedDriver(sharing.SharingDriver):
    def lora_rank(self, args, highest_rank):
        return lora_flags.rank_to_start_with(args, highest_rank)

    def lora_args(self, args, lora_rank):
        return lora_flags.args_for_rank(args, lora_rank)


@pytest.fixture(autouse=True)
def ranked_driver(monkeypatch, sharing):
    driver = RankedDriver(sharing.PATH, sharing.PATH)
    monkeypatch.setitem(driver_registry.BUILT_IN, sharing.PATH, driver)


@pytest.fixture
def lora(tmp_path):
    """Give a function that writes an adapter whose weights are a text, and returns its path."""

    def write(name, weights, **fields):
        directory = Path(sharing.write_adapter(tmp_path / name, weights))
        config = directory / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | fields))
        return str(directory)

    return write


@pytest.fixture
def base(tmp_path):
    """Give a function that returns the models of a config: one base, with these adapters."""
    model = sharing.write_model(tmp_path / "base", "base")
    return lambda adapters, **fields: {"base": model | {"adapters": adapters} | fields}


def adapter_or_error(response):
    fields = response.json()
    return fields["error"]["message"] if "error" in fields else fields["adapter"]


async def served(server, name):
    """Return the weights of the adapter that answers for `name`, or else the error's message."""
    return adapter_or_error(await server.ask(name))


async def served_by_engine(launcher, name):
    """Like `served`, but ask the launcher's one engine, whether or not gateways know the name."""
    [(route, _)] = (await launcher.inventory()).engines
    async with engine_client(route) as client:
        headers = {ADAPTER_HEADER: name}
        response = await client.post("/v1/completions", json={"model": name}, headers=headers)
    return adapter_or_error(response)


async def served_by_a_new_node(config, store, directory, env, names):
    """Return what a new launcher serves for `names`, under a controller that restarts."""

    async def is_saved():
        return store.record and store.record.weights and store.record.adapters

    await eventually(is_saved)
    launcher = Launcher(
        config,
        devices.cpu_slots(1, "new"),
        address="127.0.0.1",
        env=environment(**env),
        log_directory=directory,
        directory=directory,
    )
    controller = Controller(config, store.record)
    controller.launchers.expect({"new"})
    attached = asyncio.create_task(controller.attach("new", "new", launcher))
    try:
        await controller.admin.wake("base")
        return [await served_by_engine(launcher, name) for name in names]
    finally:
        await controller.close()
        attached.cancel()


async def until_served(server, name, weights):
    async def is_served():
        return await served(server, name) == weights

    await eventually(is_served)


async def pid(server, name="base"):
    return (await server.ask(name)).json()["pid"]


async def applied(server, models):
    """Apply `models`, and return the kind and the lines of the one change."""
    response = await server.apply(models)
    assert response.is_success, response.text
    [change] = response.json()["changes"]
    return change["kind"], change["details"]


async def test_adapters_come_change_and_go_in_one_engine(tmp_path, base, lora):
    first = {"a": lora("a", "a1")}
    async with stack(tmp_path, base(first)) as server:
        assert await served(server, "a") == "a1"
        engine = await pid(server)
        both = first | {"b": lora("b", "b1", r=16)}
        assert await applied(server, base(both)) == (
            "update",
            [f"adapters.b: added, from {both['b']}"],
        )
        lora("b", "b2", r=16)
        assert "its files have changed since they were applied" in await served(server, "b")
        lora("a", "a2")
        assert await served(server, "a") == "a1"
        kind, lines = await applied(server, base(both))
        assert (kind, [line[:17] for line in lines]) == (
            "update",
            ["adapters.a: files", "adapters.b: files"],
        )
        assert [await served(server, name) for name in ("a", "b", "base")] == ["a2", "b2", None]
        assert (await applied(server, base({})))[0] == "update"
        assert (await server.ask("a")).status_code == 404
        assert (await applied(server, base(both)))[0] == "update"
        assert (await served(server, "b"), await pid(server)) == ("b2", engine)
        assert (await server.apply(base(both))).json() == {"changes": []}


async def test_an_engine_has_an_adapter_before_the_gateways_know_its_name(tmp_path, base, lora):
    class Store(MemoryStore):
        async def save(self, record):  # An apply saves its config just before it takes effect.
            if "b" in record.config.models["base"].adapters and not seen:
                seen.append(await served_by_engine(server.launcher, "b"))
                seen.append((await server.ask("b")).status_code)

    seen = []
    first = {"a": lora("a", "a1")}
    async with stack(tmp_path, base(first), store=Store()) as server:
        await server.ask("a")
        await applied(server, base(first | {"b": lora("b", "b1")}))
        assert seen == ["b1", 404]


async def test_a_bad_adapter_refuses_the_apply_and_harms_nothing(tmp_path, base, lora):
    first = {"a": lora("a", "a1")}
    other_base = Path(lora("wrong", "w"), "adapter_model.safetensors")
    other_base.write_bytes(other_base.read_bytes().replace(b"layers.0", b"layers.7"))
    Path(lora("empty", "e"), "adapter_model.safetensors").unlink()
    problems = {
        str(other_base.parent): "it was made for another base: the base has no layer 7.",
        str(tmp_path / "empty"): "it has no adapter_model.safetensors.",
        str(tmp_path / "absent"): "its directory does not exist.",
        lora("huge", "h", r=1024): "its rank is too high: vLLM takes ranks of up to 512.",
    }
    async with stack(tmp_path, base(first)) as server:
        engine = await pid(server, "a")
        for source, problem in problems.items():
            response = await server.apply(base({"a": source, "good": lora("good", "g")}))
            assert f"base: adapter a ({source}): {problem}" in response.json()["error"]["message"]
        assert (await server.ask("good")).status_code == 404
        assert (await served(server, "a"), await pid(server)) == ("a1", engine)


async def test_a_higher_rank_restarts_the_base_after_a_trial(tmp_path, base, lora):
    async with stack(tmp_path, base({})) as server:
        engine = await pid(server)
        adapters = {"a": lora("a", "a1", r=24)}
        kind, [_, why] = await applied(server, base(adapters))
        assert (kind, why[:22]) == ("replace", "restart: a has rank 24")
        assert "an apply is trying its new revision" in await server.reasons("base", "start")
        answer = (await server.ask("a", echo=True)).json()
        assert (answer["adapter"], answer["pid"] != engine) == ("a1", True)
        assert "--enable-lora --max-lora-rank 32" in " ".join(answer["spec"]["args"])


async def test_a_trial_that_fails_leaves_the_old_adapters(tmp_path, base, lora):
    async with stack(tmp_path, base({"a": lora("a", "a1")})) as server:
        await server.ask("a")
        adapters = {"a": lora("next", "a2"), "b": lora("b", "b1")}
        assert (await server.apply(base(adapters, args="--crash-in start"))).status_code == 400
        assert (await served(server, "a"), (await server.ask("b")).status_code) == ("a1", 404)


async def test_adapters_that_are_bad_at_the_start_fail_alone_until_mended(tmp_path, base, lora):
    adapters = {
        "good": lora("good", "g"),
        "huge": lora("huge", "h", r=1024),
        "late": str(tmp_path / "late"),
        "wide": str(tmp_path / "wide"),
    }
    async with stack(tmp_path, base(adapters)) as server:
        assert await served(server, "good") == "g"
        assert "Adapter 'huge' cannot be served: its rank is too" in await served(server, "huge")
        assert "its directory does not exist" in await served(server, "late")
        # The launcher looks again at any time, so each appears whole.
        Path(lora("new", "w", r=2 * lora_ranks.ASSUMED_RANK)).rename(adapters["wide"])
        Path(lora("new", "l", r=lora_ranks.ASSUMED_RANK)).rename(adapters["late"])
        await until_served(server, "late", "l")
        assert "can restart it for them with `fma apply`" in await served(server, "wide")
        lora("huge", "h")
        assert (await applied(server, base(adapters)))[0] == "replace"
        assert await served(server, "wide") == "w"


@pytest.mark.parametrize("order", [("plain", "a"), ("a", "plain")])
async def test_one_engine_serves_a_group_whichever_member_starts_it(tmp_path, base, lora, order):
    models = base({"a": lora("a", "a1", r=32)})
    models["plain"] = sharing.write_model(tmp_path / "plain", "plain")
    async with stack(tmp_path, models) as server:
        answers = [(await server.ask(name)).json() for name in order * 2]
        expected = {"plain": ("plain", None), "a": ("base", "a1")}
        assert [(each["weights"], each["adapter"]) for each in answers] == [
            expected[name] for name in order * 2
        ]
        assert len({each["pid"] for each in answers}) == 1


async def test_a_model_that_has_only_a_kept_image_gets_a_trial_and_new_adapters(
    tmp_path, base, lora
):
    plain = {"plain": sharing.write_model(tmp_path / "plain", "plain")}
    async with stack(tmp_path, base({"a": lora("a", "a1")}) | plain) as server:
        engine = await pid(server, "a")
        assert await pid(server, "plain") == engine
        models = base({"a": lora("next", "a2")}) | plain
        assert (await applied(server, models))[0] == "update"
        crashing = models["base"] | {"args": "--crash-in start"}
        assert "failed to start" in (await server.apply(models | {"base": crashing})).text
        # Once its own files are overwritten, the kept image is the only copy of its weights.
        sharing.write_model(tmp_path / "base", "broken")
        assert "The previous revisions go on serving" in (await server.apply(models)).text
        assert (await server.ask("base")).json()["weights"] == "base"
        assert (await served(server, "a"), await pid(server)) == ("a2", engine)


async def test_a_hub_adapter_stays_at_its_commit_until_an_apply(tmp_path, base, lora):
    models = base({"a": "org/lora"}, env={"HF_TOKEN": "hush"})
    store = MemoryStore()
    async with model_hub(tmp_path / "cache") as hub:
        hub.tokens["org/lora"] = "hush"
        first = hub.push_directory("org/lora", Path(lora("v1", "v1", r=128)))
        async with stack(tmp_path, models, env=hub.env, store=store) as server:
            assert await served(server, "a") == "v1"
            second = hub.push_directory("org/lora", Path(lora("v2", "v2")))
            shutil.rmtree(tmp_path / "cache")
            elsewhere = await served_by_a_new_node(server.config, store, tmp_path, hub.env, ["a"])
            assert elsewhere == ["v1"]

            line = f"adapters.a: commit {first[:12]} -> commit {second[:12]}"
            assert await applied(server, models) == ("update", [line])
            assert await served(server, "a") == "v2"
            shutil.rmtree(tmp_path / "cache")
            await server.controller.admin.stop("base")
            await until_served(server, "a", "v2")
            hub.failure = 503
            assert (await server.apply(models)).json() == {"changes": []}


async def test_an_apply_checks_a_hub_adapter_without_downloading_it(tmp_path, base, lora):
    wrong = Path(lora("wrong", "w"), "adapter_model.safetensors")
    wrong.write_bytes(wrong.read_bytes().replace(b"layers.0", b"layers.7"))
    async with (
        model_hub(tmp_path / "cache") as hub,
        stack(tmp_path, base({}), env=hub.env) as server,
    ):
        hub.may_download.clear()
        hub.push_directory("org/wrong", wrong.parent)
        hub.push("org/whole", "v1")
        adapters = {name: f"org/{name}" for name in ("wrong", "whole", "absent")}
        lines = (await server.apply(base(adapters))).json()["error"]["message"].splitlines()
        assert "it was made for another base" in lines[0]
        assert "it is a whole model" in lines[1]
        assert "the model hub does not have it" in lines[2]


async def test_a_base_serves_while_its_adapter_downloads_and_a_failure_is_retried(
    tmp_path, base, lora
):
    first = {"a": "org/a"}
    async with (
        model_hub(tmp_path / "cache") as hub,
        stack(tmp_path, base({"local": lora("local", "l")}), env=hub.env) as server,
    ):
        hub.push_directory("org/a", Path(lora("a", "a1")))
        hub.may_download.clear()
        await applied(server, base(first))
        waiting = asyncio.create_task(served(server, "a"))
        await server.until("base", in_flight=1)
        assert (await server.ask("base")).is_success
        hub.may_download.set()
        assert await waiting == "a1"

        hub.push_directory("org/b", Path(lora("b", "b1")))
        other = {
            "other": sharing.write_model(tmp_path / "other", "o") | {"adapters": {"b": "org/b"}}
        }
        await applied(server, base(first) | other)
        hub.tokens["org/b"] = "revoked"
        assert "refuses access" in await served(server, "b")
        hub.tokens.clear()
        await until_served(server, "b", "b1")


async def test_a_request_waits_for_its_download_however_often_the_base_sleeps(
    tmp_path, base, lora, monkeypatch
):
    monkeypatch.setattr(reverse_proxy, "_RETRY_DELAYS_S", (0,))
    async with model_hub(tmp_path / "cache") as hub:
        hub.push_directory("org/a", Path(lora("a", "a1")))
        hub.may_download.clear()
        async with stack(tmp_path, base({"a": "org/a"}), env=hub.env) as server:
            waiting = asyncio.create_task(served(server, "a"))
            for _ in range(3):
                await server.until("base", in_flight=1)
                await server.controller.admin.sleep("base")
            hub.may_download.set()
            assert await waiting == "a1"
            [record] = (await server.http.get("/fma/v1/requests", headers=ADMIN)).json()["requests"]
            assert record["waits_ms"]["adapter"] > 0


async def test_a_node_that_joins_later_serves_only_equal_files(tmp_path, base, lora, monkeypatch):
    models = base({"same": "./same", "other": "./other"})
    for name in ("same", "other"):
        lora(f"one/{name}", "v1")
    store = MemoryStore()
    async with stack(tmp_path / "one", models, store=store) as server:
        await server.ask("same")
        for name in ("same", "other"):
            shutil.move(tmp_path / "one" / name, tmp_path / "two" / name)
        lora("two/other", "v2")
        monkeypatch.setattr(socket, "gethostname", lambda: "two")
        names = ["same", "other"]
        same, other = await served_by_a_new_node(server.config, store, tmp_path / "two", {}, names)
    assert same == "v1"
    assert "differ from the applied ones" in other


async def test_a_thousand_adapters_are_served_by_one_engine(tmp_path, base, lora):
    adapters = {f"a{n}": lora(f"a{n}", f"weights {n}") for n in range(1000)}
    async with stack(tmp_path, base(adapters)) as server:
        assert [await served(server, f"a{n}") for n in (999, 0)] == ["weights 999", "weights 0"]
        lora("a500", "new")
        assert (await applied(server, base(adapters)))[0] == "update"
        assert await served(server, "a500") == "new"
