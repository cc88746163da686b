"""The engines of each group, the images that they keep for other models, and their swaps."""

from collections.abc import Collection
from dataclasses import replace

from fma_ray.protocol.engine import DiscoveredEngine, EngineState
from fma_ray.protocol.memory import SleeperMemory, WeightImage
from fma_ray.protocol.swap import EngineGroup, KeptImage, SwapOptions
from fma_ray.scheduling import actions
from fma_ray.scheduling.actions import Budget, EventKind
from fma_ray.scheduling.state.activation import PREWARMING, PendingActivation
from fma_ray.scheduling.state.activation_queues import ActivationQueues
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.engine_record import EngineRecord, SwapUnderWay
from fma_ray.scheduling.state.engine_record_table import EngineRecordTable
from fma_ray.scheduling.state.memory_accounts import MemoryAccounts
from fma_ray.scheduling.state.model_record import ModelRecord
from fma_ray.scheduling.state.model_record_table import ModelRecordTable
from fma_ray.scheduling.state.waiter_table import WaiterTable


class SharedEngines:
    """Moves engines between the models of a group, and charges nodes for the kept images."""

    def __init__(
        self,
        changes: ChangeSet,
        *,
        models: ModelRecordTable,
        engines: EngineRecordTable,
        activations: ActivationQueues,
        waiters: WaiterTable,
        memory: MemoryAccounts,
    ) -> None:
        self._changes = changes
        self._models = models
        self._engines = engines
        self._activations = activations
        self._waiters = waiters
        self._memory = memory
        self._by_key: dict[str, dict[EngineRecord, None]] = {}

    # Groups

    def engines_for(self, model: ModelRecord) -> Collection[EngineRecord]:
        """Return the engines whose group has the same key as the model's."""
        return self._by_key.get(model.group.key, ()) if model.group else ()

    def set_group(self, engine: EngineRecord, group: EngineGroup | None) -> None:
        """Record which models the engine can swap in. While it starts, that is an expectation."""
        if group == engine.group:
            return
        if engine.group:
            del self._by_key[engine.group.key][engine]
            if not self._by_key[engine.group.key]:
                del self._by_key[engine.group.key]
        if group:
            self._by_key.setdefault(group.key, {})[engine] = None
        engine.group = group
        self._changes.mark(engine)
        self._changes.mark_models_queued_on(engine.portions)

    def adopt(self, engine: EngineRecord, found: DiscoveredEngine) -> None:
        """Take over a running engine's group, and those of its images that are still of use."""
        self.set_group(engine, found.group)
        for kept in found.kept:
            name, revision = kept.revision
            model = self._models.get(name)
            if model and not model.removed and model.policy.revision == revision:
                self._keep(engine, model, kept)
            else:
                self._changes.emit(actions.DropImage(engine.launcher, engine.id, kept.revision))
        for model in engine.kept if engine.retired else (engine.model, *engine.kept):
            self._models.record_group(model, model.group or found.group)

    def forget(self, engine: EngineRecord) -> None:
        """Forget the group and the images of an engine that has exited."""
        for model in list(engine.kept):
            self._take_out(engine, model)
            self._changes.log(engine, EventKind.DROP, "its engine has ended", model=model)
        self.set_group(engine, None)

    # Kept images

    def drop(
        self, engine: EngineRecord, model: ModelRecord, reason: str, budget: Budget | None = None
    ) -> None:
        """Order the engine to free the image that it keeps for `model`."""
        kept = self._take_out(engine, model)
        self._changes.log(engine, EventKind.DROP, reason, budget, model=model)
        self._changes.emit(actions.DropImage(engine.launcher, engine.id, kept.revision))
        self._memory.retry_host_memory_waits(engine.node)

    def drop_all(self, model: ModelRecord, reason: str) -> None:
        """Drop the model's kept images, and see that no refused swap gives it an engine back."""
        for engine in list(model.kept_in):
            self.drop(engine, model, reason)
        for engine in self.engines_for(model):
            if engine.swap and engine.swap.previous is model:
                engine.swap = engine.swap._replace(why_previous_left=reason)
                self._changes.mark(engine)

    def reassign_images(self, trial: ModelRecord, model: ModelRecord) -> None:
        """Make a trial's kept images those of the model that takes over its revision."""
        for engine in list(trial.kept_in):
            self._keep(engine, model, self._take_out(engine, trial))
        for engine in self.engines_for(trial):
            if engine.swap and engine.swap.previous is trial:
                engine.swap = engine.swap._replace(previous=model)
                self._changes.mark(engine)

    def record_move(self, engine: EngineRecord, image: WeightImage | None) -> None:
        """Record that the engine's image is now `image`, also for the models with equal weights."""
        for model, kept in list(engine.kept.items()):
            if image and kept.image == engine.memory.image:
                self._keep(engine, model, replace(self._take_out(engine, model), image=image))

    # Swaps

    def begin_swap(
        self, activation: PendingActivation, image: WeightImage, reason: str, *, keep: bool
    ) -> None:
        """Order the activation's swap, after which the engine's image is expected to be `image`."""
        engine, model, now_s = activation.engine, activation.model, self._changes.now_s
        assert engine is not None
        previous, previous_image = engine.model, engine.memory.image
        assert previous_image is not None
        engine.swap = SwapUnderWay(
            previous=previous,
            previous_image=previous_image,
            kept=engine.kept.get(model),
            was_awake=engine.state is EngineState.SLEEPING,
        )
        if engine.was_used_lately(now_s):
            waited_s = engine.used_at_s - max(activation.since_s, engine.started_at_s)
            model.history.contested_swaps.increase(max(1, waited_s), now_s)
        if not keep:
            reason_for_drop = f"{model.name} needs its room"
            self._changes.log(engine, EventKind.DROP, reason_for_drop, Budget.of(image.tier))
        self._activations.dequeue(model)
        self._turn(engine, model, image)
        if keep:
            self._keep(engine, previous, KeptImage(previous.revision_key, previous_image))
        engine.prewarm = activation.trigger if activation.trigger in PREWARMING else None
        self._engines.enter(engine, EngineState.WAKING)
        self._changes.log(engine, EventKind.SWAP, f"{reason}; it takes {previous.name}'s place")
        options = SwapOptions(tier=image.tier, keep_previous=keep)
        self._changes.emit(actions.Swap(engine.launcher, engine.id, model.name, options))

    def undo_swap(self, engine: EngineRecord) -> None:
        """Give the engine back to its previous model, because its swap has not taken place."""
        swap, model = engine.swap, engine.model
        assert swap is not None
        was_given_up = engine.terminating
        self._engines.enter(engine, EngineState.DRAINING if swap.was_awake else EngineState.ASLEEP)
        self._turn(engine, self._models.get_or_create(swap.previous.name), swap.previous_image)
        engine.swap = None
        if swap.kept:
            self._keep(engine, model, swap.kept)
            if was_given_up:
                self.drop(engine, model, "its model was stopped or changed")
        if swap.why_previous_left:
            self._engines.retire(engine, swap.why_previous_left)
        elif swap.was_awake:  # An administrator may have been told that its model sleeps.
            self._engines.set_target_state(engine, EngineState.ASLEEP, "a swap has been refused")

    def hand_over(self, engine: EngineRecord, model: ModelRecord) -> None:
        """Give a sleeper that is to be stopped to a model whose image it keeps, instead."""
        assert engine.target is not None
        reason = f"{engine.target.reason}; its engine stays for {model.name}"
        self._changes.log(engine, EventKind.STOP, reason)
        image = engine.kept[model].image
        self._turn(engine, model, image)
        options = SwapOptions(tier=image.tier, keep_previous=False, wake=False)
        self._changes.emit(actions.Swap(engine.launcher, engine.id, model.name, options))
        self._memory.retry_host_memory_waits(engine.node)

    def _turn(self, engine: EngineRecord, model: ModelRecord, image: WeightImage) -> None:
        """Make the engine the model's, and forget all that was wanted of it for another."""
        self._waiters.settle_commands(engine, EngineState.ASLEEP)
        self._waiters.settle_commands(engine, EngineState.STOPPING)
        if model in engine.kept:
            self._take_out(engine, model)
        self._engines.reassign(engine, model)
        self._memory.record(engine, replace(engine.memory, image=image))
        engine.target = engine.prewarm = None
        engine.retired = engine.pinned = False
        engine.shares_image = True
        engine.tickets = 0

    def _keep(self, engine: EngineRecord, model: ModelRecord, kept: KeptImage) -> None:
        engine.kept[model] = kept
        model.kept_in.append(engine)
        engine.node.charge(SleeperMemory(image=kept.image))
        self._changes.mark(engine)
        self._changes.mark_model(model)

    def _take_out(self, engine: EngineRecord, model: ModelRecord) -> KeptImage:
        kept = engine.kept.pop(model)
        model.kept_in.remove(engine)
        engine.node.refund(SleeperMemory(image=kept.image))
        self._changes.mark(engine)
        self._changes.mark_model(model)
        if engine.terminating:  # Without kept images it is stopped, and no swap can wait for it.
            self._changes.mark_models_queued_on(engine.portions)
        return kept
