"""What our two vLLM workers have in common: the methods that the API server calls on them."""

from typing import Any

import torch

from fma_ray.engines.weights.base import Weights


class ImageWorker:
    """A part of a vLLM worker whose weights are kept in an image, where that is safe."""

    vllm_config: Any
    weights: Weights | None = None

    def describe_weights(self) -> dict[str, object]:
        """Called once, after the warm-up, by when nothing changes the weights any more."""
        why = self._why_no_image()
        if why is None:
            try:
                self.weights = self._find_weights()
            except (AttributeError, LookupError, RuntimeError) as error:
                why = f"our worker cannot find its weights in this release of vLLM ({error!r})"
        image_bytes = self.weights.image_bytes if self.weights else 0
        if not (image_bytes or why):
            self.weights, why = None, "it has no weights that could be in one"
        return {"image_bytes": image_bytes, "why_no_image": why}

    def store_weights(self, tier: str, folder: str) -> dict[str, str]:
        assert self.weights is not None
        return self.weights.store(tier, folder)

    def _why_no_image(self) -> str | None:
        if self.vllm_config.parallel_config.enable_eplb:
            return "expert load balancing moves its weights about"
        if self.vllm_config.weight_transfer_config is not None:
            return "weight transfer may replace its weights"
        return None

    def _find_weights(self) -> Weights:
        raise NotImplementedError

    def _parameters(self: Any) -> list[torch.Tensor]:
        """List those of the model and of its draft model. Buffers may change, and are left out."""
        models = [self.get_model(), self.get_draft_model()]
        return [p for model in models if model is not None for p in model.parameters()]
