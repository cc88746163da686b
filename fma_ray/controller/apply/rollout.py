"""This module runs applies, one at a time: each is checked, tried, and then committed or undone.

New revisions start beside the old ones, and take over only if all of them have started.
"""

import asyncio
import secrets
from itertools import count

from fma_ray.config import Config
from fma_ray.controller.apply.plan import NOTHING_CHANGED, ApplyPlan, refusal
from fma_ray.controller.apply.preflight import make_plan
from fma_ray.controller.apply.trials import Trials
from fma_ray.controller.context import Context
from fma_ray.controller.open_calls import OpenCalls
from fma_ray.errors import FmaError
from fma_ray.protocol.revision import Revision
from fma_ray.status import Change

_DRY_RUN_JOIN_TIMEOUT_S = 3.0  # How long a dry run waits for a first launcher.
_SUPERSEDED = "A later apply has superseded this one."


class Rollouts:
    """Runs one apply at a time. A later one supersedes the one that is under way."""

    def __init__(self, context: Context, open_calls: OpenCalls) -> None:
        self._context = context
        self._open_calls = open_calls
        self._running: _Rollout | None = None
        self._arrivals = count(1)  # This numbers the applies in the order in which they come.
        self._latest_accepted = 0

    @property
    def progress(self) -> str:
        """What the running apply is doing. It is empty while the trials report their progress."""
        if self._running and not self._context.registry.current.trials:
            return self._running.progress
        return ""

    async def preview(self, new: Config) -> list[Change]:
        """Check an apply and return its changes, without making them."""
        if not self._context.launchers.attached:
            await self._context.launchers.wait_for_all(_DRY_RUN_JOIN_TIMEOUT_S)
        return (await make_plan(self._context, new)).changes

    async def apply(self, new: Config) -> list[Change]:
        """Apply `new` and return the changes. The apply goes on even if its caller leaves."""
        number = next(self._arrivals)
        if self._running:  # An apply that would be refused must not supersede the running one.
            await self.preview(new)
        self._latest_accepted = max(self._latest_accepted, number)
        while self._running and number == self._latest_accepted:
            await self._running.cancel(_SUPERSEDED)
        if number < self._latest_accepted:
            raise FmaError("superseded", f"{_SUPERSEDED} {NOTHING_CHANGED}")
        rollout = self._running = _Rollout(self._context, self._open_calls, new)
        rollout.task.add_done_callback(self._on_ended)
        return await rollout.result()

    async def stop(self, model: str | None = None) -> None:
        """Cancel the running apply if it is trying `model`, or in any case if `model` is None."""
        rollout = self._running
        if rollout and (model is None or model in rollout.trials.models):
            rollout.trials.leave_stopped([model] if model else rollout.trials.models)
            await rollout.cancel(f"{model or 'The server'} was stopped during the apply.")

    def _on_ended(self, task: asyncio.Task[list[Change]]) -> None:
        self._running = None
        if not task.cancelled():
            task.exception()  # If its caller has left, asyncio would log an unretrieved error.


class _Rollout:
    """One apply, which runs in its own task."""

    def __init__(self, context: Context, open_calls: OpenCalls, new: Config) -> None:
        self.trials = Trials(context, open_calls)
        self.progress = "Checking the models' files and flags."
        self._context = context
        self._committing = False
        self._why_cancelled = "The controller is stopping."
        self.task = asyncio.create_task(self._run(new))

    async def result(self) -> list[Change]:
        await asyncio.wait([self.task])  # Unlike awaiting the task, this never cancels it.
        if self.task.cancelled():
            raise FmaError("superseded", f"{self._why_cancelled} {NOTHING_CHANGED}")
        return self.task.result()

    async def cancel(self, why: str) -> None:
        """End the apply, and wait until it has ended. One that is committing is left to finish."""
        if not self._committing:
            self._why_cancelled = why
            self.task.cancel()
        await asyncio.wait([self.task])

    async def _run(self, new: Config) -> list[Change]:
        # Until every launcher has reported, a model could wrongly seem not to be running.
        await self._context.launchers.wait_for_all()
        plan = await make_plan(self._context, new)
        if not plan.changes:
            await self._context.registry.pin_adapters(plan.adapters)
            return []
        revisions = {
            name: Revision(name=name, config=new.models[name], apply_id=secrets.token_hex(3))
            for name in plan.new_revisions
        }
        after_commit = self._context.registry.current.revisions | revisions
        staged = {after_commit[model].key: pins for model, pins in plan.adapters.items()}
        async with self._context.registry.staging_adapters(staged):
            return await self._try_and_commit(plan, revisions)

    async def _try_and_commit(
        self, plan: ApplyPlan, revisions: dict[str, Revision]
    ) -> list[Change]:
        try:
            self._record_findings(plan, revisions)
            await self.trials.run(plan, revisions)
        except FmaError as error:
            cause = str(error)
        except BaseException:
            self.trials.roll_back()
            raise
        else:
            await self._commit(plan, revisions)
            return plan.changes
        raise refusal([cause], f"{NOTHING_CHANGED} {await self._restore_previous()}")

    async def _commit(self, plan: ApplyPlan, revisions: dict[str, Revision]) -> None:
        self._committing = True
        registry = self._context.registry
        # The registry has meanwhile dropped what it knew of any revision that needed no trial.
        self._record_findings(plan, revisions)
        apply_ids = {
            name: apply_id
            for name, apply_id in registry.current.apply_ids.items()
            if name in plan.config.models
        }
        apply_ids |= {name: revision.apply_id for name, revision in revisions.items()}
        try:
            await registry.commit(plan.config, apply_ids, plan.adapters)
        except BaseException:
            self.trials.roll_back()
            raise

    async def _restore_previous(self) -> str:
        """Undo the trials, and say whether the previous revisions serve again."""
        self.progress = "A new revision has failed. Bringing the previous ones back."
        # The shield lets them come back even if a later apply supersedes this one.
        problems = await asyncio.shield(asyncio.gather(*self.trials.roll_back()))
        return " ".join(filter(None, problems)) or "The previous revisions go on serving."

    def _record_findings(self, plan: ApplyPlan, revisions: dict[str, Revision]) -> None:
        """Tie each new revision to the weights that were checked, so that it loads no others.

        It also gets its profiles, so that its share can be planned at once.
        """
        registry = self._context.registry
        for name, weights in plan.weights.items():
            if not registry.weights.final(revisions[name]):
                registry.weights.set_final(revisions[name], weights)
        for name, revision in revisions.items():
            for device, profile in plan.profiles.get(name, {}).items():
                registry.profiles.record_estimate(revision.key, device, profile)
