"""This module gets a profile for every revision, in the background, and tries again while unknown.

Models on a disk and those on the hub go in separate calls, so a slow hub delays only its own.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator

from fma_ray.config import ModelConfig
from fma_ray.controller.context import Context
from fma_ray.controller.sizing import search
from fma_ray.controller.sizing.profiles import UNKNOWN
from fma_ray.model_files.hub import is_path
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.revision import RevisionKey
from fma_ray.protocol.shares import DeviceKind

logger = logging.getLogger(__name__)

_FIRST_RETRY_S = 2.0
_MAX_RETRY_S = 300.0  # Nothing is ever known about the models of a user's own engine.


class ProfileCollector:
    """Asks about each revision once for each kind of device, with one question open at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._registry = context.registry
        self._asking: set[tuple[RevisionKey, DeviceKind]] = set()

    async def run(self) -> None:
        changes = self._registry.changes
        retry_s = _FIRST_RETRY_S
        while True:
            version = changes.current
            for device, models in self._questions():
                self._asking.update((key, device) for key in models)
                self._context.tasks.spawn(self._ask(device, models))
            await changes.wait_changed(version, retry_s if self._asking else None)
            is_retry = changes.current == version
            retry_s = min(2 * retry_s, _MAX_RETRY_S) if is_retry else _FIRST_RETRY_S

    def _questions(self) -> Iterator[tuple[DeviceKind, dict[RevisionKey, ModelConfig]]]:
        for device in self._context.launchers.by_device_kind:
            by_source: defaultdict[bool, dict[RevisionKey, ModelConfig]] = defaultdict(dict)
            for key, model in self._registry.current.all_revisions.items():
                is_wanted = self._registry.profiles.is_wanted(key, device)
                if is_wanted and (key, device) not in self._asking:
                    by_source[is_path(model.model)][key] = model
            yield from ((device, models) for models in by_source.values())

    async def _ask(self, device: DeviceKind, models: dict[RevisionKey, ModelConfig]) -> None:
        # During an apply, a model has two revisions under one name.
        labels = {key: " ".join(key) for key in models}
        launchers = self._context.launchers.by_device_kind.get(device, [])
        found: dict[str, ModelProfile] = {}
        try:
            by_label = {labels[key]: model for key, model in models.items()}
            found = await search.find(launchers, by_label)
        except Exception:  # Without any answer, these models would never start.
            logger.exception("The models' profiles could not be read.")
        self._asking.difference_update((key, device) for key in models)
        if any(not launcher.lost.is_set() for launcher in launchers):  # Or the next one is asked.
            answers = {key: found.get(label, UNKNOWN) for key, label in labels.items()}
            self._context.sizer.on_profiles(device, answers)
