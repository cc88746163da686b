"""This module checks models without starting them, for `fma check` and before an apply.

It asks each model's engine whether it accepts the model's flags, and asks the hub which commit the
model's name stands for. Both happen in a job under the engine's own interpreter.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import asdict

from fma_ray.config import ModelConfig
from fma_ray.launcher.log_store import secrets_of
from fma_ray.launcher.runtime import RuntimeSpec
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.model_files import hub
from fma_ray.processes.log import ProcessLog
from fma_ray.processes.zygote import Job, ZygoteError
from fma_ray.protocol.launcher import ModelCheck, ModelCheckResult
from fma_ray.units import format_seconds

_TIMEOUT_S = 120.0  # Importing vLLM from a cold disk can take a minute.
_MODELS_PER_JOB = 32  # A job's arguments must fit in one message to the zygote.


async def run_checks(
    checks: Mapping[str, ModelCheck],
    runtime_of: Callable[[ModelConfig], RuntimeSpec],
    zygotes: ZygotePool,
) -> dict[str, ModelCheckResult]:
    """Return a result for each model's name. Models with equal runtime specs share a process."""
    names_by_runtime = defaultdict[RuntimeSpec, list[str]](list)
    results: dict[str, ModelCheckResult] = {}
    for name, check in checks.items():
        model = check.config
        # A command's flags cannot be checked without running it, so only a hub name is left.
        if model.command and (hub.is_path(model.model) or not model.has_weights):
            results[name] = ModelCheckResult()
        else:
            names_by_runtime[runtime_of(model)].append(name)
    for runtime, names in names_by_runtime.items():
        for first in range(0, len(names), _MODELS_PER_JOB):
            batch = {name: checks[name] for name in names[first : first + _MODELS_PER_JOB]}
            results |= await _run_batch(batch, runtime, zygotes)
    return results


async def _run_batch(
    checks: Mapping[str, ModelCheck], runtime: RuntimeSpec, zygotes: ZygotePool
) -> dict[str, ModelCheckResult]:
    """Run one job. Each model that it does not report on gets the job's failure as its problem."""
    env = dict(runtime.interpreter.env)
    secrets = {secret for check in checks.values() for secret in secrets_of(check.config, env)}
    log = ProcessLog(path=None, secrets=secrets)
    job = _check_job(checks, runtime)
    results = {}
    try:
        async with (
            asyncio.timeout(_TIMEOUT_S),
            aclosing(zygotes.run_reporting_job(runtime, job, log, prefer_fork=True)) as reports,
        ):
            async for report in reports:
                problem = log.mask(report["problem"])
                results[report["name"]] = ModelCheckResult(commit=report["commit"], problem=problem)
        job_failure = log.error_tail()
    except TimeoutError:
        job_failure = f"The {runtime.engine} engine did not answer in {format_seconds(_TIMEOUT_S)}."
    except ZygoteError as error:
        job_failure = str(error)
    unchecked = ModelCheckResult(problem=job_failure, engine_ran=False)
    return {name: results.get(name, unchecked) for name in checks}


def _check_job(checks: Mapping[str, ModelCheck], runtime: RuntimeSpec) -> Job:
    models = {
        name: asdict(check) | {"config": check.config.model_dump(include={"model", "args"})}
        for name, check in checks.items()
    }
    return Job(
        "fma_ray.engines.entry_points:check", {"engine": runtime.import_path, "models": models}
    )
