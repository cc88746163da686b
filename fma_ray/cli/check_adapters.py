"""Checks each model's LoRA adapters against that model, for `fma check`.

An adapter on the hub is judged by its config and its header. Its weights are not downloaded.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from fma_ray.cli.check_hub import has_own_hub_settings
from fma_ray.config import Config, ModelConfig
from fma_ray.engines.driver import EngineDriver
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.model_files import adapter, adapter_hub, adapter_shapes, hub
from fma_ray.model_files.adapter_shapes import AdapterError
from fma_ray.units import format_names

_MAX_NAMED = 4


@dataclass(kw_only=True)
class AdapterFindings:
    """What was found. Adapters of one base that have the same fault share a message."""

    errors: list[str] = field(default_factory=list)
    # These are for what may be right on the server, which has other files or another token.
    warnings: list[str] = field(default_factory=list)
    lora_ranks: dict[str, int] = field(default_factory=dict)  # For each base's engine.


def check_adapters(
    config: Config, directory: Path, drivers: Mapping[str, EngineDriver]
) -> AdapterFindings:
    """Find the missing files, the wrong bases, and the ranks that are too high."""
    files = LocalFiles(directory, os.environ)
    findings = AdapterFindings()
    for name, model in config.models.items():
        if not model.adapters:
            continue
        if why_not := drivers[name].why_no_adapters(model.args):
            findings.errors.append(f"models.{name}.adapters: cannot be served, because {why_not}.")
            continue
        checker = _BaseChecker(model, drivers[name], files)
        with ThreadPoolExecutor(hub.LOOKUPS_AT_ONCE) as pool:
            verdicts = dict(
                zip(model.adapters, pool.map(checker.judge, model.adapters.values()), strict=True)
            )
        findings.errors += _messages(name, {key: each.error for key, each in verdicts.items()})
        findings.warnings += _messages(name, {key: each.warning for key, each in verdicts.items()})
        findings.lora_ranks[name] = max(each.lora_rank for each in verdicts.values())
    return findings


@dataclass(frozen=True, kw_only=True)
class _Verdict:
    error: str | None = None  # Each of these two is a clause about the adapter.
    warning: str | None = None
    lora_rank: int = 0


class _BaseChecker:
    """Judges the adapters of one base, from any thread."""

    def __init__(self, base: ModelConfig, driver: EngineDriver, files: LocalFiles) -> None:
        self._base = base
        self._driver = driver
        self._files = files
        self._shapes = adapter_shapes.of_base(files.find_model(base))
        self._outage: _Verdict | None = None  # Once the hub is silent, it is not asked again.

    def judge(self, source: str) -> _Verdict:
        path = self._files.find_adapter(source, self._base)
        try:
            if path and (self._files.resolve(source) or adapter.weights_in(path)):
                return self._judge_config(adapter.check(path, self._shapes))
            if hub.is_path(source):
                return _Verdict(warning="its directory is not on this machine")
            return _Verdict() if has_own_hub_settings(self._base) else self._ask_hub(source)
        except AdapterError as error:
            return _Verdict(error=str(error))

    def _ask_hub(self, source: str) -> _Verdict:
        if self._outage:
            return self._outage
        try:
            _, config = adapter_hub.ask_hub(*adapter.split_source(source), self._shapes)
        except AdapterError:
            raise
        except Exception as error:  # Each release of the library raises different types.
            verdict = _Verdict(warning=adapter_hub.hub_problem(error))
            if adapter_hub.is_outage(error):
                self._outage = verdict
            return verdict
        return self._judge_config(config)

    def _judge_config(self, config: adapter.AdapterConfig) -> _Verdict:
        try:
            lora_rank = self._driver.lora_rank(self._base.args, config.rank)
        except ValueError as error:
            return _Verdict(error=f"its rank of {config.rank} is too high for its base: {error}")
        note = adapter.other_base_note(config.base, self._base.model)
        return _Verdict(warning=note, lora_rank=lora_rank)


def _messages(base: str, clauses: Mapping[str, str | None]) -> list[str]:
    names_by_clause = defaultdict[str, list[str]](list)
    for name, clause in clauses.items():
        if clause:
            names_by_clause[clause].append(name)
    return [
        f"models.{base}.adapters.{format_names(names, _MAX_NAMED)}: {clause}."
        for clause, names in names_by_clause.items()
    ]
