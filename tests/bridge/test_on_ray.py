"""The bridge as a Ray actor, with a real model and the example manifest."""

import asyncio

import httpx
import pytest

from k8s_bridge import kinds, names
from k8s_bridge.objects import labels, uid
from testkit.control_plane import MANIFESTS
from testkit.dual_pods import namespace, on_ray
from testkit.processes import SMOL, alive

pytestmark = pytest.mark.slow

QUESTION = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
}


async def test_real_tokens_survive_killed_actors_and_a_second_ray_cluster(
    plane, tmp_path, model_folder
):
    await asyncio.to_thread(model_folder, SMOL)
    manifest = (MANIFESTS / "requester.yaml").read_text().replace("requests: smol", "set: smol")
    (tmp_path / "new").mkdir()
    async with namespace(plane, tmp_path) as k:
        node = await k.add_node()
        manifest += f"      nodeSelector: {{test: {k.name}}}\n"

        async def answers(server, provider):
            direct = await k.ask(provider, "/v1/chat/completions", model=SMOL, **QUESTION)
            async with httpx.AsyncClient(timeout=120) as http:
                routed = await http.post(
                    f"{server.url}/v1/chat/completions", json={"model": "smol", **QUESTION}
                )
            replies = (direct, routed)
            return all(
                r.is_success and "Paris" in r.json()["choices"][0]["message"]["content"]
                for r in replies
            )

        async with on_ray(k, tmp_path, node) as old:
            await asyncio.to_thread(plane.kubectl, "apply", "-n", k.name, "-f", "-", text=manifest)
            _, first = await k.pair("smol", timeout_s=180)
            assert await answers(old, first)
            engines = {p.pid for p in old.tree() if alive(p) and "boot.py" in " ".join(p.cmdline())}

            old.find("ray::BridgeActor").kill()
            await k.rest("smol")
            old.find("ray::ControllerActor").kill()
            await k.scale("smol", 1)
            requester, provider = await k.pair("smol", timeout_s=120)
            assert (uid(provider), await answers(old, provider)) == (uid(first), True)
            assert engines == {
                p.pid for p in old.tree() if alive(p) and "boot.py" in " ".join(p.cmdline())
            }

            async with on_ray(k, tmp_path / "new", node) as new:
                await asyncio.to_thread(new.expect, "The Kubernetes bridge stands by")
                holder = (await k.api.call("GET", kinds.LEASE, names.LEASE))["spec"][
                    "holderIdentity"
                ]
                assert await asyncio.to_thread(old.interrupt) == 0
                await k.until(lambda: answers(new, provider), 180)
                assert list(map(uid, await k.pair("smol"))) == [uid(requester), uid(provider)]
                assert (
                    labels(k.of_set("smol")[0])[names.INSTANCE] == labels(requester)[names.INSTANCE]
                )
                lease = await k.api.call("GET", kinds.LEASE, names.LEASE)
                assert lease["spec"]["holderIdentity"] not in (holder, "")
