"""This module reads what a start has shown about its model, which corrects the model's profile.

A start that succeeds gives a `Measurement`. One that shows an automatic share to be too small gives
`ShareTooSmall`. In each function, `log_text` is what the start's last attempt has written.
"""

from fma_ray.errors import FmaError
from fma_ray.launcher.engine import EngineHandle
from fma_ray.protocol.profile import Measurement, ModelKind, ShareTooSmall


def measurement(engine: EngineHandle, log_text: str) -> Measurement:
    """Return what the engine reports. A kind that it does not tell is taken from the profile."""
    told = engine.info.kind  # From JSON, it is a plain string.
    return Measurement(
        kind=ModelKind(told) if told else engine.plan.fetched.profile.kind,
        max_model_len=engine.info.max_model_len,
        fixed_bytes=_fixed_bytes(engine, log_text),
    )


def why_share_is_too_small(engine: EngineHandle, log_text: str) -> str | None:
    """Return, as a clause, why an engine that has loaded should start again in a larger share."""
    if not _could_use_more(engine):
        return None
    return engine.plan.fit.why_too_small(
        max_model_len=engine.info.max_model_len,
        cache_bytes=engine.plan.driver.measured_cache_bytes(log_text),
        held_bytes=engine.memory.awake_bytes,
    )


def share_too_small(
    engine: EngineHandle, error: BaseException, log_text: str
) -> ShareTooSmall | None:
    """Return the outcome of a failed start that a larger share could mend, and otherwise None."""
    if engine.is_start_aborted or not isinstance(error, FmaError):
        return None
    lacked_memory = _could_use_more(engine) and engine.plan.driver.lacked_memory(log_text)
    if not (lacked_memory or why_share_is_too_small(engine, log_text)):
        return None
    return ShareTooSmall(engine=engine.id, error=error, fixed_bytes=_fixed_bytes(engine, log_text))


def _could_use_more(engine: EngineHandle) -> bool:
    return engine.plan.fit.could_use_more(engine.memory.free_at_start)


def _fixed_bytes(engine: EngineHandle, log_text: str) -> int:
    """Return `Measurement.fixed_bytes`: by the engine's own account, or else by what it holds."""
    cache_bytes = engine.plan.driver.measured_cache_bytes(log_text)
    if cache_bytes is None or not (engine.spec and engine.spec.memory_fraction):
        return engine.plan.fit.fixed_bytes_shown_by(engine.memory.awake_bytes)
    if engine.memory.neighbours_changed:  # The engine counts what they took meanwhile as its own.
        return 0
    allowed_bytes = int(engine.spec.memory_fraction * engine.devices[0].memory_bytes)
    return max(0, allowed_bytes - cache_bytes)
