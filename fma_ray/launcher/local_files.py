"""The files on this node that a model's config names, and whether they are still a revision's."""

import socket
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fma_ray.config import ModelConfig, sources
from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.registry import driver_for
from fma_ray.errors import FmaError
from fma_ray.model_files import checkpoint, hub
from fma_ray.model_files.identity import identify
from fma_ray.protocol.launcher import FileInspection
from fma_ray.protocol.revision import LocalCopy, Revision, WeightsId


class LocalFiles:
    """Its methods read the disk, so call them in a thread."""

    def __init__(self, directory: Path, env: Mapping[str, str]) -> None:
        self._directory, self._env = directory, env
        self._node = socket.gethostname()

    def identify(self, model: ModelConfig) -> WeightsId:
        return self._identify(model, self._path_of(model.model))

    def inspect(self, model: ModelConfig, driver: EngineDriver) -> FileInspection:
        """Describe the model's files as they are now."""
        folder = checkpoint.find(model.model, model.args, self._directory, self._env)
        if folder is None and hub.is_path(model.model):
            return FileInspection(
                problem=f"there is no folder {model.model} on any launcher's node."
            )
        path = self._path_of(model.model)
        if path and (why := sources.why_not_a_model(Path(path), model.engine, model.args)):
            return FileInspection(problem=why)
        try:
            weights = self._identify(model, path)
        except OSError as error:
            return FileInspection(problem=f"{error.filename} cannot be read: {error.strerror}.")
        weight_bytes = driver.weight_bytes(folder, model.args) if folder else 0
        return FileInspection(weights=weights, weight_bytes=weight_bytes)

    def find(self, revision: Revision, wanted: WeightsId | None) -> WeightsId:
        """Return `wanted` with this node's copy of it; or, given none, what is here now."""
        model = revision.config
        here = self._path_of(model.model)
        try:
            if wanted is None:
                return self._identify(model, here)
            # Another node's path may be on a shared disk, where a link has since moved on.
            for path in dict.fromkeys([*(copy.path for copy in wanted.copies.values()), here]):
                found = replace(self._identify(model, path), commit=wanted.commit)
                if not found.differs_from(wanted):
                    return found
        except OSError as error:
            message = f"{revision.name} cannot start: one of its files cannot be read."
            raise FmaError("engine_start_failed", message, detail=str(error)) from None
        raise files_changed(revision)

    def source(self, revision: Revision, weights: WeightsId) -> str:
        """Return what to fetch: this node's path for a local model, and otherwise its name."""
        copy = weights.copies.get(self._node)
        return copy.path if copy and copy.path else revision.config.model

    def _identify(self, model: ModelConfig, path: str) -> WeightsId:
        named = driver_for(model.engine).input_paths(model.args)
        paths = [Path(found) for found in (path, *map(self._path_of, named)) if found]
        if not paths:
            return WeightsId()
        files = identify(paths)
        copy = LocalCopy(path=path, times=files.times)
        return WeightsId(contents=files.contents, copies={self._node: copy})

    def _path_of(self, name: str) -> str:
        path = checkpoint.local_path(name, self._directory, self._env)
        return str(path.resolve()) if path else ""


def files_changed(revision: Revision) -> FmaError:
    return FmaError(
        "engine_start_failed",
        f"{revision.name} cannot start: its files have changed or gone since its revision was "
        "made. An administrator can serve the new ones with `fma apply`, or put the old ones back "
        "with their times, as `cp -p` does.",
        detail=f"On {socket.gethostname()}, {revision.config.model} is not as it was.",
    )
