"""For `fma check`: asking the hub about the models that this machine has not downloaded."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from fma_ray.config import Config, ModelConfig, vllm_args
from fma_ray.errors import FmaError
from fma_ray.model_files import checkpoint, hub


@dataclass
class HubAnswers:
    unservable: list[str] = field(default_factory=list)
    # The hub answers alike for a wrong name and for a private one, to which the server may have a
    # token. So these do not fail the check.
    not_given: list[str] = field(default_factory=list)


def ask_hub(config: Config, directory: Path) -> HubAnswers:
    with ThreadPoolExecutor(hub.LOOKUPS_AT_ONCE) as pool:
        lookups = {
            name: pool.submit(hub.resolve, model.model, model.args, needs_config=True)
            for name, model in config.models.items()
            if _is_to_download(model, directory)
        }
    answers = HubAnswers()
    for name, lookup in lookups.items():
        try:
            lookup.result()
        except hub.NotGivenError as error:
            answers.not_given.append(f"models.{name}: {error.message}")
        except FmaError as error:
            answers.unservable.append(f"models.{name}: {error.message}")
    return answers


def _is_to_download(model: ModelConfig, directory: Path) -> bool:
    """A model with hub settings of its own is left out, since this process lacks them."""
    return (
        model.engine in vllm_args.ENGINES
        and not (hub.is_path(model.model) or ":" in model.model)
        and not any(name.startswith("HF_") for name in model.env)
        and checkpoint.find(model.model, model.args, directory, os.environ) is None
    )
