"""The banner that `fma serve` prints once it is ready: its addresses, and a request to try."""

import json
import shlex

from fma_ray.client import DEFAULT_URL
from fma_ray.cluster.deployment import Deployment
from fma_ray.config import Config
from fma_ray.units import format_names

_MAX_MODELS_NAMED = 8


def ready_banner(deployment: Deployment, url: str, config: Config, *, needs_key: bool) -> str:
    """Return the banner for a server at `url`. With `needs_key`, its example sends FMA_API_KEY."""
    status_command = "fma status" if url == DEFAULT_URL else f"fma status --url {url}"
    lines = [
        "",
        _heading(config),
        f"  OpenAI base URL  {url}/v1",
        f"  Status page      {url}/ui",
        f"  Ray dashboard    {deployment.dashboard_url or 'not running on this cluster'}",
        f"  Status command   {status_command}",
        f"  Admin token      {deployment.token_file}",
    ]
    if not deployment.fast_path:
        lines.append("Ray Serve was already running here, so requests use its proxy and its port.")
    model = next(iter(config.models), "NAME")
    # The base may only have come along with an adapter, which is then what its user wants to try.
    if len(config.models) == 1 and config.models[model].model == model:
        model = next(iter(config.models[model].adapters), model)
    lines += ["", "Try it:", _example_request(url, model, needs_key=needs_key), ""]
    return "\n".join(lines)


def _heading(config: Config) -> str:
    if config.kubernetes:
        namespace = config.kubernetes.namespace
        return f"Serving the models of the config, and of the Kubernetes namespace {namespace}"
    adapters = [name for model in config.models.values() for name in model.adapters]
    return f"Serving {format_names([*config.models, *adapters], _MAX_MODELS_NAMED)}"


def _example_request(url: str, model: str, *, needs_key: bool) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 40}
    authorization = ' -H "Authorization: Bearer $FMA_API_KEY"' if needs_key else ""
    return (
        f"  curl {url}/v1/chat/completions{authorization} \\\n"
        f"    -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
    )
