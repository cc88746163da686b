"""Engines are forked from zygotes, and start as fresh processes where there is no zygote."""

import gc

import psutil
import pytest

from fma_ray.launcher.zygote_pool import MAX_ZYGOTES
from fma_ray.protocol.revision import Revision
from testkit.processes import alive, wait_for
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow


async def test_an_engine_is_a_fork_of_the_zygote_and_has_none_of_the_launchers_secrets(tmp_path):
    async with stack(tmp_path, {"a": instant()}, env={"FMA_API_KEY": "k", "RAY_X": "1"}) as s:
        echo = (await s.ask("a", echo=True)).json()
        engine = psutil.Process(echo["pid"])
        supervisor = engine.parent()
        assert supervisor.ppid() == echo["preloaded_in"]
        assert echo["spec"]["forked"]

        # The engine listens on its own port, and has not inherited that of the gateway.
        ports = {each.laddr.port for each in engine.net_connections() if each.status == "LISTEN"}
        assert len(ports) == 1
        assert s.http.base_url.port not in ports

        assert not {"FMA_API_KEY", "RAY_X"} & echo["env"].keys()
        assert echo["headers"]["x-fma-secret"] not in f"{engine.cmdline()}{echo['env']}"


async def test_each_env_has_its_own_zygote_up_to_the_limit_and_is_seen_at_import(tmp_path):
    names = [str(number) for number in range(MAX_ZYGOTES + 1)]
    models = {name: instant(env={"INSTANT_SETTING": name}) for name in names}
    async with stack(tmp_path, models) as s:
        responses = [await s.ask(name, echo=True) for name in names]
        assert [response.json()["seen_at_import"] for response in responses] == names
        *within_limit, beyond_limit = [response.headers["x-fma-start"] for response in responses]
        assert set(within_limit) == {"warm"}
        assert beyond_limit == "cold"
        [note] = (await s.controller.admin.status()).notes
        assert "Give more models the same `env`" in note


async def test_an_engine_whose_zygote_fails_starts_cold_and_says_why(tmp_path):
    async with stack(tmp_path, {"a": instant(env={"INSTANT_BREAK_PRELOAD": "1"})}) as s:
        response = await s.ask("a", echo=True)
        assert response.headers["x-fma-start"] == "cold"
        assert not response.json()["spec"]["forked"]
        [note] = (await s.controller.admin.status()).notes
        for text in (await s.log("a"), note):
            assert "starts cold, as a fresh process" in text
            assert "injected fault in preload" in text


async def test_engines_outlive_a_killed_zygote_and_it_is_replaced(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as s:
        zygote = psutil.Process((await s.ask("a", echo=True)).json()["preloaded_in"])
        zygote.kill()
        wait_for(lambda: not alive(zygote))
        assert (await s.ask("b")).headers["x-fma-start"] == "warm"
        assert (await s.ask("a")).headers["x-fma-start"] == "hot"


async def test_a_finished_download_leaves_no_process_even_if_garbage_is_collected(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as s:
        await s.controller.admin.wake("a")
        children_before = set(psutil.Process().children())
        await s.launcher.fetch(Revision(name="a", config=s.config.models["a"]), None)
        gc.collect()

        async def has_no_new_child():
            return set(psutil.Process().children()) <= children_before

        assert await eventually(has_no_new_child)
