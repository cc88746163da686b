"""What to write in place of a key of llama-swap, Ollama, LiteLLM, Ray Serve or vLLM."""

import difflib
import re
from collections.abc import Sequence

from fma_ray.config.yaml_document import KeyPath
from fma_ray.engines.vllm import arity, flags

_IN_A_MODEL = {
    "ttl keep_alive idle_timeout downscale_delay_s unload_after": (
        "Write idle_sleep in the model, such as `idle_sleep: 5m`."
    ),
    "cmd command cmd_stop proxy check_endpoint": (
        "fma-ray starts the engine itself. Write the weights in `model` and vLLM's flags in `args`."
    ),
    "path model_path model_id model_source model_loading_config repo repo_id litellm_params url": (
        "Write the hub name or the folder in `model`."
    ),
    "name model_name use_model_name alias": (
        "The key above is the model's name. Write further names in `aliases`."
    ),
    "engine_kwargs engine_args extra_args vllm_args flags options arguments": (
        "Write vLLM's flags in `args`, such as `args: --max-model-len 8192`."
    ),
    "environment env_vars runtime_env": "Write variables in `env`, such as `env: {NAME: value}`.",
    "num_replicas min_replicas max_replicas autoscaling_config deployment_config": (
        "Write `replicas: {min: 0, max: 2}` in the model."
    ),
    "gpus num_gpus resources": "Write `gpu` in the model, such as `gpu: 2` or `gpu: 0.5`.",
    "health_check_timeout": "Write start_timeout in the model, such as `start_timeout: 10m`.",
    "concurrency_limit max_queued_requests": "Write max_queue in the model.",
    "num_ctx context_length ctx_size": "Write `args: --max-model-len 8192` in the model.",
    "persistent pinned": "Write `replicas: {min: 1}` in the model, to keep it awake.",
}
_AT_THE_TOP = {
    "model model_list llm_configs applications": (
        "Write `models:`, and below it a line such as `qwen: Qwen/Qwen3-8B` for each model."
    ),
    "groups matrix": "Models are awake together when their `gpu` shares fit, such as `gpu: 0.5`.",
    "macros": "Use YAML's anchors, or ${NAME} for an environment variable.",
    "hooks": "Write `preload: true` in each model that should start at once.",
    "start_port": "fma-ray chooses the engines' ports. Leave it out.",
    "api_keys master_key": "Set the variable FMA_API_KEY for `fma serve`.",
}


def for_unknown_key(path: KeyPath, valid: Sequence[str]) -> str:
    """Return a sentence that says what to write instead, or nothing."""
    key = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", str(path[-1]).lstrip("-")).lower()
    if key in valid:
        return f"Did you mean {key}?"
    is_top, is_model = len(path) == 1, len(path) == 3 and path[0] == "models"
    hints = _AT_THE_TOP | _IN_A_MODEL if is_top else _IN_A_MODEL if is_model else {}
    if hint := next((hint for keys, hint in hints.items() if key in keys.split()), None):
        return hint
    flag = "--" + key.replace("_", "-")
    if hints and flag in flags.OWNED_FLAGS:
        return f"{flags.OWNED_ADVICE[flag]}."
    if hints and flag in arity.VALUE_COUNTS:
        value = " VALUE" if arity.VALUE_COUNTS[flag][1] else ""
        return f"That is a flag of vLLM's. Write `args: {flag}{value}` in the model."
    near = difflib.get_close_matches(key, valid, n=1)
    return f"Did you mean {near[0]}?" if near else ""
