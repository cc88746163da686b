"""What fma-ray's two vLLM worker classes share: the methods that the API server calls on them."""

from typing import Any

import torch

from fma_ray.engines.weights.image_backed import ImageBackedWeights


class ImageWorkerMixin:
    """A mixin for a vLLM worker class, which keeps the weights in an image where that is safe.

    `VllmGate` calls its public methods by name, through vLLM's collective RPC.
    """

    vllm_config: Any
    weights: ImageBackedWeights | None = None  # None for a worker that has no weight image.

    def describe_weights(self) -> dict[str, object]:
        """Find the weights, and return the size of their image or the reason that there is none.

        This is called once, after the warm-up, when nothing changes the weights any more.
        """
        reason = self._why_no_image()
        if reason is None:
            try:
                self.weights = self._find_weights()
            except (AttributeError, LookupError, RuntimeError) as error:
                reason = f"fma-ray cannot find the weights in this release of vLLM ({error!r})"
        image_bytes = self.weights.image_bytes if self.weights else 0
        if not (image_bytes or reason):
            self.weights = None
            reason = "none of its weights can be kept in an image"
        return {"image_bytes": image_bytes, "why_no_image": reason}

    def store_weights(self, tier: str, directory: str) -> dict[str, str]:
        """Make this worker's weight image in `tier`, or move it there."""
        assert self.weights is not None
        return self.weights.store(tier, directory)

    def why_no_pause(self) -> str | None:
        """Return why this worker could not resume a paused request, or None if it can."""
        return None

    def _why_no_image(self) -> str | None:
        """Return why an image would be unsafe with these settings, or None if it is safe."""
        if self.vllm_config.parallel_config.enable_eplb:
            return "expert load balancing moves its weights between GPUs"
        if self.vllm_config.weight_transfer_config is not None:
            return "weight transfer may replace its weights"
        return None

    def _find_weights(self) -> ImageBackedWeights:
        """Return the weights that the image is to hold."""
        raise NotImplementedError

    def _parameters(self: Any) -> list[torch.Tensor]:
        """Return the parameters of the model and of its draft model, if it has one.

        Buffers are left out, because they may change.
        """
        models = [
            model for model in (self.get_model(), self.get_draft_model()) if model is not None
        ]
        return [parameter for model in models for parameter in model.parameters()]
