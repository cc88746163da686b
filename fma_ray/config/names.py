"""The names that clients may ask for: those of models, aliases, adapters and presets.

They are all in one namespace, because a request has only one field for them.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from fma_ray.config.values import CrossKeyError
from fma_ray.config.yaml_document import KeyPath
from fma_ray.protocol.routing import Target

if TYPE_CHECKING:
    from fma_ray.config.model_schema import ModelConfig


def targets(models: Mapping[str, "ModelConfig"]) -> dict[str, Target]:
    """Map every name of these models to what it stands for.

    The bridge's models are not checked against each other. So a model keeps its own name, and any
    other name goes to the first model that has it.

    An adapter of --lora-modules may have a name that is taken. As in vLLM, it then replaces
    its own base under that name. It never takes a name from anything else.
    """
    found: dict[str, Target] = {}
    for name, model in models.items():
        found[name] = Target(model=name)
        further = dict.fromkeys(model.aliases, found[name])
        for adapter in model.adapters:
            further[adapter] = Target(model=name, adapter=adapter)
        for preset, body in model.presets.items():
            further[preset] = _preset_target(name, model, body)
        for further_name, target in further.items():
            if further_name not in models:
                found.setdefault(further_name, target)
    for name, model in models.items():
        for adapter in model.flag_adapters:
            if found.get(adapter) in (None, Target(model=name)):
                found[adapter] = Target(model=name, adapter=adapter, from_flag=True)
    return found


def check_unique(models: Mapping[str, "ModelConfig"]) -> None:
    """Raise CrossKeyError for the first name that is taken already."""
    meanings = {name: f"a name of the model {name!r}" for name in models}
    for owner, model in models.items():
        for name, key, kind in _further_names(model):
            if name in meanings:
                raise CrossKeyError(("models", owner, *key), f"is already {meanings[name]}")
            meanings[name] = f"{kind} of the model {owner!r}"


def unknown_parents(models: Mapping[str, "ModelConfig"]) -> Iterator[tuple[KeyPath, str]]:
    """Yield the key and the mistake of each preset whose `model` is not on its own base."""
    for name, model in models.items():
        parents = [name, *model.aliases, *model.adapters, *model.flag_adapters]
        for preset, body in model.presets.items():
            if body.get("model", name) not in parents:
                reason = f"should be one of the adapters of {name}, or be left out"
                yield ("models", name, "presets", preset, "model"), reason


def _further_names(model: "ModelConfig") -> Iterator[tuple[str, KeyPath, str]]:
    """Yield each name that a model's keys give, with its key and with what a message calls it."""
    for index, alias in enumerate(model.aliases):
        yield alias, ("aliases", index), "a name"
    for adapter in model.adapters:
        yield adapter, ("adapters", adapter), "an adapter"
    for preset in model.presets:
        yield preset, ("presets", preset), "a preset"


def _preset_target(name: str, model: "ModelConfig", body: Mapping[str, object]) -> Target:
    parent = str(body.get("model", name))
    from_flag = parent not in model.adapters and parent in model.flag_adapters
    return Target(
        model=name,
        adapter=parent if from_flag or parent in model.adapters else None,
        from_flag=from_flag,
        preset={key: value for key, value in body.items() if key != "model"},
    )
