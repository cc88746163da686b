"""A random history in which most models can share engines."""

from dataclasses import replace

from fma_ray.protocol.engine import (
    DrainIncomplete,
    EngineSlept,
    EngineState,
    StartKind,
    WakeDeferred,
)
from fma_ray.protocol.launcher import SwapRefused
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.swap import EngineGroup
from fma_ray.scheduling import actions, events
from tests.scheduling.random_history import FAULT, RandomHistory

MEMBERS = "abcdefhi"  # Those with the same share are one group. The last two pause badly.


class SharingHistory(RandomHistory):
    """Also carries out swaps, and asserts that no request meets another model's weights."""

    image_bytes = dict.fromkeys(MEMBERS, 20) | {"g": 50}

    def __init__(self, seed):
        self.swaps = 0
        self.before_swap = {}
        self.shares = ("0.3", "0.3", "0.3", "0.1") if seed % 2 else ("1", "1", "1", "0.5")
        self.usable_launchers = ("left", "right") if seed % 4 == 1 else ("mixed", "borrowed")
        super().__init__(seed)

    def add_or_remove(self, launcher):
        """Keep to a few devices, so that the models have to share."""
        if launcher in self.usable_launchers:
            super().add_or_remove(launcher)

    def handle(self, event):
        """Have starts seem slow, as they are. Here they take no longer than any operation."""
        for model in self.scheduler._state.models:
            model.history.cost_s[EngineState.STARTING] = 300
        super().handle(event)

    def group_of(self, model, policy):
        if model not in MEMBERS or policy is None:
            return None
        return EngineGroup(str(policy.share), lora_rank=16 if model in "abc" else 0)

    def apply(self, action):
        match action:
            case actions.DropImage(engine=key, revision=revision):
                del self.engines[key].kept[revision]
                if key in self.before_swap:
                    self.before_swap[key].kept.pop(revision, None)
            case actions.Swap():
                self.apply_swap(action)
            case _:
                super().apply(action)

    def apply_swap(self, action):
        engine, options = self.engines[action.engine], action.options
        policy = self.policies[action.model]
        assert (engine.open, engine.in_flight) == (False, 0), "requests would meet other weights"
        assert action.engine not in self.under_way(actions.Sleep, actions.Swap, actions.MoveImage)
        assert engine.has_slept
        assert engine.share == policy.share or (policy.has_auto_share and engine.share.devices == 1)
        before = replace(engine, kept=dict(engine.kept))
        if kept := engine.kept.pop((action.model, policy.revision), None):
            assert kept.tier is options.tier
        else:
            assert options.wake
            assert (action.launcher, action.model, policy.revision) in self.fetched
        if options.keep_previous:
            engine.kept[engine.model, engine.policy.revision] = engine.image(engine.tier)
        engine.model, engine.policy, engine.tier = action.model, policy, options.tier
        self.check_node_of(engine.launcher)
        if options.wake:
            self.swaps += 1
            self.before_swap[action.engine] = before
            engine.asleep = False
            if before.asleep:  # An awake engine has its device memory already.
                self.check_residue(engine.devices)
            self.operations.append(action)
        else:
            assert engine.asleep

    def finish(self, operation):
        key = getattr(operation, "engine", None)
        engine = self.engines.get(key)
        if engine and isinstance(operation, actions.Swap):
            return self.finish_swap(key, engine)
        if not (engine and isinstance(operation, actions.Sleep) and operation.swap_follows):
            return super().finish(operation)
        assert engine.tier is not Tier.DEVICE
        if self.is_drain_incomplete(operation, engine):
            return self.send(DrainIncomplete(key, engine.stats(key)))
        engine.in_flight = 0
        return self.send(EngineSlept(key, engine.memory, engine.stats(key)))

    def finish_swap(self, key, engine):
        before = self.before_swap.pop(key)
        if self.random.random() < 0.1:
            self.engines[key] = before
            is_deferred = before.asleep and self.random.random() < 0.5
            return self.send(WakeDeferred(key, {}) if is_deferred else SwapRefused(key, FAULT))
        engine.open = True
        engine.tickets = 0
        return self.send(events.EngineReady(key, StartKind.HOT, engine.memory))
