"""Models being added, changed and removed."""

from collections.abc import Iterable
from dataclasses import replace

from fma_ray.protocol.engine import StartKind
from fma_ray.scheduling import waiters
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.events import ModelsConfigured
from fma_ray.scheduling.spares import Spares
from fma_ray.scheduling.state import Engine, Model


def configured(books: Books, spares: Spares, event: ModelsConfigured) -> None:
    policies = event.policies
    handed_over = {name: _take_engines(books.model(old)) for old, name in event.promoted.items()}
    for model in books.models.values():
        if not (model.removed or model.name in policies):
            _retire(books, spares, model, "its model was removed")
            model.removed, model.policy = True, replace(model.policy, min_replicas=0)
            waiters.hold_or_refuse(books, model, waiters.gone(model.name))
    books.placement.keep_launchers_whole = any(p.share.devices > 1 for p in policies.values())
    changed = []
    for name, policy in policies.items():
        model = books.model(name)
        if policy == model.policy and not model.removed:
            continue
        if policy.revision != model.policy.revision:
            _retire(books, spares, model, "its model was changed")
        model.policy, model.removed = policy, False
        spares.call_off(model)
        spares.preload(model)
        changed.append(model)
        books.touched_slots |= dict.fromkeys(model.demand.slots if model.demand else ())
    for name, (engines, fetched, weight_bytes) in handed_over.items():
        model = books.models[name]
        model.fetched, model.weight_bytes = fetched, weight_bytes
        for engine in engines:
            engine.model = model
            model.engines.append(engine)
            books.touch(engine)
            if engine.serving:
                books.grant_all(engine, engine.start or StartKind.AWAKE)
    review_in_packing_order(books, changed)


def review_in_packing_order(books: Books, models: Iterable[Model]) -> None:
    """Claims that go are released before new ones look for room, and those the largest first."""
    capacities = [shape.capacity for shape in books.placement.shapes]

    def order(model: Model) -> tuple[bool, int]:
        share = model.policy.share
        size = share.devices * max(
            (capacity.share_bytes(share) for capacity in capacities), default=0
        )
        return not any(engine.pinned for engine in model.engines), -size

    for model in sorted(models, key=order):
        books.touched_models.pop(model, None)
        books.touched_models[model] = None


def _take_engines(model: Model) -> tuple[list[Engine], dict[str, None], int]:
    """Return its engines, the hosts that have its weights, and their size."""
    engines = [engine for engine in model.engines if not engine.retired]
    model.engines = [engine for engine in model.engines if engine.retired]
    return engines, dict(model.fetched), model.weight_bytes


def _retire(books: Books, spares: Spares, model: Model, why: str) -> None:
    waiters.call_off_starts(books, spares, model)
    model.fetched.clear()
    model.weight_bytes = 0
    for engine in model.engines:
        books.retire(engine, why)
