"""This module checks an apply against the launchers, before any engine is touched.

It only gathers the facts. `plan.py` decides what they mean.
"""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import replace

from fma_ray.capacity import feasibility, pools
from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.config import Config, ModelConfig
from fma_ray.controller import adapter_pins, adapter_search
from fma_ray.controller.apply import adapter_plan, plan
from fma_ray.controller.apply.adapter_plan import AdapterFindings
from fma_ray.controller.apply.plan import ApplyPlan, Findings, Proposal
from fma_ray.controller.context import Context
from fma_ray.controller.launchers.pool import LauncherPool
from fma_ray.controller.sizing import search
from fma_ray.controller.sizing.planning import device_kind
from fma_ray.controller.sizing.profiles import UNKNOWN, Profiles
from fma_ray.protocol.launcher import FileInspection, ModelCheck, ModelCheckResult
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.revision import WeightsId
from fma_ray.scheduling.events import LauncherJoined

INSPECT_TIMEOUT_S = 8.0
_INSPECT_TIMEOUT_PER_MODEL_S = 0.5


async def make_plan(context: Context, requested: Config) -> ApplyPlan:
    """Return what applying `requested` would change, or raise ConfigError with every problem."""
    launchers = context.launchers
    proposal = Proposal.of(context.registry.current.config, requested, _served_weights(context))
    weight_bytes = {model.name: model.weight_bytes for model in context.queries.models()}

    by_launcher = await _inspect_files(launchers, proposal.models_to_inspect)
    expected = launchers.attached.keys() | launchers.joining | launchers.problems.keys()
    silent = sorted(expected - by_launcher.keys())
    files = plan.merge_inspections(
        proposal, by_launcher, silent, any_attached=bool(launchers.attached)
    )

    results = await _run_checks(launchers, list(by_launcher), plan.checks_needed(proposal, files))
    findings = plan.evaluate(proposal, files, results, await _check_adapters(context, proposal))

    served = _served_profiles(context)
    profiles = await _find_profiles(launchers, by_launcher.keys(), proposal, findings)
    fit_problems = await _new_fit_problems(
        launchers, proposal, findings, weight_bytes, served, served | profiles
    )
    decided = plan.decide(proposal, findings, fit_problems, checked=bool(by_launcher))
    return replace(decided, profiles=profiles)


def _served_weights(context: Context) -> dict[str, WeightsId]:
    models = context.registry.current
    known = context.registry.weights
    found = {name: known.get(models.revisions[name]) for name in models.config.models}
    return {name: weights for name, weights in found.items() if weights}


def _served_profiles(context: Context) -> dict[str, Profiles]:
    models, known = context.registry.current, context.registry.profiles
    keys = {name: models.keys[name] for name in models.config.models}
    return {
        name: {device: known.for_planning(key, device) for device in known.estimates(key)}
        for name, key in keys.items()
    }


async def _find_profiles(
    launchers: LauncherPool, answering: Collection[str], proposal: Proposal, findings: Findings
) -> dict[str, Profiles]:
    """Ask the launchers that have answered so far about the models that get new revisions."""
    renewed = proposal.edited | findings.weight_changes.keys() | findings.adapters.restarts.keys()
    models = {name: proposal.new.models[name] for name in renewed - findings.problems.keys()}
    by_kind = {
        device: [launcher for launcher in alike if launcher.id in answering]
        for device, alike in launchers.by_device_kind.items()
    }
    return await search.find_all({kind: each for kind, each in by_kind.items() if each}, models)


async def _inspect_files(
    launchers: LauncherPool, models: Mapping[str, ModelConfig]
) -> dict[str, dict[str, FileInspection]]:
    """Ask every launcher what its node has of the models' files."""
    if not models:
        return {}
    timeout_s = INSPECT_TIMEOUT_S + _INSPECT_TIMEOUT_PER_MODEL_S * len(models)
    return await launchers.ask_all(lambda launcher: launcher.inspect(models), timeout_s)


async def _check_adapters(context: Context, proposal: Proposal) -> AdapterFindings:
    """Find the present weights of every adapter, and compare them with the served ones."""
    served = context.registry.adapters
    models = proposal.new.models
    found = None
    if context.launchers.attached:
        known = adapter_pins.complete(models, served)
        found = await adapter_search.find_all(context.launchers, models, known)
    return adapter_plan.evaluate(proposal.old, proposal.new, served, proposal.served_weights, found)


async def _run_checks(
    launchers: LauncherPool, launcher_ids: list[str], checks: dict[str, ModelCheck]
) -> dict[str, ModelCheckResult]:
    """Ask one launcher after another, because an engine may be installed on only some nodes."""
    results: dict[str, ModelCheckResult] = {}
    for launcher_id in launcher_ids:
        remaining = {
            name: check
            for name, check in checks.items()
            if name not in results or not results[name].engine_ran
        }
        launcher = launchers.attached.get(launcher_id)
        if remaining and launcher:
            results |= await launcher.unless_lost(launcher.api.check(remaining)) or {}
    problem = f"it could not be checked, because {plan.no_answer(launcher_ids)}."
    return {name: results.get(name, ModelCheckResult(problem=problem)) for name in checks}


async def _new_fit_problems(
    launchers: LauncherPool,
    proposal: Proposal,
    findings: Findings,
    weight_bytes: dict[str, int],
    old_profiles: Mapping[str, Profiles],
    new_profiles: Mapping[str, Profiles],
) -> list[str]:
    """Say which models would not fit the launchers' devices because of this apply."""
    if not plan.changes_anything(proposal, findings):
        return []
    sizes = weight_bytes | findings.weight_bytes
    owned = [
        LauncherJoined(
            launcher=launcher.id,
            node=launcher.node,
            capacities=launcher.capacities(proposal.new.budgets),
        )
        for launcher in launchers.owned
    ]
    devices = pools.pools_of(each.devices_to_plan(proposal.new.budgets) for each in launchers.owned)

    def fit_problems(config: Config, profiles: Mapping[str, Profiles]) -> list[str]:
        def profile_of(name: str, pool: DevicePool) -> ModelProfile:
            return profiles.get(name, {}).get(device_kind(pool), UNKNOWN)

        if not owned:
            return feasibility.on_any_machine(config, sizes)
        shares = pools.plan(config.models, devices, profile_of)
        return feasibility.on_launchers(config, sizes, owned, shares)

    after = await asyncio.to_thread(fit_problems, proposal.new, new_profiles)
    if not after:
        return []
    # A node that is down may leave an unchanged model without room, through no fault of the apply.
    before = await asyncio.to_thread(fit_problems, proposal.old, old_profiles)
    return [problem for problem in after if problem not in before]
