"""This module holds what is known about each revision's kind and memory."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from fma_ray.controller.sizing.corrections import Correction, after_start, corrected
from fma_ray.protocol.profile import Measurement, ModelKind, ModelProfile
from fma_ray.protocol.revision import RevisionKey
from fma_ray.protocol.shares import DeviceKind

# One model's. It may get another engine, dtype and overhead on a GPU than on a CPU.
Profiles = Mapping[DeviceKind, ModelProfile]
UNKNOWN = ModelProfile()


def is_known(profile: ModelProfile) -> bool:
    return bool(profile.kind or profile.weight_bytes)


@dataclass(kw_only=True)
class _Knowledge:
    """All that is known about one revision."""

    profiles: dict[DeviceKind, ModelProfile] = field(default_factory=dict)
    fetched: set[DeviceKind] = field(default_factory=set)  # These profiles are from all its files.
    corrections: dict[DeviceKind, Correction] = field(default_factory=dict)
    measured_kind: ModelKind | None = None
    # What adopted engines have measured before there is a profile: their devices, and fixed bytes.
    unapplied: dict[DeviceKind, tuple[int, int]] = field(default_factory=dict)


class RevisionProfiles:
    """The profiles of each revision. It calls `on_corrected` when there is more to save.

    A method that records something returns whether that is news.
    """

    def __init__(self, on_corrected: Callable[[], None]) -> None:
        self._known: dict[RevisionKey, _Knowledge] = {}
        self._on_corrected = on_corrected

    def estimates(self, key: RevisionKey) -> Profiles:
        """Return what launchers have answered. A kind of device is missing until one has."""
        return self._of(key).profiles

    def corrections(self, key: RevisionKey) -> Mapping[DeviceKind, Correction]:
        return self._of(key).corrections

    def for_planning(self, key: RevisionKey, device: DeviceKind) -> ModelProfile:
        known = self._of(key)
        return corrected(known.profiles.get(device, UNKNOWN), known.corrections.get(device))

    def best(self, key: RevisionKey) -> ModelProfile:
        """Return a profile that says something, and of those the one for GPUs."""
        profiles = self._of(key).profiles
        gpu_first = [profiles[device] for device in sorted(profiles, reverse=True)]
        return max(gpu_first, key=is_known, default=UNKNOWN)

    def kind(self, key: RevisionKey) -> ModelKind | None:
        """Return the model's kind. What an engine has said counts before what the files say."""
        return self._of(key).measured_kind or self.best(key).kind

    def is_wanted(self, key: RevisionKey, device: DeviceKind) -> bool:
        """Return whether asking a launcher could add anything."""
        known = self._of(key)
        return device not in known.fetched and not is_known(known.profiles.get(device, UNKNOWN))

    def record_estimate(self, key: RevisionKey, device: DeviceKind, profile: ModelProfile) -> bool:
        """Take a profile that was made without a download, unless there is a better one."""
        return self.is_wanted(key, device) and self._replace(key, device, profile)

    def record_fetch(self, key: RevisionKey, device: DeviceKind, profile: ModelProfile) -> bool:
        """Take the profile of the files that an engine will load."""
        is_better = is_known(profile) or self.is_wanted(key, device)
        self._of(key).fetched.add(device)
        return is_better and self._replace(key, device, profile)

    def record_measurement(
        self, key: RevisionKey, device: DeviceKind, devices: int, found: Measurement
    ) -> bool:
        """Take what an engine on this many devices reports. Only a correction counts as news."""
        known = self._of(key)
        known.measured_kind = found.kind or known.measured_kind
        known.unapplied[device] = (devices, found.fixed_bytes)
        return self._apply_measurement(key, device)

    def record_correction(
        self, key: RevisionKey, device: DeviceKind, correction: Correction | None
    ) -> bool:
        corrections = self._of(key).corrections
        if correction is None or correction == corrections.get(device):
            return False
        corrections[device] = correction
        self._on_corrected()
        return True

    def restore(self, key: RevisionKey, corrections: Mapping[DeviceKind, Correction]) -> None:
        """Take the corrections that an earlier controller saved."""
        self._of(key).corrections.update(corrections)

    def keep_only(self, keys: Collection[RevisionKey]) -> None:
        self._known = {key: known for key, known in self._known.items() if key in keys}

    def _replace(self, key: RevisionKey, device: DeviceKind, profile: ModelProfile) -> bool:
        profiles = self._of(key).profiles
        is_news = profiles.get(device) != profile
        profiles[device] = profile
        self._apply_measurement(key, device)
        return is_news

    def _apply_measurement(self, key: RevisionKey, device: DeviceKind) -> bool:
        known = self._of(key)
        profile = known.profiles.get(device, UNKNOWN)
        if not (is_known(profile) and device in known.unapplied):
            return False
        devices, fixed_bytes = known.unapplied.pop(device)
        correction = after_start(profile, known.corrections.get(device), devices, fixed_bytes)
        return self.record_correction(key, device, correction)

    def _of(self, key: RevisionKey) -> _Knowledge:
        if key not in self._known:
            self._known[key] = _Knowledge()
        return self._known[key]
