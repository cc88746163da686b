"""The banner of `fma serve` ends with a request that suits one of the models."""

import shlex
from pathlib import Path

import pytest

from fma_ray.cli.serve_banner import ready_banner
from fma_ray.cluster.deployment import Deployment
from fma_ray.config import Config
from fma_ray.gateway import model_kinds
from fma_ray.protocol.profile import ModelKind
from fma_ray.status import ModelStatus, Status

URL = "http://127.0.0.1:8000"
DEPLOYMENT = Deployment(
    host="127.0.0.1", port=8000, dashboard_url=None, fast_path=True, token_file=Path("token")
)


def banner(**kinds):
    config = Config.model_validate({"models": dict.fromkeys(kinds, "org/model")})
    models = [
        ModelStatus(name=name, kind=kind, aliases=[], state="stopped", waiting=0)
        for name, kind in kinds.items()
    ]
    status = Status(ready=True, models=models, launchers=[], notes=[])
    return ready_banner(DEPLOYMENT, URL, config, status, needs_key=False)


@pytest.mark.parametrize("kind", ModelKind)
def test_the_example_is_on_a_route_that_the_model_serves(kind):
    _, url, *_ = shlex.split(banner(a=kind).partition("Try it:")[2])
    assert kind in model_kinds.serving(url.removeprefix(URL))


def test_a_chat_model_is_preferred_and_the_others_are_labelled():
    text = banner(a="embed", b=None, c="generate")
    assert "Serving a (embed), b, c\n" in text
    assert '"model": "c"' in text
