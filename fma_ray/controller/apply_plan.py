"""What an apply would change, and all that can be checked before any engine is touched."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

from fma_ray.capacity import feasibility
from fma_ray.cli_flags import flag_value
from fma_ray.config import Config, ConfigError, ModelConfig, changes
from fma_ray.controller.hosts import LauncherPool
from fma_ray.protocol.launcher import FileInspection, ModelCheck, ModelCheckResult
from fma_ray.protocol.revision import WeightsId
from fma_ray.scheduling.events import LauncherJoined
from fma_ray.status import Change

UNCHANGED = "Nothing was changed."
INSPECT_TIMEOUT_S = 8.0
_INSPECT_EACH_S = 0.5


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: Config
    changes: list[Change]
    weights: dict[str, WeightsId]  # Of the added and replaced models, as far as they are known.
    with_new_weights: set[str]  # Models whose folder or hub branch has changed under them.

    @property
    def new_revisions(self) -> list[str]:
        return [change.model for change in self.changes if change.kind in ("add", "replace")]


async def make(
    old: Config,
    new: Config,
    served: Mapping[str, WeightsId],
    weight_bytes: Mapping[str, int],
    launchers: LauncherPool,
) -> Plan:
    """Raise ConfigError with every problem. `served` has the weights of the present revisions."""
    config = old.model_copy(update={"models": new.models})
    fresh = {c.model for c in changes.between(old, new) if c.kind in ("add", "replace")}
    # A model that has yet to load any weights has none that could have changed.
    models = {name: m for name, m in config.models.items() if name in fresh or name in served}
    timeout_s = INSPECT_TIMEOUT_S + _INSPECT_EACH_S * len(models)
    by_launcher = (
        await launchers.ask_all(lambda launcher: launcher.inspect(models), timeout_s)
        if models
        else {}
    )
    silent = sorted(
        (launchers.members.keys() | launchers.joining | launchers.problems.keys())
        - by_launcher.keys()
    )
    if not by_launcher and silent and (fresh or (models and launchers.members)):
        raise refusal([f"The models could not be checked, because {_no_answer(silent)}."])
    files = {
        name: _merged([found[name] for found in by_launcher.values()], silent)
        for name in (models if by_launcher else ())
    }
    checks = {
        name: ModelCheck(
            config=models[name],
            flags=name in fresh,
            hub=True,
            known_commit=_known_commit(name, models[name], old, served),
        )
        for name, found in files.items()
        if found.weights and (name in fresh or served[name].commit)
    }
    results = await _ask_one(launchers, list(by_launcher), checks)
    problems: list[str] = []
    unusable: list[str] = []
    weights = {}
    for name, found in files.items():
        result = results.get(name, ModelCheckResult(commit=served.get(name, WeightsId()).commit))
        if problem := found.problem or result.problem:
            (problems if name in fresh else unusable).append(f"{name}: {problem}")
        elif found.weights:
            weights[name] = replace(found.weights, commit=result.commit)
    moved = {
        name: _weights_change(served[name], now)
        for name, now in weights.items()
        if name in served and now.differs_from(served[name])
    }
    fresh |= moved.keys()
    sizes = {**weight_bytes, **{n: files.get(n, FileInspection()).weight_bytes for n in fresh}}
    if config != old or moved:
        problems += await _misfits(old, config, sizes, launchers)
    else:  # So it was for the files' sake. Otherwise they hold up no other model's change.
        problems += unusable
    if problems:
        raise refusal(problems)
    shown = changes.between(old, config, moved)
    for change in shown:
        if change.model in fresh and not by_launcher:
            change.details.append("not checked, because there is no launcher yet")
    return Plan(
        config=config,
        changes=shown,
        weights={name: found for name, found in weights.items() if name in fresh},
        with_new_weights={n for n in moved if _source(old.models[n]) == _source(config.models[n])},
    )


def refusal(problems: list[str], outcome: str = UNCHANGED) -> ConfigError:
    return ConfigError("\n".join([*problems, outcome]))


def _no_answer(launcher_ids: list[str]) -> str:
    return f"no answer came from the launcher {', '.join(launcher_ids)}"


def _merged(found: list[FileInspection], silent: list[str]) -> FileInspection:
    """Put the nodes' answers together. A folder need not be on all of them."""
    present = [each.weights for each in found if each.weights]
    if not present:
        unsure = f" Other nodes could not be checked: {_no_answer(silent)}." if silent else ""
        return FileInspection(problem=f"{found[0].problem}{unsure}")
    local = [weights for weights in present if weights.contents] or present
    if len({weights.contents for weights in local}) > 1:
        nodes = sorted({f"{node} ({weights})" for weights in local for node in weights.copies})
        return FileInspection(problem=f"its files differ between the nodes {', '.join(nodes)}.")
    weight_bytes = max(each.weight_bytes for each in found)
    return FileInspection(
        weights=reduce(WeightsId.with_copies_of, local), weight_bytes=weight_bytes
    )


def _known_commit(
    name: str, model: ModelConfig, old: Config, served: Mapping[str, WeightsId]
) -> str:
    """While the hub is down, a branch stays at the commit that this model or another serves."""
    same = {n: w.commit for n, w in served.items() if _source(old.models[n]) == _source(model)}
    return same.get(name) or next(filter(None, same.values()), "")


def _source(model: ModelConfig) -> tuple[str, str | None]:
    return model.model, flag_value(model.args, "--revision")


async def _ask_one(
    launchers: LauncherPool, launcher_ids: list[str], checks: dict[str, ModelCheck]
) -> dict[str, ModelCheckResult]:
    """Ask one launcher after another, for an engine may be installed on only some nodes."""
    results: dict[str, ModelCheckResult] = {}
    for launcher_id in launcher_ids:
        left = {n: c for n, c in checks.items() if n not in results or not results[n].engine_ran}
        if left and (member := launchers.members.get(launcher_id)):
            results |= await member.unless_lost(member.launcher.check(left)) or {}
    lost = ModelCheckResult(problem=f"it could not be checked, because {_no_answer(launcher_ids)}.")
    return {name: results.get(name, lost) for name in checks}


def _weights_change(was: WeightsId, now: WeightsId) -> str:
    if str(was) == str(now):
        return "weights: its files have been written to, or moved"
    return f"weights: {str(was) or 'unknown'} -> {str(now) or 'unknown'}"


async def _misfits(
    old: Config, new: Config, sizes: Mapping[str, int], launchers: LauncherPool
) -> list[str]:
    owned = [
        LauncherJoined(member.id, member.node, member.capacities(new.budgets))
        for member in launchers.members.values()
        if not member.node_info.borrowed
    ]

    def misfits(config: Config) -> list[str]:
        return (
            feasibility.on_launchers(config, sizes, owned)
            if owned
            else feasibility.on_any_machine(config, sizes)
        )

    if not (now := await asyncio.to_thread(misfits, new)):
        return []
    # A node that is down may leave an unchanged model without room. That is not this change's.
    before = await asyncio.to_thread(misfits, old)
    return [problem for problem in now if problem not in before]
