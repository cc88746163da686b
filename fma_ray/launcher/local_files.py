"""This module identifies the local files that a model's config names, and notices when they change.

Those files are the model's directory, if it is not from the hub, and any that its flags name, such
as a chat template. A revision serves exactly the files that it was made with, or does not start.
"""

import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fma_ray.config import ModelConfig
from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.driver_registry import LLAMA_CPP
from fma_ray.errors import FmaError
from fma_ray.launcher.runtime import find_program
from fma_ray.model_files import hub, locations, validation
from fma_ray.model_files.identity import identify
from fma_ray.protocol.launcher import FileInspection
from fma_ray.protocol.revision import LocalCopy, Revision, WeightsId


class LocalFiles:
    """Finds models' files on this node. Relative paths start from `directory`.

    Its methods read the disk, so an event loop should call them in a thread.
    """

    def __init__(self, directory: Path, env: Mapping[str, str]) -> None:
        self._directory = directory
        self._env = env
        self.node = socket.gethostname()

    def identify(self, model: ModelConfig) -> WeightsId:
        """Return the identity of the model's files. Raise OSError if one cannot be read."""
        return self._identify_at(model, self.resolve(model.model))

    def inspect(self, model: ModelConfig, driver: EngineDriver) -> FileInspection:
        """Return the identity and size of the model's files, or why they cannot be served."""
        weights_directory = self.find_model(model)
        # The controller shows that something is missing only if every launcher lacks it.
        if model.command and not find_program(model, self._directory, self._env):
            program = model.command[0]
            return FileInspection(problem=f"{program} is not a program on any launcher's node.")
        if weights_directory is None and model.has_weights and hub.is_path(model.model):
            what = "directory" if model.driver.can_sleep else "file or directory"
            missing = f"there is no {what} {model.model} on any launcher's node."
            return FileInspection(problem=missing)
        model_path = self.resolve(model.model)
        if model_path and (why_not := why_unusable(model, Path(model_path))):
            return FileInspection(problem=why_not)
        try:
            weights = self._identify_at(model, model_path)
        except OSError as error:
            return FileInspection(problem=f"{error.filename} cannot be read: {error.strerror}.")
        if weights_directory is None:
            return FileInspection(weights=weights)
        weight_bytes = driver.weight_bytes(weights_directory, model.args)
        return FileInspection(weights=weights, weight_bytes=weight_bytes)

    def find(self, revision: Revision, wanted: WeightsId | None) -> WeightsId:
        """Return the identity of this node's copy of `wanted`. Raise FmaError if it has none.

        If `wanted` is None, any files will do, so return the identity of those that are here.
        """
        model = revision.config
        current_path = self.resolve(model.model)
        try:
            if wanted is None:
                return self._identify_at(model, current_path)
            # The paths of all known copies come first, even those of other nodes. They may be on a
            # shared disk, where the config's path is a link that has since been pointed elsewhere.
            known_paths = [copy.path for copy in wanted.copies.values()]
            for path in dict.fromkeys([*known_paths, current_path]):
                found = replace(self._identify_at(model, path), commit=wanted.commit)
                if not found.differs_from(wanted):
                    return found
        except OSError as error:
            message = f"Model '{revision.name}' cannot start: one of its files cannot be read."
            raise FmaError("engine_start_failed", message, detail=str(error)) from None
        raise files_changed_error(revision)

    def source(self, revision: Revision, weights: WeightsId) -> str:
        """Return what to fetch: this node's path for a local model, and otherwise its name."""
        copy = weights.copies.get(self.node)
        return copy.path if copy and copy.path else revision.config.model

    def find_model(self, model: ModelConfig) -> Path | None:
        """Return the model's directory, or its snapshot in the hub's cache, if there is one."""
        if not model.model:
            return None
        return locations.find_model(model.model, model.args, self._directory, self.env_of(model))

    def find_adapter(self, source: str, base: ModelConfig) -> Path | None:
        """Return an adapter's directory, or its snapshot in the hub's cache, if there is one."""
        return locations.find_adapter(source, self._directory, self.env_of(base))

    def input_files(self, model: ModelConfig) -> list[Path]:
        """Return the files on this node that the model's flags name."""
        paths = map(self.resolve, model.driver.input_paths(model.args))
        return [Path(path) for path in paths if path]

    def identify_directory(self, path: str) -> WeightsId:
        """Return the identity of an adapter's files. Raise OSError if one cannot be read."""
        return self._identify(path, [Path(path)])

    def find_copy(self, source: str, wanted: WeightsId) -> LocalCopy | None:
        """Return this node's copy of a local adapter's weights, as `find` does for a model's."""
        known_paths = [copy.path for copy in wanted.copies.values()]
        for path in filter(None, dict.fromkeys([*known_paths, self.resolve(source)])):
            with suppress(OSError):
                found = self.identify_directory(path)
                if not found.differs_from(wanted):
                    return found.copies[self.node]
        return None

    def resolve(self, name: str) -> str:
        """Return the real path that `name` stands for, or "" if it names nothing on this node."""
        path = name and locations.local_path(name, self._directory, self._env)
        return str(locations.real_path(path)) if path else ""

    def env_of(self, model: ModelConfig) -> dict[str, str]:
        """Return the variables that say where the model's hub, token and cache are."""
        return {**self._env, **model.env}

    def _identify_at(self, model: ModelConfig, model_path: str) -> WeightsId:
        """Identify the files at `model_path`, if any, together with those that the flags name."""
        own = [Path(model_path)] if model_path else []
        paths = [*own, *self.input_files(model)]
        return self._identify(model_path, paths) if paths else WeightsId()

    def _identify(self, directory: str, paths: Sequence[Path]) -> WeightsId:
        identity = identify(paths)
        copy = LocalCopy(path=directory, times=identity.times)
        return WeightsId(contents=identity.contents, copies={self.node: copy})


def why_unusable(model: ModelConfig, path: Path) -> str | None:
    """Return why the model's engine could not load `path`, if that is known without a start."""
    if model.driver is LLAMA_CPP:
        return validation.why_not_gguf(locations.gguf_file_in(path) or path)
    return validation.why_not_a_model(path, model.args) if model.has_built_in_engine else None


def files_changed_error(revision: Revision) -> FmaError:
    """Return the error for a revision whose files on this node are not those it was made with."""
    return FmaError(
        "engine_start_failed",
        f"Model '{revision.name}' cannot start: its files have changed or gone since its revision "
        "was made. An administrator can serve the new files with `fma apply`, or restore the old "
        "ones with their modification times, as `cp -p` does.",
        detail=f"On {socket.gethostname()}, the files of {revision.config.model} have changed.",
    )
