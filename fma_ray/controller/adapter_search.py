"""This module asks the launchers which weights adapters have at present, and merges the answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from fma_ray.config import ModelConfig
from fma_ray.controller.launchers.pool import LauncherPool
from fma_ray.model_files.adapter import NO_DIRECTORY
from fma_ray.protocol.adapters import AdapterCheck, AdapterInspection, AdapterPin, PinsByModel
from fma_ray.protocol.revision import WeightsId

_TIMEOUT_S = 8.0
_TIMEOUT_PER_ADAPTER_S = 0.1


@dataclass(frozen=True, kw_only=True)
class FoundAdapters:
    """The launchers' answers. An adapter that none of them reported on is left out."""

    pins: PinsByModel = field(default_factory=dict)
    # By model, the kinds of engine that run it. With `engine: auto`, nodes may differ in that.
    engines: dict[str, set[str]] = field(default_factory=dict)

    def unanswered(self, asked: PinsByModel) -> PinsByModel:
        """Return those of `asked` that have no answer here."""
        left = {
            model: {name: pin for name, pin in pins.items() if name not in self.pins.get(model, ())}
            for model, pins in asked.items()
        }
        return {model: pins for model, pins in left.items() if pins}


async def find_all(
    launchers: LauncherPool, models: Mapping[str, ModelConfig], known: PinsByModel
) -> FoundAdapters:
    """Look for the `known` adapters on the nodes, and for the rest of them on the hub."""
    local = await find_on_nodes(launchers, models, known)
    if not local.engines:  # No launcher has answered, so a directory could pass for a hub name.
        return local
    on_hub = await find_on_hub(launchers, models, local.unanswered(known))
    pins = {model: local.pins.get(model, {}) | on_hub.get(model, {}) for model in known}
    return replace(local, pins=pins)


async def find_on_nodes(
    launchers: LauncherPool, models: Mapping[str, ModelConfig], known: PinsByModel
) -> FoundAdapters:
    """Ask every launcher about its node's directories. Hub names get no answer."""
    if not known:
        return FoundAdapters()
    checks = _checks(models, known)
    timeout_s = _TIMEOUT_S + _TIMEOUT_PER_ADAPTER_S * sum(map(len, known.values()))
    answers = await launchers.ask_all(lambda api: api.inspect_adapters(checks, False), timeout_s)
    return merge(list(answers.values()))


async def find_on_hub(
    launchers: LauncherPool, models: Mapping[str, ModelConfig], known: PinsByModel
) -> PinsByModel:
    """Have one launcher ask the hub."""
    for launcher in list(launchers.attached.values()) if known else ():
        call = launcher.api.inspect_adapters(_checks(models, known), True)
        if answer := await launcher.unless_lost(call):
            return merge([answer]).pins
    return {}


def merge(answers: Sequence[Mapping[str, AdapterInspection]]) -> FoundAdapters:
    """Combine the nodes' answers. An adapter's directory need not be on all of them."""
    engines = defaultdict[str, set[str]](set)
    by_model = defaultdict[str, defaultdict[str, list[AdapterPin]]](lambda: defaultdict(list))
    for answer in answers:
        for model, inspection in answer.items():
            engines[model].add(inspection.engine)
            for name, pin in inspection.pins.items():
                by_model[model][name].append(pin)
    return FoundAdapters(
        pins={
            model: {name: _merge_pins(pins) for name, pins in adapters.items()}
            for model, adapters in by_model.items()
        },
        engines=dict(engines),
    )


def _merge_pins(pins: Sequence[AdapterPin]) -> AdapterPin:
    found = [pin.weights for pin in pins if pin.weights]
    if not found:
        # A node that has the directory knows more about its problem than one that lacks it.
        return min(pins, key=lambda pin: pin.problem == NO_DIRECTORY)
    first = next(pin for pin in pins if pin.weights)
    if len({weights.contents for weights in found}) > 1:
        return AdapterPin(source=first.source, problem="its files differ between the nodes")
    return replace(first, weights=reduce(WeightsId.with_copies_of, found))


def _checks(models: Mapping[str, ModelConfig], known: PinsByModel) -> dict[str, AdapterCheck]:
    return {name: AdapterCheck(base=models[name], pins=pins) for name, pins in known.items()}
