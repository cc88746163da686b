"""All that the rules may look at."""

from collections import defaultdict
from dataclasses import dataclass, field

from fma_ray.config.schema import Budgets, Kubernetes
from fma_ray.protocol.bridge import ObservedState
from k8s_bridge import names, objects
from k8s_bridge.objects import Object
from k8s_bridge.rules.configs import Parsed
from k8s_bridge.rules.steps import Answer, Question
from k8s_bridge.sharing.dra import Gpu
from k8s_bridge.sharing.ledger import Ledger


@dataclass
class Facts:
    settings: Kubernetes
    budgets: Budgets
    snapshot: ObservedState = field(default_factory=ObservedState)
    nodes: dict[str, Object] = field(default_factory=dict)
    configs: dict[str, Parsed] = field(default_factory=dict)
    gpu_map: dict[str, str] = field(default_factory=dict)
    resource_claims: dict[str, Object] = field(default_factory=dict)
    dra_gpus: dict[str, Gpu] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=Ledger)
    requesters: dict[str, Object] = field(default_factory=dict)  # By UID.
    providers: dict[str, Object] = field(default_factory=dict)  # By engine.
    # By the requester's UID, then by name. There should be one.
    bound: defaultdict[str, dict[str, Object]] = field(default_factory=lambda: defaultdict(dict))
    answers: dict[str, dict[str, Answer]] = field(default_factory=dict)  # By Pod UID and topic.
    refusals: dict[str, str] = field(default_factory=dict)  # By the API server, for a requester.
    unsettled: set[str] = field(default_factory=set)  # Claims that the snapshot may not show yet.
    engines_to_stop: set[str] = field(
        default_factory=set
    )  # Engines whose provider somebody removed.

    def see_pod(self, old: Object | None, new: Object | None) -> None:
        if old:
            self.requesters.pop(objects.uid(old), None)
            engine, requester = objects.labels(old).get(names.ENGINE, ""), objects.bound_to(old)
            if self.providers.get(engine) is old:
                del self.providers[engine]
            self.bound[requester].pop(objects.name(old), None)
            if not self.bound[requester]:
                del self.bound[requester]
            if not new or objects.uid(new) != objects.uid(old):
                self.answers.pop(objects.uid(old), None)
        if new:
            self.answers.setdefault(objects.uid(new), {})
        if new and names.ENGINE in objects.labels(new):
            self.providers[objects.labels(new)[names.ENGINE]] = new
            if requester := objects.bound_to(new):
                self.bound[requester][objects.name(new)] = new
        elif new and objects.is_requester(new):
            self.requesters[objects.uid(new)] = new

    def answer(self, question: Question) -> Answer | None:
        answer = self.answers.get(question.pod, {}).get(question.topic)
        return answer if answer and answer.question == question else None

    def done(self, question: Question) -> bool:
        answer = self.answer(question)
        return answer is not None and answer.error is None

    def node_is_gone(self, name: str) -> bool:
        return name not in self.nodes or objects.deleted_at_s(self.nodes[name]) is not None
