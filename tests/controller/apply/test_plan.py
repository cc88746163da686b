"""An apply is accepted or refused from the launchers' answers alone, with no I/O."""

import pytest

from fma_ray.config import ConfigError
from fma_ray.controller.apply import plan
from fma_ray.controller.apply.adapter_plan import AdapterFindings
from fma_ray.controller.apply.plan import Proposal
from fma_ray.protocol.launcher import FileInspection
from fma_ray.protocol.revision import LocalCopy, WeightsId
from tests.controller.doubles import config_of

MISSING = FileInspection(problem="its directory is gone.")


def files_on(node, contents):
    copies = {node: LocalCopy(path="/models/m", times="0")}
    return FileInspection(weights=WeightsId(contents=contents, copies=copies))


def proposal_for(*names):
    """Propose `names` in place of the one model `a`, which serves the files "v1" on node one."""
    return Proposal.of(config_of("a"), config_of(*names), {"a": files_on("one", "v1").weights})


def decide(proposal, by_launcher, silent=()):
    files = plan.merge_inspections(proposal, by_launcher, silent, any_attached=True)
    return plan.decide(
        proposal, plan.evaluate(proposal, files, {}, AdapterFindings()), [], checked=True
    )


def test_files_need_not_be_on_every_node_but_must_be_equal_where_they_are():
    answers = {"one": {"a": files_on("one", "v1")}, "two": {"a": MISSING}}
    assert decide(proposal_for("a"), answers).changes == []
    answers["two"] = {"a": files_on("two", "v2")}
    with pytest.raises(ConfigError, match=r"a: its files differ between the nodes one .*, two"):
        decide(proposal_for("a"), answers)


def test_new_files_under_the_same_settings_replace_the_model():
    decided = decide(proposal_for("a"), {"one": {"a": files_on("one", "v2")}})
    assert (decided.new_revisions, decided.changed_in_place) == (["a"], {"a"})
    assert decided.changes[0].details == ["weights: files v1 -> files v2"]


def test_an_unedited_models_missing_files_refuse_only_an_apply_that_changes_nothing_else():
    answers = {"one": {"a": MISSING, "b": files_on("one", "other")}}
    assert decide(proposal_for("a", "b"), answers).new_revisions == ["b"]
    with pytest.raises(ConfigError, match="a: its directory is gone"):
        decide(proposal_for("a"), answers)


def test_a_refusal_names_the_launchers_that_did_not_answer():
    with pytest.raises(ConfigError, match="no answer came from the launcher two"):
        decide(proposal_for("a"), {"one": {"a": MISSING}}, silent=["two"])
    with pytest.raises(ConfigError, match="could not be checked"):
        decide(proposal_for("a", "b"), {}, silent=["one"])
