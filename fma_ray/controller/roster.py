"""Which models there are: the config's, those that the bridge declares, and its guests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from fma_ray.config import Config, ModelConfig, policies
from fma_ray.controller.declarations import Declaration, DeclaredModel
from fma_ray.scheduling.policy import Policy
from fma_ray.scheduling.shares import Share

# Gives the deadlines for an engine whose model is no longer in the config.
REMOVED = ModelConfig(model="removed")


@dataclass(frozen=True)
class Roster:
    """Where two have one name, the config's counts."""

    config: Config
    declared: dict[str, DeclaredModel] = field(default_factory=dict)
    guests: Mapping[str, Policy] = field(default_factory=dict)

    @cached_property
    def models(self) -> dict[str, ModelConfig]:
        """Those that launchers run."""
        return {**self.declared, **self.config.models}

    @cached_property
    def names(self) -> dict[str, str]:
        """Every name that a client may use, to its model."""
        aliases = {alias: name for name, model in self.declared.items() for alias in model.aliases}
        return aliases | {name: name for name in self.declared} | self.config.names()

    def model(self, name: str) -> ModelConfig:
        return self.models.get(name, REMOVED)

    def policies(self) -> dict[str, Policy]:
        declared = {name: m.policy(self.config.budgets) for name, m in self.declared.items()}
        return {**self.guests, **declared, **policies.policies(self.config)}

    def after(self, declaration: Declaration) -> "Roster":
        declared = self.declared if declaration.models is None else declaration.models
        guests = self.guests if declaration.leading is None else _guest_policies(declaration)
        return Roster(self.config, declared, guests)


def _guest_policies(declaration: Declaration) -> dict[str, Policy]:
    counts = {c.model: len(c.devices) for c in declaration.claims if c.guest}
    counts |= {found.model: len(found.devices) for found in declaration.guests}
    return {name: Policy(share=Share(count), strict_lru=True) for name, count in counts.items()}
