"""Keeps the problems that exist at present, and shows each as an Event and in `fma status`."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from fma_ray.config.diff import abridged
from k8s_bridge.kube import kinds
from k8s_bridge.kube.api import ApiError
from k8s_bridge.kube.events import EventRecorder
from k8s_bridge.kube.informer import Informer
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules import problems, steps
from k8s_bridge.rules.problems import Problem
from k8s_bridge.rules.steps import Decision, Step

KeyT = TypeVar("KeyT", bound=Hashable)


@dataclass(frozen=True, kw_only=True)
class _WantedStep:
    step: Step
    requester: Object | None  # The one for whose sake it is wanted.


class ProblemReporter:
    """Holds problems by key. A refused write is one until it succeeds, or no rule wants it."""

    def __init__(self, events: EventRecorder, informers: Mapping[Kind, Informer]) -> None:
        self._events = events
        self._informers = informers
        self._problems: dict[Hashable, Problem] = {}
        self._wanted: dict[Hashable, _WantedStep] = {}  # By `_key_of`.
        self._last_decided: dict[Hashable, set[Hashable]] = {}  # The same keys, by queue and key.

    @property
    def notes(self) -> list[str]:
        """The lines for `fma status`."""
        messages = sorted(problem.message for problem in self._problems.values())
        return abridged(messages, "Kubernetes problem")

    def set(self, key: Hashable, problem: Problem | None) -> None:
        """Record a problem, or with None, that it is over."""
        if problem is None:
            self._problems.pop(key, None)
        elif problem != self._problems.get(key):
            self._problems[key] = problem
            self._events.warn(problem.subject, problem.reason, problem.message)

    def clear(self) -> None:
        self._problems.clear()
        self._wanted.clear()
        self._last_decided.clear()

    def following(
        self,
        decide: Callable[[KeyT], Decision],
        *,
        requester_of: Callable[[KeyT], Object | None] = lambda _: None,
        is_postponed: Callable[[Step], bool] = lambda _: False,
    ) -> Callable[[KeyT], Decision]:
        """Wrap a work queue's `decide`, to learn which steps are still wanted.

        A refused step also counts as wanted while `is_postponed` says that it will be tried again.
        """

        def decide_and_follow(key: KeyT) -> Decision:
            decision = decide(key)
            step_keys = {_key_of(step) for step in decision.steps}
            for old in self._last_decided.pop((decide, key), set()) - step_keys:
                wanted = self._wanted.get(old)
                if wanted and old in self._problems and is_postponed(wanted.step):
                    step_keys.add(old)
                else:
                    self._wanted.pop(old, None)
                    self.set(old, None)
            for step in decision.steps:
                self._wanted[_key_of(step)] = _WantedStep(step=step, requester=requester_of(key))
            if step_keys:
                self._last_decided[decide, key] = step_keys
            return decision

        return decide_and_follow

    def on_attempt(self, step: Step, error: ApiError | None) -> None:
        """Record how a step has ended. An API server that does not answer has refused nothing."""
        key = _key_of(step)
        if error is None:
            self.set(key, None)
        elif error.is_refusal and key in self._wanted:
            subject = self._wanted[key].requester or self._object_of(step)
            if subject:
                # Each refusal counts in the Event, which would expire otherwise.
                self.set(key, None)
                self.set(key, problems.refused_write(step, str(error), subject))

    def _object_of(self, step: Step) -> Object | None:
        if isinstance(step, steps.CreatePod):
            return step.pod
        if isinstance(step, steps.PatchObject):
            return self._informers[step.kind].items.get(step.name)
        return self._informers[kinds.POD].items.get(str(step.target))


def _key_of(step: Step) -> Hashable:
    kind = step.kind if isinstance(step, steps.PatchObject) else None
    return type(step).__name__, kind, step.target
