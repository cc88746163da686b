"""The banner that `fma serve` prints once it is ready: its addresses, and a request to try."""

import json
import shlex
from collections.abc import Mapping

from fma_ray.client import DEFAULT_URL
from fma_ray.cluster.deployment import Deployment
from fma_ray.config import Config
from fma_ray.gateway.auth import API_KEY_VARIABLE, Access
from fma_ray.protocol.profile import ModelKind
from fma_ray.status import Status
from fma_ray.units import format_names

_MAX_MODELS_NAMED = 8
_CHAT = ModelKind.GENERATE
# The route and the body of the example for each kind of model that takes JSON.
_JSON_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    _CHAT: (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 40},
    ),
    ModelKind.EMBED: ("/v1/embeddings", {"input": "Hello!"}),
    ModelKind.RERANK: ("/v1/rerank", {"query": "A pet", "documents": ["A car", "A cat"]}),
    ModelKind.CLASSIFY: ("/classify", {"input": "What a fine day!"}),
}


def ready_banner(
    deployment: Deployment, url: str, config: Config, access: Access, status: Status
) -> str:
    """Return the banner for a server at `url`."""
    kinds = {model.name: model.kind for model in status.models if model.kind}
    status_command = "fma status" if url == DEFAULT_URL else f"fma status --url {url}"
    lines = [
        "",
        _heading(config, kinds),
        f"  OpenAI base URL  {url}/v1",
        f"  Status page      {url}/ui",
        f"  Ray dashboard    {deployment.dashboard_url or 'not running on this cluster'}",
        f"  Status command   {status_command}",
        f"  Key              {_accepted_keys(access)}",
        f"  Admin token      {deployment.token_file}",
    ]
    if not deployment.fast_path:
        lines.append("Ray Serve was already running here, so requests use its proxy and its port.")
    example = _example_request(url, *_model_to_try(config, kinds), access)
    return "\n".join([*lines, "", "Try it:", example, ""])


def _heading(config: Config, kinds: Mapping[str, str]) -> str:
    if config.kubernetes:
        namespace = config.kubernetes.namespace
        return f"Serving the models of the config, and of the Kubernetes namespace {namespace}"
    labels = {name: f"{name} ({kind})" for name, kind in kinds.items() if kind != _CHAT}
    names = [labels.get(name, name) for name in config.models]
    adapters = [name for model in config.models.values() for name in model.adapters]
    return f"Serving {format_names([*names, *adapters], _MAX_MODELS_NAMED)}"


def _accepted_keys(access: Access) -> str:
    """Say what inference needs, so that a start without the named keys does not go unnoticed."""
    if access.api_key_sha256:
        return f"{API_KEY_VARIABLE} or a named key" if access.named_keys else API_KEY_VARIABLE
    return "a named key, from `fma keys create`" if access.named_keys else "none is needed"


def _model_to_try(config: Config, kinds: Mapping[str, str]) -> tuple[str, str]:
    """Return a name and its kind: a chat model if there is one, or else one whose kind is known."""
    chat_models = [name for name, kind in kinds.items() if kind == _CHAT]
    name = next(iter(chat_models or kinds or config.models), "NAME")
    kind = kinds.get(name, _CHAT)
    # The base may only have come along with an adapter, which is then what its user wants to try.
    if list(config.models) == [name] and config.models[name].model == name:
        name = next(iter(config.models[name].adapters), name)
    return name, kind


def _example_request(url: str, model: str, kind: str, access: Access) -> str:
    if kind == ModelKind.TRANSCRIBE:
        path = "/v1/audio/transcriptions"
        # With -F, curl would read a name that begins with @ as a file's.
        body = f"--form-string {shlex.quote(f'model={model}')} -F file=@speech.wav"
    else:
        path, fields = _JSON_EXAMPLES[kind]
        text = json.dumps({"model": model, **fields})
        body = f"-H 'Content-Type: application/json' -d {shlex.quote(text)}"
    variable = API_KEY_VARIABLE if access.api_key_sha256 else "KEY"
    authorization = f' -H "Authorization: Bearer ${variable}"' if access.requires_key() else ""
    return f"  curl {url}{path}{authorization} \\\n    {body}"
