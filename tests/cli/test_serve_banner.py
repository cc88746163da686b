"""The banner of `fma serve` ends with a request that suits one of the models."""

import re
import shlex
from pathlib import Path

import pytest

from fma_ray.cli.serve_banner import ready_banner
from fma_ray.cluster.deployment import Deployment
from fma_ray.config import Config
from fma_ray.gateway import model_kinds
from fma_ray.gateway.auth import Access
from fma_ray.protocol.profile import ModelKind
from fma_ray.status import ModelStatus, Status

URL = "http://127.0.0.1:8000"
DEPLOYMENT = Deployment(
    host="127.0.0.1", port=8000, dashboard_url=None, fast_path=True, token_file=Path("token")
)


def banner(access=None, **kinds):
    config = Config.model_validate({"models": dict.fromkeys(kinds, "org/model")})
    models = [
        ModelStatus(name=name, kind=kind, aliases=[], state="stopped", waiting=0)
        for name, kind in kinds.items()
    ]
    status = Status(ready=True, models=models, launchers=[], notes=[])
    return ready_banner(DEPLOYMENT, URL, config, access or Access(), status)


@pytest.mark.parametrize("kind", ModelKind)
def test_the_example_is_on_a_route_that_the_model_serves(kind):
    _, url, *_ = shlex.split(banner(a=kind).partition("Try it:")[2])
    assert kind in model_kinds.serving(url.removeprefix(URL))


@pytest.mark.parametrize(
    ("access", "needed", "sent"),
    [
        (Access(admin_key_sha256="a"), "none is needed", []),
        (Access(api_key_sha256="a"), "FMA_API_KEY", ["FMA_API_KEY"]),
        (Access(api_key_sha256="a", named_keys=True), "or a named key", ["FMA_API_KEY"]),
        (Access(named_keys=True, insecure=True), "a named key", ["KEY"]),
    ],
)
def test_the_banner_says_which_key_is_needed(access, needed, sent):
    addresses, _, example = banner(access, a="generate").partition("Try it:")
    assert needed in addresses
    assert re.findall(r"Bearer \$(\w+)", example) == sent


def test_a_chat_model_is_preferred_and_the_others_are_labelled():
    text = banner(a="embed", b=None, c="generate")
    assert "Serving a (embed), b, c\n" in text
    assert '"model": "c"' in text
