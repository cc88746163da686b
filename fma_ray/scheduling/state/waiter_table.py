"""The requests and commands that wait. Each is answered exactly once, unless it is cancelled."""

import math
from collections.abc import Iterable

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import EngineState, StartKind
from fma_ray.scheduling import actions
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.engine_record import EngineRecord
from fma_ray.scheduling.state.model_record import ModelRecord, Waiter


class WaiterTable:
    """Queues requests on their models and commands on their engines, and answers them."""

    def __init__(self, changes: ChangeSet) -> None:
        self._changes = changes
        self._model_of: dict[str, ModelRecord] = {}  # For each request that waits.

    @property
    def models_awaiting_devices(self) -> list[ModelRecord]:
        return [model for model in dict.fromkeys(self._model_of.values()) if model.device_waiters]

    # Requests

    def enqueue(self, model: ModelRecord, waiter_id: str, waiter: Waiter) -> None:
        if not model.waiters:  # Later ones change no plan: they share the first one's activation.
            self._changes.mark_model(model)
        model.waiters[waiter_id] = waiter
        self._model_of[waiter_id] = model

    def cancel(self, waiter_id: str) -> None:
        """Forget a request without an answer. A start that is under way goes on."""
        if model := self._model_of.get(waiter_id):
            self._dequeue(waiter_id)
            self._changes.mark_model(model)
            if model.activation:  # Its place in the queue depends on its oldest request.
                self._changes.mark(model.activation)

    def admit(
        self, waiter_id: str, engine: EngineRecord, start: StartKind, *, ticket: bool
    ) -> None:
        """Send a request to `engine`. With a ticket, a drain waits for it to arrive."""
        self._dequeue(waiter_id)
        engine.used_at_s = self._changes.now_s
        # Otherwise the release of its idle node would look like a shortage, and be undone.
        engine.model.no_place_at_s = -math.inf
        if ticket:
            engine.tickets += 1
            engine.last_ticket_s = engine.arrival_at_s = self._changes.now_s
        self._changes.mark(engine)
        self._changes.emit(actions.Admit(waiter=waiter_id, engine=engine.id, start=start))

    def admit_all(self, engine: EngineRecord, start: StartKind) -> None:
        """Send the whole queue of the engine's model to it."""
        for waiter_id, waiter in list(engine.model.waiters.items()):
            self.admit(waiter_id, engine, start, ticket=waiter.ticket)

    def reject(self, waiter_id: str, error: FmaError) -> None:
        """Answer a request or a command with an error, whether or not it has been queued."""
        if model := self._model_of.get(waiter_id):
            self._dequeue(waiter_id)
            self._changes.mark_model(model)
        self._changes.emit(actions.Reject(waiter=waiter_id, error=error))

    def reject_all(self, waiter_ids: Iterable[str], error: FmaError) -> None:
        for waiter_id in list(waiter_ids):
            self.reject(waiter_id, error)

    def await_device(self, model: ModelRecord, *, from_worker: bool) -> None:
        """Take the model's requests out of its queue, to wait until there is a device for it."""
        model.awaits_worker = from_worker
        if model.waiters:
            first_s = min(waiter.device_deadline_s for waiter in model.waiters.values())
            model.device_deadline_s = min(model.device_deadline_s, first_s)
            model.device_waiters |= model.waiters
            model.waiters = {}
            self._changes.mark_model(model)

    def trim_device_waiters(self, model: ModelRecord, room: int, error: FmaError) -> None:
        """Reject the requests that have waited too long for a device, and all beyond `room`."""
        now_s = self._changes.now_s
        if now_s < model.device_deadline_s and len(model.device_waiters) <= room:
            return  # Each arrival comes here, so it must not scan the queue.
        model.device_deadline_s = math.inf
        for waiter_id, waiter in list(model.device_waiters.items()):
            if room and now_s < waiter.device_deadline_s:
                room -= 1
                model.device_deadline_s = min(model.device_deadline_s, waiter.device_deadline_s)
            else:
                self.reject(waiter_id, error)

    def take_device_waiters(self, model: ModelRecord) -> dict[str, Waiter]:
        """Remove and return the requests that waited for a device, to be submitted again."""
        waiters = dict(model.device_waiters)
        for waiter_id in waiters:
            self._dequeue(waiter_id)
        self._changes.mark_model(model)
        return waiters

    def _dequeue(self, waiter_id: str) -> None:
        if model := self._model_of.pop(waiter_id, None):
            model.waiters.pop(waiter_id, None)
            model.device_waiters.pop(waiter_id, None)

    # Commands

    def add_command(self, waiter_id: str, engines: list[EngineRecord], target: EngineState) -> None:
        """Have a command confirmed once all of `engines` have reached `target`."""
        for engine in engines:
            engine.commands[waiter_id] = target
            self._changes.mark(engine)
        if not engines:
            self._changes.emit(actions.ConfirmCommand(waiter=waiter_id))

    def settle_commands(
        self, engine: EngineRecord, reached: EngineState, error: FmaError | None = None
    ) -> None:
        """Answer the commands that waited only for `engine` to reach this state.

        With `error` it has failed to, and its commands are rejected at once.
        """
        for waiter_id in [key for key, target in engine.commands.items() if target is reached]:
            del engine.commands[waiter_id]
            replicas = engine.model.engines
            if error:
                for replica in replicas:
                    replica.commands.pop(waiter_id, None)
                self._changes.emit(actions.Reject(waiter=waiter_id, error=error))
            elif not any(waiter_id in replica.commands for replica in replicas):
                self._changes.emit(actions.ConfirmCommand(waiter=waiter_id))
