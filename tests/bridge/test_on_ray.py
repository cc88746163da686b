"""The bridge as a Ray actor, with a real model and the example manifest."""

import asyncio

import httpx
import pytest

from fma_ray import Client
from k8s_bridge import names
from k8s_bridge.kube import kinds
from k8s_bridge.kube.objects import labels, uid
from testkit.control_plane import MANIFESTS
from testkit.dual_pods.namespace import namespace
from testkit.dual_pods.servers import ray_server
from testkit.processes import SMOL

pytestmark = pytest.mark.slow

QUESTION = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 10,
}


async def answers_paris(kube, server, provider):
    """Return whether the model answers rightly, both at its provider and at the gateway."""
    path = "/v1/chat/completions"
    responses = [await kube.ask(provider, path, model=SMOL, **QUESTION)]
    async with httpx.AsyncClient(timeout=120) as http:
        responses.append(await http.post(server.url + path, json={"model": "smol", **QUESTION}))
    return all(
        response.is_success and "Paris" in response.json()["choices"][0]["message"]["content"]
        for response in responses
    )


async def engine_pids(server):
    with Client(server.url) as admin:
        status = await asyncio.to_thread(admin.status)
    return {engine.pid for launcher in status.launchers for engine in launcher.engines}


async def lease_holder(kube):
    lease = await kube.api.call("GET", kinds.LEASE, names.LEASE)
    return lease["spec"]["holderIdentity"]


async def test_a_real_model_survives_killed_actors_and_a_second_ray_cluster(
    plane, tmp_path, model_directory
):
    await asyncio.to_thread(model_directory, SMOL)
    manifest = (MANIFESTS / "requester.yaml").read_text().replace("requests: smol", "set: smol")
    (tmp_path / "new").mkdir()
    async with namespace(plane, tmp_path) as kube:
        node = await kube.add_node()
        manifest += f"      nodeSelector: {{test: {kube.name}}}\n"
        # The engine has to outlast the restart of an actor, however slow the machine is.
        async with ray_server(kube, tmp_path, node, lease_duration="10m") as old:
            apply = ["apply", "-n", kube.name, "-f", "-"]
            await asyncio.to_thread(plane.kubectl, *apply, stdin=manifest)
            _, first_provider = await kube.wait_for_pair("smol", timeout_s=180)
            assert await answers_paris(kube, old, first_provider)
            pids = await engine_pids(old)
            assert pids

            old.find("ray::BridgeActor").kill()
            await kube.release("smol")
            old.find("ray::ControllerActor").kill()
            await kube.scale("smol", 1)
            requester, provider = await kube.wait_for_pair("smol", timeout_s=120)
            assert uid(provider) == uid(first_provider)
            assert await answers_paris(kube, old, provider)
            assert await engine_pids(old) == pids

            async with ray_server(kube, tmp_path / "new", node, lease_duration="10m") as new:
                await asyncio.to_thread(new.expect, "The Kubernetes bridge stands by")
                old_holder = await lease_holder(kube)
                assert await asyncio.to_thread(old.interrupt) == 0
                await kube.until(lambda: answers_paris(kube, new, provider), 180)
                same_requester, same_provider = await kube.wait_for_pair("smol")
                assert (uid(same_requester), uid(same_provider)) == (uid(requester), uid(provider))
                assert labels(same_requester)[names.INSTANCE] == labels(requester)[names.INSTANCE]
                assert await lease_holder(kube) not in (old_holder, "")
