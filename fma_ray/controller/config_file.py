"""This module says in the status when the config file of `fma serve` differs from what is served.

The comparison is made here, because any apply changes its result.
"""

import shlex

from fma_ray.config import Config, ConfigError, diff
from fma_ray.controller.registry import ModelRegistry
from fma_ray.protocol.config_file import ConfigFileApi, ConfigFileReport
from fma_ray.status import ChangeKind
from fma_ray.units import format_names

_MAX_MODELS_NAMED = 8
_KINDS_BY_VERB = {
    "adds": [ChangeKind.ADD],
    "changes": [ChangeKind.UPDATE, ChangeKind.REPLACE],
    "removes": [ChangeKind.REMOVE],
}


class ConfigFileStatus(ConfigFileApi):
    """Holds the last report of the file. After a restart it has none, until that is sent again."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._report: ConfigFileReport | None = None
        self._compared_with: Config | None = None
        self._note = ""

    async def report_config_file(self, report: ConfigFileReport) -> None:
        self._report = report
        self._compared_with = None

    async def knows_config_file(self) -> bool:
        return self._report is not None

    @property
    def note(self) -> str:
        """What an operator should know about the file. It is empty if the file is being served."""
        served = self._registry.current.config
        if self._report and served is not self._compared_with:
            self._note = _describe(self._report, served)
            self._compared_with = served
        return self._note


def _describe(report: ConfigFileReport, served: Config) -> str:
    if report.config is None or report.is_being_applied:
        return report.problem
    differs = f"The config file {report.path} differs from what is served"
    try:
        changes = diff.between(served, report.config)
    except ConfigError as error:
        return report.problem or f"{differs}: {' '.join(str(error).splitlines())}"
    if not changes:
        return ""
    if report.problem:
        return report.problem
    clauses = [
        f"{verb} {format_names(models, _MAX_MODELS_NAMED)}"
        for verb, kinds in _KINDS_BY_VERB.items()
        if (models := [change.model for change in changes if change.kind in kinds])
    ]
    advice = f"To serve it, run: fma apply {shlex.quote(report.path)}"
    return f"{differs}: it {'; '.join(clauses)}. {advice}"
