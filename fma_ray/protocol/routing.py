"""How a request finds an awake engine."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from fma_ray.errors import FmaError
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.profile import ModelKind
from fma_ray.protocol.waits import WaitTimes

T = TypeVar("T")

LOAD_INTERVAL_S = 1.0  # How often a gateway reports its load to the controller.
LOAD_LIFETIME_S = 4.0  # A report that is older than this is ignored.


@dataclass(frozen=True)
class Route:
    """An engine's address, and the secret with which its gate admits inference."""

    engine: str
    url: str
    secret: str = field(repr=False)
    node: str = ""  # Ray's id for the engine's node. The controller fills it in.


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a name that clients ask for stands for: a model, and perhaps an adapter or a preset."""

    model: str
    adapter: str | None = None
    from_flag: bool = False  # The adapter is in --lora-modules, so vLLM finds it by the body.
    preset: Mapping[str, object] | None = None  # Defaults for the request's body.

    @property
    def served_name(self) -> str:
        """The name by which the engine knows the weights."""
        return self.adapter or self.model


@dataclass(frozen=True, kw_only=True)
class ModelTraits:
    """What a client has to know about a model in order to use it. None means not known yet."""

    kind: ModelKind | None = None
    max_model_len: int | None = None  # The context that it is served with, or will be.

    def is_one_of(self, kinds: Collection[ModelKind]) -> bool:
        """Return whether it may serve a route that is for these kinds. An unknown kind may."""
        return self.kind is None or self.kind in kinds


class WrongKindError(FmaError):
    """A request has waited for a model that proves to be of a kind which cannot serve it."""

    def __init__(self, model: str, kind: ModelKind) -> None:
        super().__init__("invalid_request", f"Model '{model}' is of the kind '{kind}'.")
        self.kind = kind
        self.args = (model, kind)  # For pickle, these must match this constructor.


@dataclass(frozen=True, kw_only=True)
class Admission:
    """The controller's answer to a request that has waited: where to send it now."""

    route: Route
    start: StartKind
    node: str
    waited: WaitTimes = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RouteUpdate:
    """One version of the controller's route table, which gateways follow by long polling."""

    version: int
    routes: dict[str, list[Route]]  # The awake engines of each model that has any.
    names: Mapping[str, Target] | None  # Every name that clients may use. None if unchanged.
    traits: Mapping[str, ModelTraits] | None = None  # By model. None if unchanged.
    closing: bool = False  # The server is stopping, so gateways refuse new requests.


@dataclass(frozen=True, kw_only=True)
class ModelLoad:
    """One gateway's requests in flight for a model that has several replicas."""

    requests: Mapping[str, int]  # By engine. Every replica is listed.
    prefixes: Mapping[int, int]  # By the hash of a prefix: how many of the requests have it.


@dataclass(frozen=True, kw_only=True)
class SharedLoad:
    """The controller's answer to a gateway that reports its load."""

    others: Mapping[str, int]  # By engine: the requests in flight from all other gateways.
    popular: Mapping[str, frozenset[int]]  # By model: the prefixes that many requests share.


def least_loaded(replicas: Iterable[T], load: Callable[[T], int]) -> T:
    """Return the first of the replicas with the fewest requests, of which there must be one.

    The scheduler and the simulator choose by this rule. They do not see a request's prompt.
    """
    return min(replicas, key=load)
