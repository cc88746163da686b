"""The config of a model that comes from llm-d's custom resources rather than from a file."""

from pydantic import ConfigDict, Field

from fma_ray.config.model_schema import ModelConfig, digest


class DeclaredModel(ModelConfig):
    """A model that the bridge has read from an InferenceServerConfig and its LauncherConfig."""

    # The controller's stored record has the last two fields under their aliases.
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    # The port on which its provider Pods listen, and the labels and annotations that they get.
    port: int
    labels: dict[str, str]
    annotations: dict[str, str]
    # The name of its LauncherConfig.
    launcher_config: str = Field(
        default="", validation_alias="family", serialization_alias="family"
    )
    # The most engines of that launcher config on one GPU. It is `maxInstances` there.
    launcher_config_limit: int | None = Field(
        default=None, validation_alias="family_limit", serialization_alias="family_limit"
    )

    @property
    def has_auto_share(self) -> bool:
        """Never, because its requester Pods say which GPUs it has."""
        return False

    @property
    def settings_digest(self) -> str:
        """A digest of the settings that neither a running engine nor its provider can change."""
        provider = (self.port, sorted(self.labels.items()), sorted(self.annotations.items()))
        return digest((super().settings_digest, provider))
