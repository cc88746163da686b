"""Carries out a swap in vLLM's API server, so that nothing of the previous model remains.

The worker replaces the weights. The engine core has caches of what those weights computed, and the
API server has the model's names and its stored responses.
"""

import asyncio
from dataclasses import replace
from operator import attrgetter
from typing import Any

from fma_ray.engines.driver import SwapCommand
from fma_ray.engines.vllm import swap_rules
from fma_ray.engines.vllm.pauser import VllmPauser

_STORES = ("response_store", "msg_store", "event_store")
# The private attributes of the API server's state on which a swap relies.
_STATE_ATTRIBUTES = (
    "engine_client.reset_encoder_cache",
    "engine_client.reset_mm_cache",
    "engine_client.reset_prefix_cache",
    "openai_serving_models.base_model_paths",
    "openai_serving_models.registry.base_model_paths",
    "openai_serving_responses.background_tasks",
    *(f"openai_serving_responses.{store}" for store in _STORES),
)


def why_no_swap(state: Any) -> str | None:
    """Return why the API server that has this state cannot swap, or None if it can."""
    try:
        if reason := swap_rules.why_engine_cannot_swap(state.vllm_config):
            return reason
        attrgetter(*_STATE_ATTRIBUTES)(state)
    except AttributeError as error:
        return f"this release of vLLM lacks something that fma-ray needs for that ({error})"
    return None


async def swap(state: Any, pauser: VllmPauser, command: SwapCommand) -> str:
    """Replace the weights and the names, and return the id of the new weights' image."""
    engine = state.engine_client
    image = command.image
    await _forget_responses(state.openai_serving_responses)
    if image:
        await engine.collective_rpc("select_weights", args=(image, command.keep_previous))
    if command.wake:
        if await engine.is_sleeping() and not await pauser.wake():
            raise RuntimeError("vLLM reports that it is still asleep.")
        # This ends any request that vLLM still has, and waits for the steps that are under way.
        await engine.sleep(level=0, mode="abort")
    if not image:
        arguments = (command.model, command.tier, command.directory, command.keep_previous)
        [image] = await engine.collective_rpc("load_checkpoint", args=arguments)
    await _clear_caches(engine)
    _rename(state, command)
    if command.wake:
        await engine.wake_up(["scheduling"])
    return image


async def _forget_responses(responses: Any) -> None:
    """End the background responses of /v1/responses, and drop the stored ones."""
    tasks = list(responses.background_tasks.values())
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    for store in _STORES:
        getattr(responses, store).clear()


async def _clear_caches(engine: Any) -> None:
    if not await engine.reset_prefix_cache():
        raise RuntimeError("vLLM could not clear its prefix cache.")
    await engine.reset_mm_cache()
    await engine.reset_encoder_cache()


def _rename(state: Any, command: SwapCommand) -> None:
    """Make the API server answer to the new model's names only, and reply with the first."""
    models = state.openai_serving_models
    previous = models.base_model_paths[0]
    paths = [replace(previous, name=name, model_path=command.model) for name in command.names]
    models.base_model_paths = models.registry.base_model_paths = paths
    state.vllm_config.model_config.served_model_name = command.names[0]  # It is used in errors.
