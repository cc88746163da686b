"""Asking each model's own engine whether it takes the flags, and the hub for the commit."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import asdict

from fma_ray.config import ModelConfig
from fma_ray.launcher.logs import secrets_of
from fma_ray.launcher.runtime import RuntimeSpec
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.processes.log import Log
from fma_ray.processes.zygote import Call, ZygoteError
from fma_ray.protocol.launcher import ModelCheck, ModelCheckResult
from fma_ray.units import format_seconds

TIMEOUT_S = 120.0  # Importing vLLM from a cold disk can take a minute.
_MODELS_PER_JOB = 32  # A job's arguments travel in one message.


async def run_checks(
    checks: Mapping[str, ModelCheck],
    recipe_of: Callable[[ModelConfig], RuntimeSpec],
    zygotes: ZygotePool,
) -> dict[str, ModelCheckResult]:
    by_recipe = defaultdict[RuntimeSpec, list[str]](list)
    for name, check in checks.items():
        by_recipe[recipe_of(check.config)].append(name)
    results: dict[str, ModelCheckResult] = {}
    for recipe, names in by_recipe.items():
        for first in range(0, len(names), _MODELS_PER_JOB):
            batch = {name: checks[name] for name in names[first : first + _MODELS_PER_JOB]}
            results |= await _run_job(batch, recipe, zygotes)
    return results


async def _run_job(
    checks: Mapping[str, ModelCheck], recipe: RuntimeSpec, zygotes: ZygotePool
) -> dict[str, ModelCheckResult]:
    env = dict(recipe.interpreter.env)
    log = Log(None, set().union(*(secrets_of(check.config, env) for check in checks.values())))
    models = {
        name: asdict(check) | {"config": check.config.model_dump(include={"model", "args"})}
        for name, check in checks.items()
    }
    job = Call("fma_ray.engines.jobs:check", {"engine": recipe.import_path, "models": models})
    results = {}
    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            aclosing(zygotes.reports(recipe, job, log, forked=True)) as reports,
        ):
            async for report in reports:
                problem = log.mask(report["problem"])
                results[report["name"]] = ModelCheckResult(commit=report["commit"], problem=problem)
        why = log.postmortem()
    except TimeoutError:
        why = f"Its engine gave no answer within {format_seconds(TIMEOUT_S)}."
    except ZygoteError as error:
        why = str(error)
    failed = ModelCheckResult(problem=why, engine_ran=False)
    return {name: results.get(name, failed) for name in checks}
