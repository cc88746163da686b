"""A ModelSet is an immutable snapshot of all the models that the controller knows.

Models come from the config, from external engines, and from the bridge's InferenceServerConfigs.
Those of the last kind are called *declared* models.
During an apply there are also trials: a trial is a model's new revision, which the scheduler runs
as one more model, under a name of its own, until the apply commits it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from fma_ray.capacity import policies
from fma_ray.config import Config, ModelConfig
from fma_ray.config.declared import DeclaredModel
from fma_ray.config.names import targets
from fma_ray.protocol.bridge import DesiredState
from fma_ray.protocol.revision import Revision, RevisionKey
from fma_ray.protocol.routing import Target
from fma_ray.protocol.shares import Share
from fma_ray.scheduling import ModelPolicy, TrialOf

# This gives the default timeouts, for an engine whose model is no longer in the config.
REMOVED_MODEL = ModelConfig(model="removed")
# No name in a config can clash with a trial's, because a no-break space is not printable.
_TRIAL_SUFFIX = "\N{NO-BREAK SPACE}(new revision)"


def trial_name(model: str) -> str:
    """Return the scheduler's name for a model's new revision while that is on trial."""
    return model + _TRIAL_SUFFIX


def model_name(name: str) -> str:
    """Return the model that one of the scheduler's names belongs to."""
    return name.removesuffix(_TRIAL_SUFFIX)


@dataclass(frozen=True, kw_only=True)
class ModelSet:
    """All known models. If the config and the bridge use the same name, the config wins."""

    config: Config
    apply_ids: Mapping[str, str] = field(default_factory=dict)  # See Revision.apply_id.
    declared: dict[str, DeclaredModel] = field(default_factory=dict)  # From the bridge.
    external: Mapping[str, ModelPolicy] = field(default_factory=dict)  # Run by provider Pods.
    trials: Mapping[str, Revision] = field(default_factory=dict)  # By `trial_name`.
    # While there are trials, all the revisions of the config that their apply would commit.
    upcoming: Mapping[str, Revision] = field(default_factory=dict)
    # The values of replicas.min that are lowered for the time being, to make room for trials.
    lowered_min: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def models(self) -> dict[str, ModelConfig]:
        """The models that clients may ask for."""
        return {**self.declared, **self.config.models}

    @cached_property
    def revisions(self) -> dict[str, Revision]:
        """The revisions that launchers run, trials included, by the scheduler's names for them."""
        served = {
            name: Revision(name=name, config=model, apply_id=self.apply_ids.get(name, ""))
            for name, model in self.models.items()
        }
        return {**served, **self.trials}

    @cached_property
    def keys(self) -> dict[str, RevisionKey]:
        """The key of each of `revisions`, which takes a digest to work out."""
        return {name: revision.key for name, revision in self.revisions.items()}

    @cached_property
    def all_revisions(self) -> dict[RevisionKey, ModelConfig]:
        """The settings of `revisions`, and of the upcoming ones."""
        present = {key: self.revisions[name].config for name, key in self.keys.items()}
        return present | {revision.key: revision.config for revision in self.upcoming.values()}

    @cached_property
    def automatic(self) -> set[RevisionKey]:
        """Those of `all_revisions` that have `gpu: auto`."""
        return {key for key, model in self.all_revisions.items() if model.has_auto_share}

    @cached_property
    def names(self) -> dict[str, Target]:
        """Every name that a client may use, each with what it stands for."""
        return targets(self.declared) | self.config.names()

    @cached_property
    def config_names(self) -> frozenset[str]:
        """Those of `names` that the config gives."""
        return frozenset(self.config.names())

    def config_of(self, name: str) -> ModelConfig:
        """Return the settings of a model or a trial, or the defaults if there is no such name."""
        return self.revisions[name].config if name in self.revisions else REMOVED_MODEL

    @cached_property
    def policies(self) -> dict[str, ModelPolicy]:
        """All the models as the scheduler needs them, but for their planned shares."""
        return {**self.external, **{name: self._policy(name) for name in self.revisions}}

    def with_desired_state(self, desired: DesiredState) -> Self:
        """Return this set with the bridge's models, as far as `desired` says what they are."""
        return replace(
            self,
            declared=self.declared if desired.models is None else desired.models,
            external=self.external if desired.leading is None else _external_policies(desired),
        )

    @cached_property
    def _trials_replace_files(self) -> bool:
        return any(
            trial.name in self.models and self.models[trial.name].model == trial.config.model
            for trial in self.trials.values()
        )

    def _policy(self, name: str) -> ModelPolicy:
        revision = self.revisions[name]
        if isinstance(revision.config, DeclaredModel):
            policy = policies.declared_policy(revision.config, self.config.budgets)
        else:
            policy = policies.policy(revision.config, self.config.budgets)
        if name in self.trials:
            trial = TrialOf(model=revision.name, replaces_files=self._trials_replace_files)
            policy = replace(policy, min_replicas=0, max_replicas=1, preload=False, trial_of=trial)
        elif trial_name(name) in self.trials:
            # If the trial fails, this model's sleeper may have the only copy of the old weights.
            policy = replace(policy, evict_last=True)
        min_replicas = self.lowered_min.get(name, policy.min_replicas)
        return replace(policy, revision=revision.id, min_replicas=min_replicas)


def _external_policies(desired: DesiredState) -> dict[str, ModelPolicy]:
    """Make a policy for each model of an external engine, which takes its GPUs whole."""
    gpus = {each.model: len(each.devices) for each in desired.reservations if each.external}
    gpus |= {engine.model: len(engine.devices) for engine in desired.external_engines}
    return {name: ModelPolicy(share=Share(count), strict_lru=True) for name, count in gpus.items()}
