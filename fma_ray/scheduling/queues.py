"""Who waits for what. A model has at most one demand, which stands in the queue of one node."""

from fma_ray.scheduling.state import Demand, Slot


class Queues:
    def __init__(self) -> None:
        self.demands: dict[str, Demand] = {}
        self._wanted_by: dict[str, Demand] = {}

    def open(self, model: str, slot: Slot) -> Demand:
        demand = self.demands[model] = slot.node.queue[model] = Demand(model, slot, {})
        return demand

    def join(self, demand: Demand, waiter: str, *, ticket: bool) -> None:
        demand.waiters[waiter] = ticket
        self._wanted_by[waiter] = demand

    def leave(self, waiter: str) -> None:
        if demand := self._wanted_by.pop(waiter, None):
            del demand.waiters[waiter]
            if not demand.waiters:
                self.close(demand.model)

    def close(self, model: str) -> dict[str, bool]:
        """Return the model's waiters, who are now the caller's to answer."""
        if not (demand := self.demands.pop(model, None)):
            return {}
        del demand.slot.node.queue[model]
        for waiter in demand.waiters:
            del self._wanted_by[waiter]
        return demand.waiters
