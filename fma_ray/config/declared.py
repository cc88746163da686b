"""A model that the Kubernetes bridge has read from llm-d's custom resources."""

import hashlib

from pydantic import ConfigDict, Field

from fma_ray.config.schema import ModelConfig


class DeclaredModel(ModelConfig):
    """An InferenceServerConfig, with its LauncherConfig."""

    # The controller's stored record has the last two fields under their aliases.
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    port: int
    labels: dict[str, str]
    annotations: dict[str, str]
    launcher_config: str = Field(
        default="", validation_alias="family", serialization_alias="family"
    )
    launcher_config_limit: int | None = Field(
        default=None, validation_alias="family_limit", serialization_alias="family_limit"
    )

    @property
    def revision(self) -> str:
        served = (self.port, sorted(self.labels.items()), sorted(self.annotations.items()))
        return hashlib.sha256(repr((super().revision, served)).encode()).hexdigest()[:16]
