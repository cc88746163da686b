"""Carrying out the rules' steps: writes to the API server, and calls to Pods."""

import asyncio
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import assert_never

import aiohttp

from k8s_bridge import kinds, objects
from k8s_bridge.api import JSON_PATCH, MERGE, STRATEGIC, Api, ApiError
from k8s_bridge.cache import Cache
from k8s_bridge.kinds import Kind
from k8s_bridge.objects import Object
from k8s_bridge.rules import steps

_WRITES_AT_ONCE = 32
_CALL_TIMEOUT = aiohttp.ClientTimeout(5)
# A direct provider's sleep includes its drain.
_POWER_TIMEOUT = aiohttp.ClientTimeout(120, sock_connect=5)
_MAX_ANSWER_BYTES = 2**16
_RENDERINGS_KEPT = 256


class CallError(Exception):
    """Its text is the same for the same fault, so that a status that shows it is written once."""


class Executor:
    def __init__(
        self, api: Api, caches: Mapping[Kind, Cache], may_write: Callable[[], bool]
    ) -> None:
        self._api, self._caches, self._may_write = api, caches, may_write
        self._writing = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._rendered: dict[str, object] = {}
        # No connection is kept, as a Pod's address passes to another.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True)
        )

    async def perform(self, step: steps.Step) -> object:
        """Return a question's answer. Raise ApiError or CallError."""
        match step:
            case steps.Power():
                await self._power(step)
            case steps.Call():
                return await self._call(step.method, step.url, _CALL_TIMEOUT, step.token)
            case steps.Render():
                return await self._render(step)
            case steps.Create(pod):
                self._caches[kinds.POD].put(await self.write("POST", kinds.POD, "", pod))
            case steps.Patch():
                await self._patch(step)
            case steps.Delete(name, uid, version, at_once):
                options: Object = {"preconditions": {"uid": uid, "resourceVersion": version}}
                options |= {"gracePeriodSeconds": 0} if at_once else {}
                self._note(kinds.POD, await self.write("DELETE", kinds.POD, name, options))
            case steps.PutSecret(secret, then):
                await self._put(kinds.SECRET, secret)
                await self._patch(then)
            case _:
                assert_never(step)
        return None

    async def write(
        self,
        method: str,
        kind: Kind,
        name: str,
        body: object = None,
        content_type: str = "application/json",
        query: Mapping[str, object] | None = None,
    ) -> Object:
        async with self._writing:
            self._check_lease()
            return await self._api.call(
                method, kind, name, body, query=query, content_type=content_type
            )

    async def close(self) -> None:
        await self._session.close()

    def _check_lease(self) -> None:
        if not self._may_write():
            raise ApiError(0, "this bridge does not hold the Lease")

    async def _patch(self, step: steps.Patch) -> None:
        form = JSON_PATCH if isinstance(step.body, list) else MERGE if step.status else STRATEGIC
        name = step.name + "/status" * step.status
        self._note(step.kind, await self.write("PATCH", step.kind, name, step.body, form))

    def _note(self, kind: Kind, reply: Object) -> None:
        meta = reply["metadata"]
        # The write that ends an object is answered with its last state.
        ended = meta.get("deletionGracePeriodSeconds") == 0 and not meta.get("finalizers")
        (self._caches[kind].remove if ended else self._caches[kind].put)(reply)

    async def _put(self, kind: Kind, thing: Object) -> None:
        try:
            await self.write("POST", kind, "", thing)
        except ApiError as error:
            if error.status != 409:
                raise
            await self.write("PUT", kind, objects.name(thing), thing)

    async def _render(self, step: steps.Render) -> object:
        """Return the patched template, or the reason why there can be none."""
        key = objects.digest([step.template, step.patch], 32)
        if key not in self._rendered:
            if len(self._rendered) >= _RENDERINGS_KEPT:
                del self._rendered[next(iter(self._rendered))]
            self._rendered[key] = await self._dry_run(step)
        return self._rendered[key]

    async def _dry_run(self, step: steps.Render) -> object:
        """Only an object that exists can be patched. Its owner sees to it if we crash."""
        name, strict = f"fma-{step.pod}", {"dryRun": "All", "fieldValidation": "Strict"}
        owner = {"apiVersion": "v1", "kind": "Pod", "name": step.requester, "uid": step.pod}
        metadata = {"name": name, "ownerReferences": [owner]}
        await self._put(kinds.POD_TEMPLATE, {"metadata": metadata, "template": step.template})
        try:
            patch = {"template": step.patch}
            return (await self.write("PATCH", kinds.POD_TEMPLATE, name, patch, STRATEGIC, strict))[
                "template"
            ]
        except ApiError as error:
            if error.status not in (400, 422) and "merge" not in str(error):
                raise
            reason = (
                str(error).rpartition("strict decoding error: ")[2].rpartition("is invalid: ")[2]
            )
            return reason.replace("template.", "")
        finally:
            with suppress(ApiError):
                await self.write("DELETE", kinds.POD_TEMPLATE, name)

    async def _power(self, step: steps.Power) -> None:
        state = await self._call("GET", f"{step.url}/is_sleeping", _CALL_TIMEOUT)
        if objects.at(state, "is_sleeping") is not step.asleep:
            path = "/sleep?level=1&mode=wait" if step.asleep else "/wake_up"
            await self._call("POST", step.url + path, _POWER_TIMEOUT)

    async def _call(
        self, method: str, url: str, timeout: aiohttp.ClientTimeout, token: str = ""
    ) -> object:
        self._check_lease()
        headers = {"authorization": f"Bearer {token}"} if token else {}
        try:
            async with self._session.request(
                method, url, headers=headers, timeout=timeout, allow_redirects=False
            ) as reply:
                body = bytearray()
                while len(body) <= _MAX_ANSWER_BYTES and (chunk := await reply.content.readany()):
                    body += chunk
        except TimeoutError:
            raise CallError(f"{url} timed out") from None
        except aiohttp.ClientError:
            raise CallError(f"{url} cannot be reached") from None
        if not 200 <= reply.status < 300:
            raise CallError(f"{url} answered {reply.status}")
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            return None
