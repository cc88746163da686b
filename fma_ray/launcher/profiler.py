"""This module finds out what kind each model is and what memory it needs, before any download.

It reads only small files and headers: from the disk if the model is here, and otherwise from the
hub. A launcher does this for the controller's plan, and `fma check` does it without a launcher.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache

from fma_ray.config import ModelConfig
from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.model_files import hub, summary
from fma_ray.model_files.summary import ModelSummary
from fma_ray.protocol.profile import ModelProfile

logger = logging.getLogger(__name__)

HUB_WAIT_S = 6.0  # For all the models of one call together.
_KEEP_ANSWERS_S = 360.0  # The controller asks again within 5 minutes if an answer was too late.
_LOOKUPS_AT_ONCE = 16
_UNKNOWN = ModelSummary()

_LookupKey = tuple[str, tuple[str, ...], frozenset[tuple[str, str]]]  # A model, its args and env.


class SummaryReader:
    """Reads models' summaries. A look-up that is too late for one call goes on for the next."""

    def __init__(self, files: LocalFiles) -> None:
        self._files = files
        # The look-ups have their own threads, so that a slow hub delays none of a launcher's work.
        self._threads = ThreadPoolExecutor(_LOOKUPS_AT_ONCE)
        self._lookups: dict[_LookupKey, asyncio.Future[ModelSummary]] = {}

    async def read(
        self, models: Mapping[str, ModelConfig], wait_s: float = HUB_WAIT_S
    ) -> dict[str, ModelSummary]:
        """Return a summary for each model's name. That of a model that cannot be read is empty."""
        # To a user's own engine or command, `model` may mean anything, so the hub is not asked.
        readable = {name: model for name, model in models.items() if model.driver.has_profile}
        summaries = await asyncio.to_thread(self._read_here, readable)
        lookups = {
            name: self._look_up(model)
            for name, model in readable.items()
            if name not in summaries and not hub.is_path(model.model)
        }
        if lookups:
            done, _ = await asyncio.wait(set(lookups.values()), timeout=wait_s)
            summaries |= {name: _answer(each) for name, each in lookups.items() if each in done}
        return {name: summaries.get(name, _UNKNOWN) for name in models}

    def close(self) -> None:
        """Give up the look-ups that have not begun."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _read_here(self, models: Mapping[str, ModelConfig]) -> dict[str, ModelSummary]:
        """Summarise the models that have a path here, or whose weights are in the hub's cache."""
        read = cache(summary.read)  # Many models may have the same files.
        summaries = {}
        for name, model in models.items():
            if path := self._files.find_model(model):
                found = read(path)
                # The hub's cache may have only a model's small files, which do not tell its size.
                has_weights = found.gguf or found.checkpoint.file_bytes
                if has_weights or self._files.resolve(model.model):
                    summaries[name] = found
        return summaries

    def _look_up(self, model: ModelConfig) -> asyncio.Future[ModelSummary]:
        env = self._files.env_of(model)
        key = (model.model, tuple(model.args), frozenset(env.items()))
        loop = asyncio.get_running_loop()

        def forget_later(lookup: asyncio.Future[ModelSummary]) -> None:
            keep_s = 0 if _answer(lookup) == _UNKNOWN else _KEEP_ANSWERS_S
            loop.call_later(keep_s, self._lookups.pop, key)

        if key not in self._lookups:
            arguments = (model.model, model.args, env)
            self._lookups[key] = loop.run_in_executor(self._threads, summary.look_up, *arguments)
            self._lookups[key].add_done_callback(forget_later)
        return self._lookups[key]


async def read_summaries(
    models: Mapping[str, ModelConfig], files: LocalFiles
) -> dict[str, ModelSummary]:
    """Return a summary for each model's name, for a command that cannot ask again later."""
    with closing(SummaryReader(files)) as reader:
        return await reader.read(models, summary.LOOK_UP_DEADLINE_S)


def profile_of(
    name: str,
    driver: EngineDriver,
    model: ModelSummary,
    args: Sequence[str],
    hardware: NodeHardware,
) -> ModelProfile:
    """Return the driver's profile of the model `name`, or an empty one if the driver fails.

    A model's files may hold anything, and its engine may be able to serve it all the same.
    """
    try:
        profile = driver.profile(model, args, hardware)
    except Exception:
        logger.exception("Model '%s' could not be sized, so it takes a whole device.", name)
        profile = ModelProfile()
    return replace(profile, engine=driver.name)


def _answer(lookup: asyncio.Future[ModelSummary]) -> ModelSummary:
    return _UNKNOWN if lookup.cancelled() or lookup.exception() else lookup.result()
