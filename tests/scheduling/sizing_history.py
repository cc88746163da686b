"""A random history in which most shares are automatic, and some engines cannot sleep.

The real planning function makes the plans, from sizes that keep changing as measurements would.
"""

from dataclasses import replace

from fma_ray.capacity import auto_shares, pools
from fma_ray.capacity.auto_shares import Demand
from fma_ray.protocol.profile import ModelKind, ModelProfile, ShareTooSmall
from fma_ray.protocol.shares import Share
from fma_ray.scheduling import actions, events
from fma_ray.scheduling.state.model_record_table import SIZING_S
from tests.scheduling.random_history import FAULT, LAUNCHERS, RandomHistory
from tests.scheduling.sharing_history import SharingHistory
from tests.scheduling.world import GIB

AUTOMATIC = "abcdefi"  # The others may be reserved, as only Kubernetes' models are.
CANNOT_SLEEP = "eij"
CHAT = "abe"


class SizingHistory(RandomHistory):
    """Also plans shares, and asserts that each start has the one that is planned for it."""

    shares = ("0.3", "0.1", "0.1", "1")

    def __init__(self, seed):
        # With the small sizes, all models often fit together.
        self.weights_gib = (1, 2, 4, 10) if seed % 3 else (1, 4, 20, 50, 100)
        self.weights = {}
        self.unsized_since_s = {}
        self.sized_at_s = {}
        self.replaced = 0
        super().__init__(seed)

    def possible_steps(self):
        starts = [op for op in self.operations if isinstance(op, actions.Start)]
        return [
            *super().possible_steps(),
            (self.measure, 2, True),
            (self.finish_sizing, 10, self.unsized_since_s),
            (self.run_out_of_memory, 2, starts),
        ]

    def send(self, event):
        if isinstance(event, events.ModelsConfigured):
            self.plan()
        super().send(event)

    def plan(self):
        owned = (LAUNCHERS[name] for name in sorted(self.launchers - {"borrowed"}))
        devices = [pools.LauncherDevices(capacities=[*each.capacities.values()]) for each in owned]
        demands = {name: self.demand_of(name) for name in self.policies}
        plans = {pool.capacity: auto_shares.plan(demands, pool) for pool in pools.pools_of(devices)}
        for name, policy in self.policies.items():
            is_sized = name not in self.unsized_since_s
            planned = {capacity: plan[name] for capacity, plan in plans.items() if is_sized}
            self.policies[name] = replace(policy, planned=planned, is_sized=is_sized)

    def demand_of(self, name):
        policy = self.policies[name]
        profile = ModelProfile(
            kind=ModelKind.GENERATE if name in CHAT else ModelKind.EMBED,
            weight_bytes=self.weights[name],
            device_counts=(1, 2),
        )
        share = None if policy.has_auto_share else policy.share
        return Demand(profile=profile, share=share, min_replicas=policy.min_replicas)

    def new_policy(self, model):
        policy = replace(super().new_policy(model), can_sleep=model not in CANNOT_SLEEP)
        self.weights[model] = self.random.choice(self.weights_gib) * GIB
        self.sized_at_s[model] = self.now_s
        self.unsized_since_s.pop(model, None)
        if model not in AUTOMATIC:
            return policy
        # `gpu: 1` is the same revision as `gpu: auto`.
        policy = replace(policy, share=Share(), revision=policy.revision[-1])
        if self.random.random() < 0.1:
            return policy
        old = self.policies.get(model)
        if (old is None or old.revision != policy.revision) and self.random.random() < 0.5:
            self.unsized_since_s[model] = self.now_s
        return replace(policy, has_auto_share=True)

    def reservable_models(self):
        return [model for model in self.policies if model not in AUTOMATIC]

    def add_or_remove(self, launcher):
        super().add_or_remove(launcher)
        self.configure([])

    def measure(self):
        model = self.random.choice(AUTOMATIC)
        self.weights[model] = int(self.weights[model] * self.random.uniform(0.7, 1.4))
        self.configure([])

    def finish_sizing(self):
        model = self.random.choice(list(self.unsized_since_s))
        del self.unsized_since_s[model]
        self.sized_at_s[model] = self.now_s
        self.configure([])

    def run_out_of_memory(self):
        start = self.random.choice([op for op in self.operations if isinstance(op, actions.Start)])
        if start.model in AUTOMATIC and start.engine in self.engines:
            self.weights[start.model] *= 2
            self.configure([])
            self.operations.remove(start)
            del self.engines[start.engine]
            self.send(ShareTooSmall(engine=start.engine, error=FAULT))

    def settle(self):
        while self.unsized_since_s:
            self.finish_sizing()
        super().settle()

    def may_wait_until_s(self, waiter):
        since_s = self.unsized_since_s.get(waiter.model)
        sized_at_s = self.sized_at_s[waiter.model] if since_s is None else since_s + SIZING_S
        return max(super().may_wait_until_s(waiter), sized_at_s)

    def apply(self, action):
        if isinstance(action, actions.RecordEvent) and action.kind is actions.EventKind.STOP:
            self.replaced += "needs the room" in action.reason
        if isinstance(action, actions.Sleep):
            assert self.engines[action.engine].policy.can_sleep
        super().apply(action)

    def apply_start(self, action):
        since_s = self.unsized_since_s.get(action.model)
        assert since_s is None or self.now_s >= since_s + SIZING_S, "started before it was sized"
        super().apply_start(action)


class SizingAndSharingHistory(SizingHistory, SharingHistory):
    """Models with automatic shares that also share engines."""

    def group_of(self, model, policy):
        group = super().group_of(model, policy)
        if group is None or not policy.can_sleep:
            return None
        return replace(group, key="automatic") if policy.has_auto_share else group
