"""Puts models into groups without reading their files, for a study of what sharing would do."""

from collections.abc import Mapping

from fma_ray.config import ModelConfig
from fma_ray.config.model_schema import digest
from fma_ray.protocol.swap import EngineGroup


def assume_groups(models: Mapping[str, ModelConfig], count: int) -> dict[str, EngineGroup]:
    """Return the groups that the models would have as fine-tunes of `count` checkpoints.

    The models take the checkpoints in turn. As on a server, those whose settings differ are in
    different groups, and some settings rule sharing out.
    """
    if not count:
        return {}
    return {
        name: EngineGroup(digest((index % count, *_settings(model))))
        for index, (name, model) in enumerate(models.items())
        if model.share_engine and model.has_built_in_engine and model.share.devices == 1
    }


def _settings(model: ModelConfig) -> tuple[object, ...]:
    return model.engine, model.args, sorted(model.env.items()), model.share, model.has_auto_share
