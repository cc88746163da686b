"""Which models there are: the config's, the bridge's, its guests, and those on trial."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from fma_ray.capacity import policies
from fma_ray.config import Config, ModelConfig
from fma_ray.config.declared import DeclaredModel
from fma_ray.protocol.bridge import DesiredState
from fma_ray.protocol.revision import Revision
from fma_ray.protocol.shares import Share
from fma_ray.scheduling import ModelPolicy

# Gives the deadlines for an engine whose model is no longer in the config.
REMOVED = ModelConfig(model="removed")
# No name in a config can hold a no-break space, since that does not count as printable.
_TRIAL_SUFFIX = "\N{NO-BREAK SPACE}(new revision)"


def trial_name(model: str) -> str:
    """Return the scheduler's name for a model's new revision while that is on trial."""
    return model + _TRIAL_SUFFIX


def model_name(name: str) -> str:
    """Return the model that one of the scheduler's names belongs to."""
    return name.removesuffix(_TRIAL_SUFFIX)


@dataclass(frozen=True)
class Roster:
    """Where two have one name, the config's counts."""

    config: Config
    declared: dict[str, DeclaredModel] = field(default_factory=dict)
    external_engines: Mapping[str, ModelPolicy] = field(default_factory=dict)
    generations: Mapping[str, str] = field(default_factory=dict)  # Of the config's models.
    # During a rollout: its new revisions by `trial_name`, and where replicas.min is lowered to make
    # room for them.
    trials: Mapping[str, Revision] = field(default_factory=dict)
    lowered_min: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def models(self) -> dict[str, ModelConfig]:
        """Those that clients may ask for."""
        return {**self.declared, **self.config.models}

    @cached_property
    def revisions(self) -> dict[str, Revision]:
        """All that launchers run, by the scheduler's names for them."""
        served = {
            name: Revision(name=name, config=model, generation=self.generations.get(name, ""))
            for name, model in self.models.items()
        }
        return {**served, **self.trials}

    @cached_property
    def names(self) -> dict[str, str]:
        """Every name that a client may use, to its model."""
        aliases = {alias: name for name, model in self.declared.items() for alias in model.aliases}
        return aliases | {name: name for name in self.declared} | self.config.names()

    def model(self, name: str) -> ModelConfig:
        return self.revisions[name].config if name in self.revisions else REMOVED

    def policies(self) -> dict[str, ModelPolicy]:
        budgets = self.config.budgets
        found = dict(self.external_engines)
        for name, revision in self.revisions.items():
            model = revision.config
            usual = (
                policies.declared_policy(model, budgets)
                if isinstance(model, DeclaredModel)
                else policies.policy(model, budgets)
            )
            if name in self.trials:
                usual = replace(usual, min_replicas=0, max_replicas=1, preload=False)
            elif trial_name(name) in self.trials:
                usual = replace(usual, evict_last=True)
            least = self.lowered_min.get(name, usual.min_replicas)
            found[name] = replace(usual, revision=revision.id, min_replicas=least)
        return found

    def after(self, declaration: DesiredState) -> "Roster":
        declared = self.declared if declaration.models is None else declaration.models
        external_engines = (
            self.external_engines if declaration.leading is None else _guest_policies(declaration)
        )
        return replace(self, declared=declared, external_engines=external_engines)


def _guest_policies(declaration: DesiredState) -> dict[str, ModelPolicy]:
    counts = {c.model: len(c.devices) for c in declaration.reservations if c.external}
    counts |= {found.model: len(found.devices) for found in declaration.external_engines}
    return {
        name: ModelPolicy(share=Share(count), strict_lru=True) for name, count in counts.items()
    }
