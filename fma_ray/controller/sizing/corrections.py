"""This module decides how a start corrects the estimate of a model's memory. It does no I/O."""

from dataclasses import dataclass, replace
from math import ceil

from fma_ray.capacity import needs
from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.shares import Share

# A new plan may restart engines, so a measurement counts only if it is off by both a fraction of
# the estimate and a size. An estimate that is too large does less harm, so it gets more tolerance.
_ABOVE_FRACTION, _ABOVE_BYTES = 0.1, 2**28
_BELOW_FRACTION, _BELOW_BYTES = 0.25, 2**30
_MARGIN = 1.05  # On what was measured, because the next start will differ a little.
# A share that proves too small grows by this factor, or by at least the second if it was measured.
_GROWTH, _LEAST_GROWTH = 1.5, 1.1
# After this many failed starts, a model gets a whole device.
_MAX_FAILURES = 3


@dataclass(frozen=True, kw_only=True)
class Correction:
    """The sizes that take the place of those in a profile.

    It is stored in the controller's record, so its fields are a format.
    """

    weight_bytes: int
    overhead_bytes: int
    failures: int = 0  # The starts that have run out of memory.


def corrected(profile: ModelProfile, correction: Correction | None) -> ModelProfile:
    """Return the profile by which the model is planned."""
    if correction is None or not profile.weight_bytes:
        return profile
    return replace(
        profile, weight_bytes=correction.weight_bytes, overhead_bytes=correction.overhead_bytes
    )


def after_start(
    profile: ModelProfile, previous: Correction | None, devices: int, measured_bytes: int
) -> Correction | None:
    """Return the correction once an engine has measured its fixed memory on each of its devices.

    Only a first correction may lower the estimate. So engines that measure differently cannot make
    a plan go back and forth, and a share that was too small is never tried again.
    """
    current = corrected(profile, previous)
    if not (measured_bytes and current.weight_bytes):
        return previous
    estimate = _fixed_bytes(current, devices)
    is_above = measured_bytes - estimate > max(estimate * _ABOVE_FRACTION, _ABOVE_BYTES)
    is_below = estimate - measured_bytes > max(estimate * _BELOW_FRACTION, _BELOW_BYTES)
    if not (is_above or (is_below and previous is None)):
        return previous
    fixed = ceil(measured_bytes * _MARGIN)
    weight_bytes = min(current.weight_bytes, fixed * devices)
    return Correction(
        weight_bytes=weight_bytes,
        overhead_bytes=fixed - weight_bytes // devices,
        failures=previous.failures if previous else 0,
    )


def after_failure(
    profile: ModelProfile,
    previous: Correction | None,
    pool: DevicePool,
    share: Share,
    measured_bytes: int,
) -> Correction | None:
    """Return a correction that makes the plan give more than `share`, or None if there is no more.

    A part of a device grows up to the whole of it. Only a model that fails there gets more devices.
    """
    current = corrected(profile, previous)
    failures = 1 + (previous.failures if previous else 0)
    usable, had = pool.memory.usable_bytes, pool.bytes_of(share)
    planned = _least_planned_bytes(current, pool, share.devices)
    most = pool.most_together if pool.memory.on_gpu else 1
    could_use = (count for count in current.device_counts if count <= most)
    if not current.weight_bytes or (had >= usable and max(could_use, default=1) <= share.devices):
        return None
    wanted = had * _GROWTH
    if measured_bytes:
        missing = measured_bytes * _MARGIN - _fixed_bytes(current, share.devices)
        wanted = max(planned + missing, had * _LEAST_GROWTH)
    if had < usable:
        wanted = usable if failures >= _MAX_FAILURES else min(wanted, usable)
    elif not measured_bytes:
        wanted = usable + 1  # The next number of devices.
    # It counts as weights, because more devices divide those between them.
    return Correction(
        weight_bytes=current.weight_bytes + max(0, ceil(wanted) - planned) * share.devices,
        overhead_bytes=current.overhead_bytes,
        failures=failures,
    )


def _fixed_bytes(profile: ModelProfile, devices: int) -> int:
    """Return the estimate of what `Measurement.fixed_bytes` measures."""
    return ceil(profile.weight_bytes / devices) + profile.overhead_bytes


def _least_planned_bytes(profile: ModelProfile, pool: DevicePool, devices: int) -> int:
    """Return the least that a plan gives the model on each of this many devices."""
    return needs.bytes_for(profile, pool.memory, needs.WORKABLE_TOKENS, devices)
