"""Finds which models share an engine, and why similar ones do not, for `fma check`.

Two models are *similar* if their tensors have the same names and shapes. Only the models whose
weights are on this machine can be compared.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fma_ray.cli import local_weights
from fma_ray.config import Config
from fma_ray.engines.driver import EngineDriver
from fma_ray.launcher.groups import signature_of
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.model_files import checkpoint
from fma_ray.model_files.signature import NoSignatureError, Signature
from fma_ray.protocol.swap import EngineGroup
from fma_ray.units import format_names

_MAX_NAMED = 6
_MAX_DIFFERENCES = 3
_MAX_REASONS = 10


@dataclass(kw_only=True)
class Comparison:
    """What this machine's files show about a config's models. Each mapping is by model."""

    signatures: dict[str, Signature] = field(default_factory=dict)  # Of those that can share.
    why_alone: dict[str, str] = field(default_factory=dict)  # A clause for each of the others.
    shapes: dict[str, int] = field(default_factory=dict)  # It is equal for similar models.
    absent: list[str] = field(default_factory=list)  # Their weights are not on this machine.


def compare(config: Config, directory: Path, drivers: Mapping[str, EngineDriver]) -> Comparison:
    """Read the signature of each model that has a built-in engine, as its launcher would."""
    files = LocalFiles(directory, os.environ)
    found = Comparison()
    for name, model in config.models.items():
        if not model.has_built_in_engine:
            continue
        path = files.find_model(model)
        if path is None or not checkpoint.read(path).file_bytes:
            found.absent.append(name)
            continue
        if shapes := _shapes(path):
            found.shapes[name] = hash(shapes)
        try:
            inputs = files.input_files(model)
            found.signatures[name] = signature_of(model, drivers[name], path, inputs)
        except NoSignatureError as error:
            found.why_alone[name] = str(error)
    return found


def groups(config: Config, directory: Path) -> dict[str, EngineGroup]:
    """Return the group that each model would have on GPUs, if it can share an engine."""
    found = compare(config, directory, local_weights.drivers(config, on_gpus=True))
    return {name: EngineGroup(signature.key) for name, signature in found.signatures.items()}


def describe(comparison: Comparison) -> Iterator[str]:
    """Yield the lines of the report. There are none if no two models could be similar."""
    by_key = defaultdict[str, list[str]](list)
    for name, signature in comparison.signatures.items():
        by_key[signature.key].append(name)
    largest_first = sorted(by_key.values(), key=len, reverse=True)
    if shared := [group for group in largest_first if len(group) > 1]:
        yield "The models on each line share an engine:"
        yield from (f"  {format_names(group, _MAX_NAMED)}" for group in shared)
    if reasons := _reasons_for_parting(comparison, largest_first):
        yield "These are similar to other models, but do not share their engine:"
        for reason, names in list(reasons.items())[:_MAX_REASONS]:
            yield f"  {format_names(names, _MAX_NAMED)}: {reason}"
        if further := sum(map(len, list(reasons.values())[_MAX_REASONS:])):
            yield f"  and {further} more"
    if comparison.absent and len([*comparison.absent, *comparison.shapes]) > 1:
        absent = format_names(comparison.absent, _MAX_NAMED)
        yield f"Not compared for a shared engine, because the weights are not here yet: {absent}"


def _reasons_for_parting(
    comparison: Comparison, largest_first: list[list[str]]
) -> dict[str, list[str]]:
    """Return the models that are not in the largest group of similar ones, by their reason."""
    signatures, shapes = comparison.signatures, comparison.shapes
    reasons = defaultdict[str, list[str]](list)
    examples: dict[int, str] = {}  # For each kind of model, one from its largest group.
    for group in largest_first:
        example = examples.setdefault(shapes[group[0]], group[0])
        if differences := signatures[group[0]].differences(signatures[example]):
            where = format_names(differences, _MAX_DIFFERENCES)
            reasons[f"it differs from {example} in {where}"] += group
    similar_counts = Counter(shapes.values())
    for name, reason in comparison.why_alone.items():
        if name in shapes and similar_counts[shapes[name]] > 1:
            reasons[reason].append(name)
    return reasons


def _shapes(directory: Path) -> frozenset[tuple[str, str]]:
    return frozenset(
        (tensor.name, str(tensor.shape))
        for file in checkpoint.weight_files(directory)
        for tensor in checkpoint.tensor_ranges(file)
    )
