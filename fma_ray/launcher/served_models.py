"""This module records which model an engine serves, and whose images it keeps. It does no I/O.

Models with equal weights have one image, under one id. So the engine may free an image only when
none of its models has that id any more.
"""

from dataclasses import dataclass, replace

from fma_ray.launcher.warm_up import OutputCheck
from fma_ray.protocol.memory import WeightImage
from fma_ray.protocol.revision import Revision, RevisionKey, WeightsId
from fma_ray.protocol.swap import KeptImage


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """A revision that an engine has loaded, or is loading."""

    revision: Revision
    weights: WeightsId
    output_check: OutputCheck


@dataclass(frozen=True, kw_only=True)
class KeptModel:
    """A revision that an engine served earlier, and can swap in without reading a file."""

    served: ServedModel
    image: WeightImage


class KeptModels:
    """The models whose images one engine keeps. Its present model is not among them."""

    def __init__(self) -> None:
        self._kept: dict[RevisionKey, KeptModel] = {}

    def __contains__(self, key: RevisionKey) -> bool:
        return key in self._kept

    def add(self, served: ServedModel, image: WeightImage) -> None:
        self._kept[served.revision.key] = KeptModel(served=served, image=image)

    def remove(self, key: RevisionKey) -> KeptModel | None:
        return self._kept.pop(key, None)

    def image_with_id(self, image_id: str) -> WeightImage | None:
        """Return the image with this id, if any of the models has it."""
        return next((kept.image for kept in self._kept.values() if kept.image.id == image_id), None)

    def record_move(self, old_id: str, moved: WeightImage) -> None:
        """Give the models that shared the present model's image its new tier and id."""
        for key, kept in self._kept.items():
            if kept.image.id == old_id:
                self._kept[key] = replace(kept, image=moved)

    def images(self) -> tuple[KeptImage, ...]:
        return tuple(KeptImage(key, kept.image) for key, kept in self._kept.items())

    def weights(self) -> dict[RevisionKey, WeightsId]:
        return {key: kept.served.weights for key, kept in self._kept.items()}
