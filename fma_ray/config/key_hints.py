"""Suggests what to write in place of an unknown key.

Besides misspellings, it recognises the keys of llama-swap, Ollama, LiteLLM, Ray Serve and vLLM,
which people bring along when they move a config over.
"""

import difflib
import re
from collections.abc import Mapping, Sequence

from fma_ray.config.yaml_document import KeyPath
from fma_ray.engines.vllm import flag_table, flags

# In both tables, each entry lists other tools' keys, separated by spaces, and gives their hint.
_MODEL_HINTS = {
    "ttl global_ttl keep_alive idle_timeout downscale_delay_s unload_after": (
        "Write idle_sleep in the model, such as `idle_sleep: 5m`."
    ),
    "cmd": "Write it as `command`. It then needs no `model`.",
    "cmd_stop": "Leave it out. The command gets SIGTERM, and SIGKILL 3 seconds later.",
    "proxy": "Leave it out, and have the command listen on 127.0.0.1 at ${PORT}.",
    "check_endpoint health_check healthcheck health_path": (
        "Write `health` in the model, such as `health: /v1/models`."
    ),
    "macros": (
        "Use YAML's anchors, and put what differs between models in `model` and `args`. ${NAME} is "
        "an environment variable."
    ),
    "description metadata unlisted send_loading_state timeouts": (
        "fma-ray has no such setting. Leave it out."
    ),
    "path model_path model_id model_source model_loading_config repo repo_id litellm_params url": (
        "Write the hub name or the directory in `model`."
    ),
    "name model_name alias": (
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
    "lora loras lora_adapters lora_modules lora_config adapter": (
        "Write `adapters: {NAME: ./folder}` in the base model."
    ),
    "base base_model": "To choose an adapter's base, list it under that model's `adapters`.",
    "filters set_params set_params_by_id parameters params defaults temperature top_p max_tokens": (
        "Write defaults for requests in the model, such as `presets: {NAME: {temperature: 0}}`."
    ),
    "persistent pinned": "Write `replicas: {min: 1}` in the model, to keep it awake.",
}
_TOP_LEVEL_HINTS = {
    "model model_list llm_configs applications": (
        "Write `models:`, and below it a line such as `qwen: Qwen/Qwen3-8B` for each model."
    ),
    "groups matrix": (
        "Models are awake together when their shares fit. Give each command one, as in `gpu: 0.5`."
    ),
    "log_level log_to_stdout log_time_format": "Leave it out. `fma logs` has each model's output.",
    "include_aliases_in_list": "Leave it out. /v1/models always lists the aliases.",
    "hooks": "Write `preload: true` in each model that should start at once.",
    "adapters presets command health": "Write it in the model that it is for.",
    "start_port": "fma-ray chooses the engines' ports. Leave it out.",
    "api_keys master_key": "Set the variable FMA_API_KEY for `fma serve`.",
}


def for_unknown_key(path: KeyPath, valid: Sequence[str]) -> str:
    """Return a sentence that says what to write instead, or an empty string."""
    key = _snake_case(str(path[-1]))
    if key in valid:
        return f"Did you mean {key}?"
    hint = ""
    if len(path) == 1:  # A model's key may also have been put at the top level by mistake.
        hint = _hint_for_foreign_key(key, _TOP_LEVEL_HINTS | _MODEL_HINTS)
    elif len(path) == 3 and path[0] == "models":
        hint = _hint_for_foreign_key(key, _MODEL_HINTS)
    if hint:
        return hint
    nearest = difflib.get_close_matches(key, valid, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def _snake_case(key: str) -> str:
    """Turn `idleSleep` or `--idle-sleep` into `idle_sleep`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key.lstrip("-")).lower()


def _hint_for_foreign_key(key: str, hints: Mapping[str, str]) -> str:
    """Return the hint for a key in `hints` or for one of vLLM's flags, or an empty string."""
    for keys, hint in hints.items():
        if key in keys.split():
            return hint
    flag = "--" + key.replace("_", "-")
    if flag in flags.OWNED_FLAGS:
        return f"{flags.OWNED_ADVICE[flag]}."
    if flag in flag_table.VALUE_COUNTS:
        _, max_values = flag_table.VALUE_COUNTS[flag]
        example = f"{flag} VALUE" if max_values else flag
        return f"That is a vLLM flag. Write `args: {example}` in the model."
    return ""
