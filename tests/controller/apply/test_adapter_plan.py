"""What an apply makes of adapters and presets follows from the launchers' answers alone."""

import pytest

from fma_ray.config import Config, ConfigError
from fma_ray.controller import adapter_search
from fma_ray.controller.apply import adapter_plan, plan
from fma_ray.model_files.adapter import NO_DIRECTORY
from fma_ray.protocol.adapters import AdapterInspection, AdapterPin
from fma_ray.protocol.revision import LocalCopy, WeightsId


def pin(name, contents="v1", node="one", **fields):
    copies = {node: LocalCopy(path=f"/{name}", times="0")}
    weights = WeightsId(contents=contents, copies=copies)
    return AdapterPin(**{"source": f"/{name}", "weights": weights, "rank": 8} | fields)


def broken(name, problem="it is broken"):
    return AdapterPin(source=f"/{name}", problem=problem)


def config(pins, **fields):
    adapters = {each.source[1:]: each.source for each in pins}
    model = {"model": "org/base", "adapters": adapters, **fields}
    return Config.model_validate({"models": {"base": model}})


def by_name(pins):
    return {each.source[1:]: each for each in pins}


def decide(served, *nodes, started_for=8, engine="vllm", old=None, new=None):
    """Plan the change from the `served` adapters to those that each of the `nodes` has found."""
    weights = {"base": WeightsId(commit="c" * 40, lora_rank=started_for)}
    before, after = config(served, **old or {}), config(nodes[0], **new or {})
    proposal = plan.Proposal.of(before, after, weights)
    answers = [{"base": AdapterInspection(engine=engine, pins=by_name(pins))} for pins in nodes]
    found = adapter_search.merge(answers)
    adapters = adapter_plan.evaluate(before, after, {"base": by_name(served)}, weights, found)
    return plan.decide(proposal, plan.evaluate(proposal, {}, {}, adapters), [], checked=True)


def shown(decided):
    [change] = decided.changes
    return change.kind, change.details


def test_each_adapter_that_changes_gets_a_line_and_none_restarts_the_base():
    served = [pin("same"), pin("gone"), pin("tuned"), broken("mended")]
    found = [pin("same"), pin("tuned", "v2"), pin("mended"), pin("new", trained_on="org/other")]
    assert shown(decide(served, found)) == (
        "update",
        [
            "adapters.gone: removed",
            "adapters.tuned: files v1 -> files v2",
            "adapters.mended: it can be served again",
            "adapters.new: added, from /new (it was trained on org/other, not on org/base)",
        ],
    )


def test_each_preset_that_changes_gets_a_line_without_its_values():
    old = {"presets": {"same": {"n": [1]}, "gone": {}, "tuned": {"echo": 1, "n": 1, "seed": 1}}}
    new = {"presets": {"same": {"n": [1]}, "tuned": {"echo": True, "n": 1}, "new": {}}}
    lines = ["presets.gone: removed", "presets.tuned: changed echo, seed", "presets.new: added"]
    assert shown(decide([], [], old=old, new=new)) == ("update", lines)


def test_a_thousand_adapters_take_twenty_lines_in_a_plan_and_in_a_refusal():
    _, lines = shown(decide([], [pin(f"a{n}") for n in range(1000)]))
    assert (len(lines), lines[-1]) == (20, "and 981 more adapters")
    with pytest.raises(ConfigError, match=r"a18.*\nand 981 more adapters\nNothing was changed"):
        decide([], [broken(f"a{n}") for n in range(1000)])


@pytest.mark.parametrize(
    ("started_for", "rank", "fields", "restart"),
    [
        (0, 8, {}, "restart: a has rank 8, and vllm is set up for no adapters"),
        (8, 32, {}, "restart: a has rank 32, and vllm is set up for ranks of up to 16"),
        (8, 16, {}, None),
        (0, 16, {"args": "--enable-lora"}, None),
        (0, 64, {"args": "--enable-lora --max-lora-rank 64"}, None),
    ],
)
def test_only_a_rank_that_vllm_has_no_room_for_restarts_it(started_for, rank, fields, restart):
    decided = decide([], [pin("a", rank=rank)], started_for=started_for, old=fields, new=fields)
    kind, [_, *further_lines] = shown(decided)
    assert (kind, further_lines) == (("replace", [restart]) if restart else ("update", []))
    # The base keeps its commit, and needs a trial only if it is running.
    weights = {"base": WeightsId(commit="c" * 40)} if restart else {}
    assert (decided.weights, decided.changed_in_place) == (weights, set())


def test_the_torch_engine_takes_any_rank_without_a_restart():
    assert shown(decide([], [pin("a", rank=256)], started_for=0, engine="torch"))[0] == "update"


def test_an_adapter_that_has_broken_holds_up_only_the_applies_that_concern_it():
    decided = decide([pin("a")], [broken("a"), pin("b")])
    assert list(decided.adapters["base"]) == ["b"]
    message = r"base: adapter a \(/a\): it is broken\."
    for new in ({}, {"args": "--seed 1"}):
        with pytest.raises(ConfigError, match=message):
            decide([pin("a")], [broken("a")], new=new)


def test_files_need_not_be_on_every_node_but_must_be_equal_where_they_are():
    absent = broken("a", NO_DIRECTORY)
    decided = decide([], [absent], [pin("a")], [pin("a", node="two")])
    assert decided.adapters["base"]["a"].weights.copies.keys() == {"one", "two"}
    with pytest.raises(ConfigError, match="its files differ between the nodes"):
        decide([], [pin("a")], [pin("a", "v2", node="two")])
    with pytest.raises(ConfigError, match="it is broken"):
        decide([], [absent], [broken("a")])
