"""The benchmarks' check on answers accepts a variant's own, and nothing else."""

import operator

import numpy as np
import pytest

from benchmarks import variants
from testkit.checkpoints import make_base, reference


@pytest.mark.slow
@pytest.mark.parametrize("make", [variants.fine_tunes, variants.adapters])
def test_each_variant_has_the_logprobs_of_its_own_files(tmp_path, monkeypatch, make):
    if make is variants.adapters:  # The fine-tunes cover the process, whose imports take seconds.
        monkeypatch.setattr(variants, "_in_own_process", operator.call)
    base = make_base(tmp_path / "base")
    for name, variant in make(str(base), tmp_path, 2).items():
        if name.startswith("adapter"):
            answer = reference(base, variants.PROMPT, 1, adapter=variant.directory)
        else:
            answer = reference(variant.directory, variants.PROMPT, 1)
        assert variant.logprobs[answer.tokens] == pytest.approx(answer.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("answer", "is_right"), [([-1.05, -2], True), ([-2, -1], False), ([-1.4, -1.6], False)]
)
def test_an_answer_may_be_rounded_but_not_come_from_another_or_a_mixture(
    tmp_path, answer, is_right
):
    made = {
        name: variants.Variant(tmp_path / name, np.array(logprobs))
        for name, logprobs in {"a": [-1, -2], "b": [-2, -1]}.items()
    }
    assert variants.comes_from("a", dict(enumerate(answer)), made) == is_right
