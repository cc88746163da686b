"""One request as the code for its route sees it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fma_ray import asgi
from fma_ray.engines.torch.loaded_model import LoadedModel
from fma_ray.engines.torch.lora import LoadedAdapter
from fma_ray.engines.torch.openai_requests import RequestT, parse_request
from fma_ray.errors import FmaError


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """A request's body, the model or adapter that answers it, and the way to send the response."""

    model: LoadedModel
    name: str  # The model's or the adapter's, for the response.
    adapter: LoadedAdapter | None = None
    body: bytes
    send: asgi.Send

    def parse(self, request_type: type[RequestT]) -> RequestT:
        """Validate the body. Without an adapter, it has to name the model that the engine has."""
        request = parse_request(request_type, self.body)
        if not (self.adapter or request.model in self.model.names):
            raise FmaError("model_not_found", f"This engine does not serve '{request.model}'.")
        return request


Route = Callable[[Exchange], Awaitable[None]]
