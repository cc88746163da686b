"""An apply as a rollout: new revisions start beside the old, and take over only if all of them do.

To the scheduler, a new revision on trial is one more model. So it is downloaded before anything
gives way, and where there is no room for both, the old engine sleeps and can wake again.
"""

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from fma_ray.config import Config
from fma_ray.controller import apply_plan
from fma_ray.controller.apply_plan import Plan
from fma_ray.controller.hosts import LauncherPool
from fma_ray.controller.roster import Roster, trial_name
from fma_ray.controller.weights import RevisionWeights
from fma_ray.errors import FmaError
from fma_ray.protocol.revision import Revision
from fma_ray.scheduling.books import Books
from fma_ray.status import Change
from fma_ray.tasks import Tasks

_DRY_RUN_JOIN_S = 3.0
_SUPERSEDED = "A later apply has superseded this one."


class Owner(Protocol):
    """What a rollout needs of the controller."""

    @property
    def roster(self) -> Roster: ...

    def set_trials(self, trials: Mapping[str, Revision], lowered: Mapping[str, int]) -> None:
        """Tell the scheduler and the launchers which revisions are on trial."""

    async def await_engine(self, name: str, *, patient: bool) -> None:
        """Wait for an awake engine. Only if `patient`, wait for a device to come as well."""

    async def commit(self, config: Config, generations: Mapping[str, str]) -> None:
        """Save the config and serve it, with the engines of the trials."""


@dataclass
class _Rollout:
    task: asyncio.Task[list[Change]] = field(init=False)
    models: set[str] = field(default_factory=set)  # Those on trial, and those that they replace.
    were_awake: set[str] = field(default_factory=set)
    had_engines: set[str] = field(default_factory=set)
    progress: str = "Checking the models' files and flags."  # For when nothing is on trial.
    is_committing: bool = False
    why_called_off: str = "The controller is stopping."
    stopped: set[str] = field(default_factory=set)  # Models that are not to be brought back.


class Rollouts:
    """Runs one at a time. A later one supersedes the one under way."""

    def __init__(
        self,
        owner: Owner,
        books: Books,
        launchers: LauncherPool,
        weights: RevisionWeights,
        tasks: Tasks,
    ) -> None:
        self._owner, self._books, self._launchers, self._weights = owner, books, launchers, weights
        self._tasks = tasks
        self._current: _Rollout | None = None
        self._numbers, self._latest = count(1), 0  # Of the applies, in the order of their arrival.

    @property
    def progress(self) -> str:
        """Say what an apply is doing while it has nothing on trial."""
        return self._current.progress if self._current and not self._owner.roster.trials else ""

    async def preview(self, new: Config) -> list[Change]:
        if not self._launchers.members:
            await self._launchers.await_all(_DRY_RUN_JOIN_S)
        return (await self._plan(new)).changes

    async def apply(self, new: Config) -> list[Change]:
        """Carry it through, even if the caller leaves."""
        number = next(self._numbers)
        if self._current:  # An apply that is refused supersedes nothing.
            await self.preview(new)
        self._latest = max(self._latest, number)
        while self._current and number == self._latest:
            await self._call_off(self._current, _SUPERSEDED)
        if number < self._latest:
            raise FmaError("superseded", f"{_SUPERSEDED} {apply_plan.UNCHANGED}")
        rollout = self._current = _Rollout()
        rollout.task = asyncio.create_task(self._run(rollout, new))
        rollout.task.add_done_callback(self._ended)
        await asyncio.wait([rollout.task])
        if rollout.task.cancelled():
            raise FmaError("superseded", f"{rollout.why_called_off} {apply_plan.UNCHANGED}")
        return rollout.task.result()

    async def stop(self, model: str | None = None) -> None:
        """Call off the rollout under way, if it has `model` on trial; or given none, any."""
        if (rollout := self._current) and (model is None or model in rollout.models):
            rollout.stopped.update([model] if model else rollout.models)
            await self._call_off(rollout, f"{model or 'The server'} was stopped during the apply.")

    async def _call_off(self, rollout: _Rollout, why: str) -> None:
        if not rollout.is_committing:
            rollout.why_called_off = why
            rollout.task.cancel()
        await asyncio.wait([rollout.task])

    def _ended(self, task: asyncio.Task[list[Change]]) -> None:
        self._current = None
        if not task.cancelled():
            task.exception()  # Its caller may have left, and asyncio would then complain.

    async def _plan(self, new: Config) -> Plan:
        roster = self._owner.roster
        found = {name: self._weights.get(roster.revisions[name]) for name in roster.config.models}
        served = {name: weights for name, weights in found.items() if weights}
        sizes = {name: model.weight_bytes for name, model in self._books.models.items()}
        return await apply_plan.make(roster.config, new, served, sizes, self._launchers)

    async def _run(self, rollout: _Rollout, new: Config) -> list[Change]:
        await self._launchers.await_all()  # Or a model might seem not to be running.
        plan = await self._plan(new)
        if not plan.changes:
            return []
        revisions = {
            name: Revision(name=name, config=new.models[name], generation=secrets.token_hex(3))
            for name in plan.new_revisions
        }
        try:
            self._settle(plan, revisions)
            await self._try_all(rollout, plan, revisions)
        except FmaError as error:
            cause = str(error)
        except BaseException:
            self._roll_back(rollout)
            raise
        else:
            return await self._commit(rollout, plan, revisions)
        rollout.progress = "A new revision has failed. Bringing the previous ones back."
        # Shielded, because they go on if a later apply supersedes this one.
        lost = await asyncio.shield(asyncio.gather(*self._roll_back(rollout)))
        outcome = " ".join(filter(None, lost)) or "The previous revisions go on serving."
        raise apply_plan.refusal([cause], f"{apply_plan.UNCHANGED} {outcome}")

    async def _try_all(
        self, rollout: _Rollout, plan: Plan, revisions: Mapping[str, Revision]
    ) -> None:
        """Start the revisions that need it. Meanwhile, clients may begin to use further models."""
        while trials := self._untried(plan, revisions):
            roster = self._owner.roster
            for revision in trials.values():
                replaced = _replaced_by(revision, roster)
                rollout.models |= {revision.name, *replaced}
                rollout.were_awake.update(filter(self._is_wanted_awake, replaced))
                rollout.had_engines.update(filter(self._has_engine, replaced))
            self._owner.set_trials({**roster.trials, **trials}, roster.lowered_min)
            starts = [asyncio.create_task(self._start(trial, plan.config)) for trial in trials]
            try:
                await asyncio.gather(*starts)
            finally:
                for start in starts:
                    start.cancel()

    def _untried(self, plan: Plan, revisions: Mapping[str, Revision]) -> dict[str, Revision]:
        """Return those that have to start before they take over, and are not yet on trial.

        New weights always have to, because applying the previous file would not undo them.
        """
        roster = self._owner.roster

        def is_running(name: str) -> bool:
            return self._has_engine(name) or self._is_wanted_awake(name)

        return {
            trial_name(name): revision
            for name, revision in revisions.items()
            if trial_name(name) not in roster.trials
            and (
                name in plan.with_new_weights
                or any(map(is_running, _replaced_by(revision, roster)))
            )
        }

    async def _commit(
        self, rollout: _Rollout, plan: Plan, revisions: Mapping[str, Revision]
    ) -> list[Change]:
        rollout.is_committing = True
        self._settle(plan, revisions)  # Those that had no trial may have been forgotten.
        kept = {n: g for n, g in self._owner.roster.generations.items() if n in plan.config.models}
        generations = kept | {name: made.generation for name, made in revisions.items()}
        try:
            await self._owner.commit(plan.config, generations)
        except BaseException:
            self._roll_back(rollout)
            raise
        return plan.changes

    def _roll_back(self, rollout: _Rollout) -> list[asyncio.Task[str]]:
        """End the trials, and begin to bring back the models that they displaced or evicted."""
        self._owner.set_trials({}, {})
        evicted = {name for name in rollout.had_engines if not self._has_engine(name)}
        names = (rollout.were_awake | evicted) - rollout.stopped
        return [self._tasks.spawn(self._bring_back(name)) for name in names]

    def _settle(self, plan: Plan, revisions: Mapping[str, Revision]) -> None:
        for name, weights in plan.weights.items():
            if not self._weights.final(revisions[name]):
                self._weights.settle(revisions[name], weights)

    def _has_engine(self, name: str) -> bool:
        model = self._books.models.get(name)
        return model is not None and any(engine.lasting for engine in model.engines)

    def _is_wanted_awake(self, name: str) -> bool:
        """That may be so between two engines, as after a crash or an apply that was superseded."""
        model = self._books.models[name]
        return any(engine.serving for engine in model.engines) or bool(
            self._launchers.members and (model.waiters or model.policy.min_replicas)
        )

    async def _start(self, trial: str, new: Config) -> None:
        """Where replicas.min holds the devices, take back as few as will do."""
        roster = self._owner.roster
        replaced = _replaced_by(roster.trials[trial], roster)
        one_fewer = {name: max(0, roster.models[name].replicas.min - 1) for name in replaced}
        for lowered in (one_fewer, _least_min(roster, new)):
            try:
                return await self._owner.await_engine(trial, patient=False)
            except FmaError as error:
                if error.code != "no_device":
                    raise
            now = self._owner.roster.lowered_min
            lowest = {key: min(count, now.get(key, count)) for key, count in lowered.items()}
            self._owner.set_trials(roster.trials, {**now, **lowest})
        return await self._owner.await_engine(trial, patient=True)

    async def _bring_back(self, name: str) -> str:
        """Return why the previous revision does not serve, if it does not."""
        try:
            await self._owner.await_engine(name, patient=False)
        except FmaError as error:
            return f"The previous revision of {name} does not serve either: {error.message}"
        return ""


def _replaced_by(revision: Revision, roster: Roster) -> set[str]:
    """Return the models that now answer to its names. There is another one after a renaming."""
    names = (revision.name, *revision.config.aliases)
    return {roster.names[name] for name in names if name in roster.names}


def _least_min(roster: Roster, new: Config) -> dict[str, int]:
    """Return replicas.min for each present revision, once the new config has taken over."""
    replaced = {revision.name for revision in roster.trials.values()}
    return {
        name: 0
        if name in replaced or name not in new.models
        else min(model.replicas.min, new.models[name].replicas.min)
        for name, model in roster.config.models.items()
    }
