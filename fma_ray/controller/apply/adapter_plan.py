"""This module decides what an apply means for the models' adapters. It does no I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fma_ray.config import Config, ModelConfig
from fma_ray.controller.adapter_search import FoundAdapters
from fma_ray.engines.driver_registry import driver_for
from fma_ray.model_files.adapter import other_base_note
from fma_ray.protocol.adapters import AdapterPin, PinsByModel
from fma_ray.protocol.revision import WeightsId


@dataclass(frozen=True, kw_only=True)
class AdapterProblem:
    """An adapter that cannot be served as it is now."""

    model: str
    line: str  # For the refusal.
    is_edited: bool  # Whether the apply adds the adapter, or gives it another source.


@dataclass(frozen=True, kw_only=True)
class AdapterFindings:
    """What the launchers' answers say about the adapters of the new config. Keys are models."""

    pins: PinsByModel = field(default_factory=dict)  # Of the adapters that can be served.
    # For each adapter that keeps its source, how its weights have changed, if they have.
    weight_changes: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: dict[str, dict[str, str]] = field(default_factory=dict)  # Warnings, for each adapter.
    restarts: dict[str, str] = field(default_factory=dict)  # Why a model needs a new revision.
    problems: list[AdapterProblem] = field(default_factory=list)


def evaluate(
    old: Config,
    new: Config,
    served: PinsByModel,
    served_weights: Mapping[str, WeightsId],
    found: FoundAdapters | None,
) -> AdapterFindings:
    """Compare the adapters that are `served` with those `found`, which is None with no launcher."""
    findings = AdapterFindings()
    for name, model in new.models.items():
        before = served.get(name, {})
        if found is None:
            if name in served_weights and _edited(model, before):
                findings.restarts[name] = "adapters: their ranks are not known"
            continue
        if not model.adapters:
            continue
        _evaluate_adapters(findings, name, model, before, found.pins.get(name, {}))
        if name in old.models:
            started_for = _rank_started_for(served_weights.get(name), before)
            engines = found.engines.get(name, set())
            if why := _why_restart(model, engines, started_for, findings.pins[name]):
                findings.restarts[name] = why
    return findings


def describe_weight_change(old: WeightsId, new: WeightsId) -> str:
    if str(old) == str(new):
        return "its files have been written to, or moved"
    return f"{str(old) or 'unknown'} -> {str(new) or 'unknown'}"


def _evaluate_adapters(
    findings: AdapterFindings,
    model_name: str,
    model: ModelConfig,
    before: Mapping[str, AdapterPin],
    found: Mapping[str, AdapterPin],
) -> None:
    edited = _edited(model, before)
    pins = findings.pins[model_name] = {}
    for name, source in model.adapters.items():
        pin = found.get(name) or AdapterPin(source=source, problem="no launcher could check it")
        if pin.weights is None:
            line = f"{model_name}: adapter {name} ({source}): {pin.problem}."
            problem = AdapterProblem(model=model_name, line=line, is_edited=name in edited)
            findings.problems.append(problem)
            continue
        pins[name] = pin
        if name in edited:
            if note := other_base_note(pin.trained_on, model.model):
                findings.notes.setdefault(model_name, {})[name] = note
        elif change := _weight_change(before[name], pin.weights):
            findings.weight_changes.setdefault(model_name, {})[name] = change


def _edited(model: ModelConfig, before: Mapping[str, AdapterPin]) -> set[str]:
    return {
        name
        for name, source in model.adapters.items()
        if name not in before or before[name].source != source
    }


def _weight_change(before: AdapterPin, weights: WeightsId) -> str | None:
    if before.problem:
        return "it can be served again"
    if before.weights and weights.differs_from(before.weights):
        return describe_weight_change(before.weights, weights)
    return None


def _rank_started_for(weights: WeightsId | None, before: Mapping[str, AdapterPin]) -> int:
    """Return the rank that a revision has, or else the least that a fetch under way may give it."""
    if weights and weights.lora_rank is not None:
        return weights.lora_rank
    return max((pin.rank for pin in before.values()), default=0)


def _why_restart(
    model: ModelConfig, engines: set[str], started_for: int, pins: Mapping[str, AdapterPin]
) -> str | None:
    """Return a line for the plan, if an adapter has a higher rank than the engines can serve."""
    if not pins:
        return None
    name = max(pins, key=lambda name: pins[name].rank)
    for engine in sorted(engines):
        room, needed = (
            _engine_rank(engine, model, rank) for rank in (started_for, pins[name].rank)
        )
        if needed > room:
            present = f"ranks of up to {room}" if room else "no adapters"
            return (
                f"restart: {name} has rank {pins[name].rank}, and {engine} is set up for {present}"
            )
    return None


def _engine_rank(engine: str, model: ModelConfig, rank: int) -> int:
    try:
        return driver_for(engine).lora_rank(model.args, rank)
    except ValueError:  # The new `args` allow less, or only another node's engine takes this rank.
        return 0
