"""This module decides what an apply would change, and whether to refuse it. It does no I/O.

`preflight.py` calls these functions in the order in which they stand here, and between them asks
the launchers for the facts that the next one needs.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Self

from fma_ray.cli_flags import flag_value
from fma_ray.config import Config, ConfigError, ModelConfig, diff
from fma_ray.controller.apply.adapter_plan import AdapterFindings, describe_weight_change
from fma_ray.controller.sizing.profiles import Profiles
from fma_ray.protocol.adapters import PinsByModel
from fma_ray.protocol.launcher import FileInspection, ModelCheck, ModelCheckResult
from fma_ray.protocol.revision import WeightsId
from fma_ray.status import Change, ChangeKind

NOTHING_CHANGED = "Nothing was changed."


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """The config that is served, and the one that an apply would put in its place."""

    old: Config
    new: Config
    served_weights: Mapping[str, WeightsId]  # By model, for those whose weights are known.
    edited: frozenset[str]  # The models that are added, or whose new settings need a restart.

    @classmethod
    def of(cls, old: Config, requested: Config, served_weights: Mapping[str, WeightsId]) -> Self:
        """Raise ConfigError if `requested` changes anything but the models."""
        return cls(
            old=old,
            new=old.model_copy(update={"models": requested.models}),
            served_weights=served_weights,
            edited=frozenset(_with_new_revisions(diff.between(old, requested))),
        )

    @property
    def models_to_inspect(self) -> dict[str, ModelConfig]:
        """The edited models, and the others that have weights which could have changed."""
        return {
            name: model
            for name, model in self.new.models.items()
            if name in self.edited or name in self.served_weights
        }


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What the launchers' answers say about the inspected models."""

    weights: dict[str, WeightsId]  # What each usable model would load now.
    weight_bytes: dict[str, int]  # For each model with a new revision. 0 means not known.
    weight_changes: dict[str, str]  # How those weights differ from the served ones, where they do.
    problems: dict[str, str]  # Why each of the other models is unusable.
    adapters: AdapterFindings


@dataclass(frozen=True, kw_only=True)
class ApplyPlan:
    """An apply that has passed every check that needs no engine."""

    config: Config
    changes: list[Change]
    weights: dict[str, WeightsId]  # Of the added and replaced models, as far as they are known.
    changed_in_place: set[str]  # The models whose own directory or hub branch has new weights.
    adapters: PinsByModel  # Of all adapters that were found to be usable.
    profiles: Mapping[str, Profiles] = field(default_factory=dict)  # Of the new revisions.

    @property
    def new_revisions(self) -> list[str]:
        """The models that are added or replaced."""
        return _with_new_revisions(self.changes)


def merge_inspections(
    proposal: Proposal,
    by_launcher: Mapping[str, Mapping[str, FileInspection]],
    silent: Collection[str],
    *,
    any_attached: bool,
) -> dict[str, FileInspection]:
    """Return one inspection for each model, from the answers of all launchers.

    `silent` are the launchers that should have answered. If there are no launchers at all, the
    result is empty and the apply goes ahead unchecked.
    """
    models = proposal.models_to_inspect
    if by_launcher:
        return {
            name: _merge([answer[name] for answer in by_launcher.values()], silent)
            for name in models
        }
    if silent and (proposal.edited or (models and any_attached)):
        raise refusal([f"The models could not be checked, because {no_answer(silent)}."])
    return {}


def checks_needed(proposal: Proposal, files: Mapping[str, FileInspection]) -> dict[str, ModelCheck]:
    """Return what to ask a launcher: about edited models' flags, and about every hub branch."""
    return {
        name: ModelCheck(
            config=proposal.new.models[name],
            flags=name in proposal.edited,
            hub=True,
            known_commit=_known_commit(proposal, name),
        )
        for name, found in files.items()
        if found.weights and (name in proposal.edited or proposal.served_weights[name].commit)
    }


def evaluate(
    proposal: Proposal,
    files: Mapping[str, FileInspection],
    results: Mapping[str, ModelCheckResult],
    adapters: AdapterFindings,
) -> Findings:
    """Work out each inspected model's weights, or its problem."""
    served = proposal.served_weights
    weights = {}
    problems = {}
    for name, found in files.items():
        unchecked = ModelCheckResult(commit=served.get(name, WeightsId()).commit)
        result = results.get(name, unchecked)
        if problem := found.problem or result.problem:
            problems[name] = problem
        elif found.weights:
            weights[name] = replace(found.weights, commit=result.commit)
    weight_changes = {
        name: f"weights: {describe_weight_change(served[name], found)}"
        for name, found in weights.items()
        if name in served and found.differs_from(served[name])
    }
    return Findings(
        weights=weights,
        weight_bytes={
            name: files.get(name, FileInspection()).weight_bytes
            for name in proposal.edited | weight_changes.keys()
        },
        weight_changes=weight_changes,
        problems=problems,
        adapters=adapters,
    )


def changes_anything(proposal: Proposal, findings: Findings) -> bool:
    adapters = findings.adapters
    found_changes = findings.weight_changes or adapters.weight_changes or adapters.restarts
    return proposal.new != proposal.old or bool(found_changes)


def decide(
    proposal: Proposal, findings: Findings, fit_problems: list[str], *, checked: bool
) -> ApplyPlan:
    """Return the plan, or raise ConfigError with every problem.

    `checked` is whether any launcher answered.
    """
    # An unedited model's problem must not hold up another model's change. But an apply that
    # changes nothing else was made for the sake of the files, so it reports all their problems.
    report_all = not changes_anything(proposal, findings)
    adapters = findings.adapters
    restarts = adapters.restarts | findings.weight_changes
    renewed = proposal.edited | restarts.keys()
    problems = [
        f"{name}: {problem}"
        for name, problem in findings.problems.items()
        if report_all or name in renewed
    ]
    adapter_problems = [
        problem.line
        for problem in adapters.problems
        if report_all or problem.is_edited or problem.model in renewed
    ]
    if problems or adapter_problems or fit_problems:
        raise refusal([*problems, *diff.abridged(adapter_problems, "adapter"), *fit_problems])
    planned = diff.between(
        proposal.old,
        proposal.new,
        diff.Found(
            restarts=restarts, adapter_weights=adapters.weight_changes, adapter_notes=adapters.notes
        ),
    )
    for change in planned:
        if change.model in renewed and not checked:
            change.details.append("not checked, because there is no launcher yet")
    # A new revision gets its LoRA rank from its first fetch.
    weights = {
        name: replace(served, lora_rank=None)
        for name, served in proposal.served_weights.items()
        if name not in proposal.edited
    }
    weights |= findings.weights
    return ApplyPlan(
        config=proposal.new,
        changes=planned,
        weights={name: weights[name] for name in renewed if name in weights},
        adapters=adapters.pins,
        changed_in_place={
            name
            for name in findings.weight_changes
            if _source(proposal.old.models[name]) == _source(proposal.new.models[name])
        },
    )


def refusal(problems: list[str], outcome: str = NOTHING_CHANGED) -> ConfigError:
    """Return the error for a refused apply: one line for each problem, and then the outcome."""
    return ConfigError("\n".join([*problems, outcome]))


def no_answer(launcher_ids: Iterable[str]) -> str:
    """Return the clause that blames launchers which did not answer."""
    return f"no answer came from the launcher {', '.join(launcher_ids)}"


def _with_new_revisions(planned: list[Change]) -> list[str]:
    kinds = (ChangeKind.ADD, ChangeKind.REPLACE)
    return [change.model for change in planned if change.kind in kinds]


def _merge(inspections: list[FileInspection], silent: Collection[str]) -> FileInspection:
    """Combine the nodes' answers about one model, whose directory need not be on all of them."""
    found = [each.weights for each in inspections if each.weights]
    if not found:
        caveat = f" Other nodes could not be checked: {no_answer(silent)}." if silent else ""
        return FileInspection(problem=f"{inspections[0].problem}{caveat}")
    # A node without the directory takes its name for one on the hub, so local files count first.
    candidates = [weights for weights in found if weights.contents] or found
    if len({weights.contents for weights in candidates}) > 1:
        nodes = sorted({f"{node} ({weights})" for weights in candidates for node in weights.copies})
        return FileInspection(problem=f"its files differ between the nodes {', '.join(nodes)}.")
    return FileInspection(
        weights=reduce(WeightsId.with_copies_of, candidates),
        weight_bytes=max(each.weight_bytes for each in inspections),
    )


def _known_commit(proposal: Proposal, name: str) -> str:
    """Return the commit to assume while the hub is down.

    That is the one that this model serves from the same branch, or else that another model does.
    """
    source = _source(proposal.new.models[name])
    commits = {
        served: weights.commit
        for served, weights in proposal.served_weights.items()
        if _source(proposal.old.models[served]) == source
    }
    return commits.get(name) or next(filter(None, commits.values()), "")


def _source(model: ModelConfig) -> tuple[str, str | None]:
    """Return where a model's weights come from: its directory or repository, and its branch."""
    return model.model, flag_value(model.args, "--revision")
