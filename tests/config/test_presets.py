"""A preset's values are read as the JSON that their writer meant."""

import json

import pytest

from fma_ray.config import ConfigError, from_mapping
from fma_ray.protocol.routing import Target

PRESET = (
    "models:\n  a:\n    model: org/a\n    adapters: {sql: ./sql}\n    presets:\n      p:\n        "
)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (
            "[0, 0.0, -1, .5, 1e-3, 1.0e+06, 123456789012345678901234567890]",
            [0, 0.0, -1, 0.5, 0.001, 1e6, 123456789012345678901234567890],
        ),
        (
            "[true, False, null, ~, 'true', 'no', \"5\"]",
            [True, False, None, None, "true", "no", "5"],
        ),
        ("[none, 2024-01-01, 12:30, 1.2.3]", ["none", "2024-01-01", "12:30", "1.2.3"]),
        (
            "{50256: -100, env: null, args: [{a: 1}]}",
            {"50256": -100, "env": None, "args": [{"a": 1}]},
        ),
        ("|-\n          5", "5"),
        ("${SET}", 0.25),
        ("${UNSET:-false}", False),
        ("'${SET}'", "0.25"),
        ("$${SET}", "${SET}"),
    ],
)
def test_a_value_has_the_type_that_it_is_written_in(read, monkeypatch, written, meant):
    monkeypatch.setenv("SET", "0.25")
    preset = read(f"{PRESET}x: {written}").names()["p"].preset
    assert json.dumps(preset) == json.dumps({"x": meant})


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("x: no", "p.x: should be true or false, or text in quotes"),
        ("x: [010]", "p.x[0]: should be a plain number"),
        ("x: 1_000", "p.x: should be a plain number"),
        ("x: .inf", "p.x: should be a plain number"),
        ("x: 1e999", "p.x: holds a value that JSON cannot express"),
        ("temperature: 0,5", "p.temperature: should be a number"),
        ("chat_template_kwargs: {enable_thinking: 'false'}", "enable_thinking: should be true or"),
        ("chat_template_kwargs: {enable_thinking:false}", "is not a field's name"),
        ("max-tokens: 5", "p.max-tokens: is not a field's name"),
        ("stream: true", "p.stream: cannot have a default"),
        ("messages: []", "p.messages: cannot have a default"),
        ("extra_body: {top_k: 1}", "p.extra_body: is only an argument of OpenAI's client"),
        ("model: other", "p.model: should be one of the adapters of a"),
        ("model: [sql]", "p.model: should be one of the adapters of a"),
    ],
)
def test_a_doubtful_value_is_refused_with_its_line(refusal, written, expected):
    message = refusal(PRESET + written)
    assert "c.yaml:7: models.a.presets.p." in message
    assert expected in message


def test_a_preset_may_be_empty_be_for_an_adapter_or_extend_another(read):
    names = read(PRESET + "\n      q: &q {seed: 1}\n      r: {<<: *q, model: sql}").names()
    assert names["p"] == Target(model="a", preset={})
    assert names["r"] == Target(model="a", adapter="sql", preset={"seed": 1})


def test_a_mapping_from_python_keeps_its_types():
    def preset_of(defaults):
        return from_mapping({"models": {"a": {"model": "m", "presets": {"p": defaults}}}}).names()[
            "p"
        ]

    assert preset_of({"user": "1", "x": {5: True}}).preset == {"user": "1", "x": {"5": True}}
    with pytest.raises(ConfigError, match=r"presets\.p\.x: should be a value that JSON can"):
        preset_of({"x": {1, 2}})
