"""Asks the model hub about the models that this machine has not downloaded, for `fma check`."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from fma_ray.config import Config, ModelConfig
from fma_ray.errors import FmaError
from fma_ray.model_files import hub, locations


@dataclass
class HubFindings:
    """What the hub said against a config's models, as one message for each model."""

    errors: list[str] = field(default_factory=list)  # The repository holds no usable model.
    # The hub gives the same answer for a wrong name and for a private repository, for which the
    # server may have a token. So a failed lookup is only a warning.
    warnings: list[str] = field(default_factory=list)


def ask_hub(config: Config, directory: Path) -> HubFindings:
    """Look up each model that would have to be downloaded. Nothing is downloaded."""
    with ThreadPoolExecutor(hub.LOOKUPS_AT_ONCE) as pool:
        lookups = {
            name: pool.submit(
                hub.resolve, model.model, model.args, needs_config=model.has_built_in_engine
            )
            for name, model in config.models.items()
            if _needs_lookup(model, directory)
        }
    findings = HubFindings()
    for name, lookup in lookups.items():
        try:
            lookup.result()
        except hub.HubLookupError as error:
            advice = "Check its name, HF_TOKEN and the network."
            findings.warnings.append(f"models.{name}: {error.message} {advice}")
        except FmaError as error:
            findings.errors.append(f"models.{name}: {error.message}")
    return findings


def has_own_hub_settings(model: ModelConfig) -> bool:
    """Return whether it has a token or an endpoint, without which the hub's answer may be wrong."""
    return any(name.startswith("HF_") for name in model.env)


def _needs_lookup(model: ModelConfig, directory: Path) -> bool:
    is_url = "://" in model.model
    if not model.driver.has_profile or hub.is_path(model.model) or is_url:
        return False
    if has_own_hub_settings(model):
        return False
    return locations.find_model(model.model, model.args, directory, os.environ) is None
