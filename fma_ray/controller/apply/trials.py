"""This module tries an apply's new revisions, by starting an engine of each, and can undo that.

To the scheduler, a trial is one more model. So its weights are downloaded before anything is
preempted, and where there is no room for both revisions, the old engine sleeps and can wake again.
"""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import replace

from fma_ray.config import Config
from fma_ray.controller.apply.plan import ApplyPlan
from fma_ray.controller.context import Context
from fma_ray.controller.model_set import ModelSet, trial_name
from fma_ray.controller.open_calls import OpenCalls
from fma_ray.errors import FmaError
from fma_ray.protocol.revision import Revision


class Trials:
    """The trials of one apply, and what it has to restore if one of them fails."""

    def __init__(self, context: Context, open_calls: OpenCalls) -> None:
        self.models: set[str] = set()  # Those on trial, and those that they would replace.
        self._context = context
        self._registry = context.registry
        self._open_calls = open_calls
        self._were_awake: set[str] = set()
        self._had_engines: set[str] = set()
        self._stopped: set[str] = set()

    async def run(self, plan: ApplyPlan, revisions: Mapping[str, Revision]) -> None:
        """Start each of `revisions` that needs a trial. Raise FmaError if one does not start.

        Meanwhile clients may begin to use further models, which then need trials too.
        """
        while untried := self._untried(plan, revisions):
            current = self._registry.current
            upcoming = {
                name: revisions.get(name) or replace(current.revisions[name], config=model)
                for name, model in plan.config.models.items()
            }
            for revision in untried.values():
                replaced = _replaced_by(revision, current)
                self.models |= {revision.name, *replaced}
                self._were_awake.update(filter(self._should_be_awake, replaced))
                self._had_engines.update(filter(self._has_engine, replaced))
            self._registry.set_trials({**current.trials, **untried}, upcoming, current.lowered_min)
            starts = [asyncio.create_task(self._start(trial, plan.config)) for trial in untried]
            try:
                await asyncio.gather(*starts)
            finally:
                for start in starts:
                    start.cancel()

    def leave_stopped(self, models: Iterable[str]) -> None:
        """Keep `roll_back` from restoring models that an administrator has stopped."""
        self._stopped.update(models)

    def roll_back(self) -> list[asyncio.Task[str]]:
        """End the trials, and begin to restore the models that they preempted or evicted.

        Each task returns why its model could not be restored, or "" if it was.
        """
        self._registry.set_trials({}, {}, {})
        evicted = {name for name in self._had_engines if not self._has_engine(name)}
        to_restore = (self._were_awake | evicted) - self._stopped
        return [self._context.tasks.spawn(self._restore(name)) for name in to_restore]

    def _untried(self, plan: ApplyPlan, revisions: Mapping[str, Revision]) -> dict[str, Revision]:
        """Return, by trial name, the revisions that need a trial and have had none.

        A revision needs one if it replaces a running model. Weights that have changed in place
        always need one, because applying the previous config would not bring the old ones back.
        """
        current = self._registry.current
        return {
            trial_name(name): revision
            for name, revision in revisions.items()
            if trial_name(name) not in current.trials
            and (
                name in plan.changed_in_place
                or any(map(self._is_running, _replaced_by(revision, current)))
            )
        }

    async def _start(self, trial: str, new: Config) -> None:
        """Start a trial's engine. If pinned replicas leave no room, lower replicas.min in steps.

        First the replaced models keep one replica fewer. If that is not enough, each model keeps
        only the replicas that stay pinned after the apply.
        """
        current = self._registry.current
        one_fewer = {
            name: max(0, current.models[name].replicas.min - 1)
            for name in _replaced_by(current.trials[trial], current)
        }
        for minimums in (one_fewer, _minimums_after_commit(current, new)):
            try:
                await self._open_calls.wake(trial, wait_for_device=False)
            except FmaError as error:
                if error.code != "no_device":
                    raise
            else:
                return
            lowered = dict(self._registry.current.lowered_min)  # Other trials lower them too.
            for name, minimum in minimums.items():
                lowered[name] = min(minimum, lowered.get(name, minimum))
            self._registry.set_trials(current.trials, current.upcoming, lowered)
        await self._open_calls.wake(trial)

    async def _restore(self, name: str) -> str:
        try:
            await self._open_calls.wake(name, wait_for_device=False)
        except FmaError as error:
            return f"The previous revision of {name} does not serve either: {error.message}"
        return ""

    def _is_running(self, name: str) -> bool:
        return self._has_engine(name) or self._should_be_awake(name)

    def _has_engine(self, name: str) -> bool:
        """Return whether a model has an engine, or an image that another model's engine keeps."""
        model = self._context.queries.model(name)
        if model is None:
            return False
        return bool(model.kept_in) or any(not engine.terminating for engine in model.engines)

    def _should_be_awake(self, name: str) -> bool:
        """Return whether a model serves, or is wanted while it has no engine.

        A model is between engines after a crash, or after an apply that was superseded.
        """
        model = self._context.queries.model(name)
        if model is None:
            return False
        if any(engine.serving for engine in model.engines):
            return True
        # Requests that only wait for the autoscaler to bring a device do not count.
        wanted = model.waiting_since_s is not None or model.policy.min_replicas > 0
        return wanted and bool(self._context.launchers.attached)


def _replaced_by(revision: Revision, models: ModelSet) -> set[str]:
    """Return the models that answer to the revision's name or aliases at present."""
    names = (revision.name, *revision.config.aliases)
    return {models.names[name].model for name in names if name in models.names}


def _minimums_after_commit(models: ModelSet, new: Config) -> dict[str, int]:
    """Return how many replicas of each present revision stay pinned once `new` has taken over."""
    on_trial = {revision.name for revision in models.trials.values()}
    minimums = {}
    for name, model in models.config.models.items():
        if name in on_trial or name not in new.models:
            minimums[name] = 0
        else:
            minimums[name] = min(model.replicas.min, new.models[name].replicas.min)
    return minimums
