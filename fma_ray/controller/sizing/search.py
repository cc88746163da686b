"""This module asks launchers for profiles, in the background or for an apply."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress

from fma_ray.config import ModelConfig
from fma_ray.controller.launchers.handle import LauncherHandle
from fma_ray.controller.sizing.profiles import UNKNOWN, Profiles, is_known
from fma_ray.model_files.hub import is_path
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.shares import DeviceKind

# A launcher itself gives the hub less than this, so only one that hangs takes so long.
_ANSWER_TIMEOUT_S = 15.0
_ANSWER_TIMEOUT_PER_MODEL_S = 0.1


async def find_all(
    by_kind: Mapping[DeviceKind, Iterable[LauncherHandle]], models: Mapping[str, ModelConfig]
) -> dict[str, Profiles]:
    """Return each model's profile for each kind of device, from the launchers that have it."""
    answers = await asyncio.gather(*(find(alike, models) for alike in by_kind.values()))
    by_device = dict(zip(by_kind, answers, strict=True))
    return {name: {device: by_device[device][name] for device in by_device} for name in models}


async def find(
    launchers: Iterable[LauncherHandle], models: Mapping[str, ModelConfig]
) -> dict[str, ModelProfile]:
    """Ask launchers with one kind of device for profiles. A model that none can read is UNKNOWN.

    One node is asked first. The others are asked about the directories that it does not have.
    """
    one_per_node = {launcher.node: launcher for launcher in launchers}
    found = dict.fromkeys(models, UNKNOWN)
    if not (models and one_per_node):
        return found
    first, *others = one_per_node.values()
    found |= await _ask(first, models)
    elsewhere = {
        name: model
        for name, model in models.items()
        if not is_known(found[name]) and is_path(model.model)
    }
    if elsewhere:
        for answer in await asyncio.gather(*(_ask(other, elsewhere) for other in others)):
            found |= {name: profile for name, profile in answer.items() if is_known(profile)}
    return found


async def _ask(
    launcher: LauncherHandle, models: Mapping[str, ModelConfig]
) -> dict[str, ModelProfile]:
    with suppress(TimeoutError):
        async with asyncio.timeout(_ANSWER_TIMEOUT_S + _ANSWER_TIMEOUT_PER_MODEL_S * len(models)):
            return await launcher.unless_lost(launcher.api.profile(models)) or {}
    return {}
