"""Carries out the steps that the rules return: writes to the API server, and calls to Pods."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import assert_never

from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import (
    JSON,
    JSON_PATCH,
    MERGE_PATCH,
    STRATEGIC_MERGE_PATCH,
    ApiClient,
    ApiError,
)
from k8s_bridge.kube.informer import Informer
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object
from k8s_bridge.pod_client import PodClient
from k8s_bridge.rules import steps

_MAX_CONCURRENT_WRITES = 32
_MAX_CACHED_DRY_RUNS = 256


class StepRunner:
    """Performs steps, but only while `may_write` says that this bridge holds the Lease.

    The response to each write goes straight into the kind's informer, so the next decision sees the
    write without waiting for the watch. Create it inside a running event loop.
    """

    def __init__(
        self, api: ApiClient, informers: Mapping[Kind, Informer], may_write: Callable[[], bool]
    ) -> None:
        self._api = api
        self._informers = informers
        self._may_write = may_write
        self._pods = PodClient(before_call=self._check_lease)
        self._write_slots = asyncio.Semaphore(_MAX_CONCURRENT_WRITES)
        self._dry_runs: dict[str, Object | steps.PatchRejection] = {}  # By digest, oldest first.

    async def perform(self, step: steps.Step) -> object:
        """Carry out a step, and return its value if it has one. Raise ApiError or PodCallError."""
        match step:
            case steps.HttpCall():
                return await self._pods.call(
                    step.method, step.url, token=step.token, body=step.body
                )
            case steps.SetSleepState():
                await self._pods.set_sleep_state(step.base_url, asleep=step.asleep)
            case steps.DryRunPatch():
                return await self._cached_dry_run(step)
            case steps.CreatePod():
                self._informers[kinds.POD].put(await self.write("POST", kinds.POD, "", step.pod))
            case steps.PatchObject():
                await self._patch(step)
            case steps.DeletePod():
                await self._delete(step)
            case steps.PutSecret():
                await self._create_or_replace(kinds.SECRET, step.secret)
                await self._patch(step.then)
            case _:
                assert_never(step)
        return None

    async def write(
        self,
        method: str,
        kind: Kind,
        name: str,
        body: object = None,
        *,
        content_type: str = JSON,
        query: Mapping[str, object] | None = None,
    ) -> Object:
        """Make one write to the API server. Every write but the Lease's own goes through here."""
        async with self._write_slots:
            if kind is not kinds.EVENT:  # An Event may be about the Lease that was not renewed.
                self._check_lease()
            return await self._api.call(
                method, kind, name, body, query=query, content_type=content_type
            )

    async def close(self) -> None:
        await self._pods.close()

    def _check_lease(self) -> None:
        if not self._may_write():
            raise ApiError(0, "this bridge does not hold the Lease")

    async def _patch(self, step: steps.PatchObject) -> None:
        if isinstance(step.body, list):
            content_type = JSON_PATCH
        elif step.status:
            content_type = MERGE_PATCH
        else:
            content_type = STRATEGIC_MERGE_PATCH
        name = f"{step.name}/status" if step.status else step.name
        response = await self.write("PATCH", step.kind, name, step.body, content_type=content_type)
        self._update_informer(step.kind, response)

    async def _delete(self, step: steps.DeletePod) -> None:
        options: Object = {"preconditions": {"uid": step.uid, "resourceVersion": step.version}}
        if step.force:
            options["gracePeriodSeconds"] = 0
        self._update_informer(kinds.POD, await self.write("DELETE", kinds.POD, step.name, options))

    def _update_informer(self, kind: Kind, response: Object) -> None:
        # The response to the write that removes an object is that object's last state.
        grace_period_s = response["metadata"].get("deletionGracePeriodSeconds")
        if grace_period_s == 0 and not objects.finalizers(response):
            self._informers[kind].remove(response)
        else:
            self._informers[kind].put(response)

    async def _create_or_replace(self, kind: Kind, obj: Object) -> None:
        try:
            await self.write("POST", kind, "", obj)
        except ApiError as error:
            if error.status != 409:
                raise
            await self.write("PUT", kind, objects.name(obj), obj)

    async def _cached_dry_run(self, step: steps.DryRunPatch) -> Object | steps.PatchRejection:
        key = objects.digest([step.template, step.patch], 32)
        if key not in self._dry_runs:
            if len(self._dry_runs) >= _MAX_CACHED_DRY_RUNS:
                del self._dry_runs[next(iter(self._dry_runs))]
            self._dry_runs[key] = await self._dry_run(step)
        return self._dry_runs[key]

    async def _dry_run(self, step: steps.DryRunPatch) -> Object | steps.PatchRejection:
        """Have the API server apply a strategic merge patch to a Pod template.

        Only an object that exists can be patched, so this creates a temporary PodTemplate. The
        requester owns it, so it is garbage-collected even if the bridge crashes here.
        """
        name = f"fma-{step.pod_uid}"
        metadata = {"name": name, "ownerReferences": [step.owner]}
        await self._create_or_replace(
            kinds.POD_TEMPLATE, {"metadata": metadata, "template": step.template}
        )
        try:
            patched = await self.write(
                "PATCH",
                kinds.POD_TEMPLATE,
                name,
                {"template": step.patch},
                content_type=STRATEGIC_MERGE_PATCH,
                query={"dryRun": "All", "fieldValidation": "Strict"},
            )
            return dict(patched["template"])
        except ApiError as error:
            # An error about merging, such as a missing merge key, is also the patch's fault.
            if error.status not in (400, 422) and "merge" not in str(error):
                raise
            return steps.PatchRejection(_without_pod_template(str(error)))
        finally:
            with suppress(ApiError):
                await self.write("DELETE", kinds.POD_TEMPLATE, name)


def _without_pod_template(message: str) -> str:
    """Strip the temporary PodTemplate from an error, so that it reads as one about the patch."""
    for preamble in ("strict decoding error: ", "is invalid: "):
        message = message.rpartition(preamble)[2]
    return message.replace("template.", "")
