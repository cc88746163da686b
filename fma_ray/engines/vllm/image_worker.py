"""What fma-ray's two vLLM worker classes share: the methods that the API server calls on them."""

from functools import partial
from typing import Any

import torch

from fma_ray.engines.vllm import head_lora, worker_adapters, worker_checkpoint
from fma_ray.engines.weights.image_backed import ImageBackedWeights


class ImageWorkerMixin:
    """A mixin for a vLLM worker class, which keeps the weights in an image where that is safe.

    `VllmGate` calls its public methods by name, through vLLM's collective RPC.
    """

    vllm_config: Any
    weights: ImageBackedWeights | None = None  # None for a worker that has no weight image.
    is_asleep = False

    def load_model(self: Any, **options: Any) -> None:
        super().load_model(**options)  # type: ignore[misc]
        if self.vllm_config.lora_config:
            head_lora.install(self.model_runner)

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
        why_no_swap = reason or self._why_no_swap()
        return {"image_bytes": image_bytes, "why_no_image": reason, "why_no_swap": why_no_swap}

    def store_weights(self, tier: str, directory: str) -> dict[str, str]:
        """Make this worker's weight image in `tier`, or move it there."""
        assert self.weights is not None
        return self.weights.store(tier, directory)

    def select_weights(self, image: str, keep_previous: bool) -> None:
        """Take on the weights of a kept image: at once if awake, and else at the next wake."""
        assert self.weights is not None
        self.weights.select(image, keep_previous=keep_previous)
        if not self.is_asleep:
            self.weights.wake()

    def load_checkpoint(self: Any, model: str, tier: str, directory: str, keep: bool) -> str:
        """Take on the weights in the directory `model`, and return the id of their image.

        With `keep`, the previous image is kept.
        """
        assert not self.is_asleep
        write = partial(worker_checkpoint.load_in_place, self.get_model(), self.vllm_config, model)
        return str(self.weights.load(write, tier, directory, keep_previous=keep))

    def drop_weights(self, image: str) -> None:
        """Free a kept image."""
        assert self.weights is not None
        self.weights.drop(image)

    def load_adapter(self, name: str, number: int, path: str) -> str | None:
        """Load a LoRA adapter. Return why that failed, as a clause, or else None."""
        return worker_adapters.load(self, name, number, path)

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

    def _why_no_swap(self) -> str | None:
        """Return why other weights could not take the place of those in the image, or else None."""
        raise NotImplementedError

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
