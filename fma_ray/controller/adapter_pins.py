"""This module holds the exact weights of each adapter, so that all of its engines load the same.

Once an adapter is pinned, only an apply can give it other weights. Until then the `AdapterPinner`
keeps looking for it, so a broken directory can be fixed with no apply.
"""

from collections.abc import Mapping

from fma_ray.config import ModelConfig
from fma_ray.protocol.adapters import AdapterPin, PinsByModel


def complete(models: Mapping[str, ModelConfig], *known: PinsByModel) -> PinsByModel:
    """Return a pin for every adapter of `models`, from the first of `known` that has its source."""

    def pin(model: str, name: str, source: str) -> AdapterPin:
        candidates = (pins.get(model, {}).get(name) for pins in known)
        matching = (each for each in candidates if each and each.source == source)
        return next(matching, AdapterPin(source=source))

    return {
        model: {name: pin(model, name, source) for name, source in config.adapters.items()}
        for model, config in models.items()
        if config.adapters
    }


def updated(pins: PinsByModel, found: PinsByModel) -> PinsByModel:
    """Take in what was found, as far as that gives no pinned adapter other weights.

    What was found for a pinned adapter may still add the copies on further nodes.
    """

    def choose(pin: AdapterPin, new: AdapterPin | None) -> AdapterPin:
        if new and new.source == pin.source and (not pin.weights or new.has_weights_of(pin)):
            return new
        return pin

    return {
        model: {name: choose(pin, found.get(model, {}).get(name)) for name, pin in adapters.items()}
        for model, adapters in pins.items()
    }


def with_weights(pins: PinsByModel) -> PinsByModel:
    """Return the adapters that are pinned, which are those that are stored."""
    return _select(pins, pinned=True)


def without_weights(pins: PinsByModel) -> PinsByModel:
    return _select(pins, pinned=False)


def _select(pins: PinsByModel, *, pinned: bool) -> PinsByModel:
    selected = {
        model: {name: pin for name, pin in adapters.items() if bool(pin.weights) == pinned}
        for model, adapters in pins.items()
    }
    return {model: adapters for model, adapters in selected.items() if adapters}
