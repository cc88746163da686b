"""This module has both ends of a call to an actor, so that the code at either end ignores Ray.

`ActorClient` lets a caller use an actor as if it were the object inside it, and `delegates` gives
the actor the methods that pass calls on to that object.
"""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from ray.exceptions import RayError, RayTaskError

from fma_ray.errors import FmaError, UnreachableError

ActorClass = TypeVar("ActorClass", bound=type)


class ActorClient:
    """Calls an actor's methods, and raises Ray's errors as FmaError.

    `label` is the subject of those errors' messages, as in "The controller is down."
    """

    def __init__(self, handle: Any, label: str) -> None:
        self._handle = handle
        self._label = label

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, name)

    async def _call(self, method: str, /, *args: object, **kwargs: object) -> Any:
        try:
            return await getattr(self._handle, method).remote(*args, **kwargs)
        except RayTaskError as error:
            if isinstance(error.cause, FmaError):
                raise error.cause from None
            message = f"{self._label} met an internal error."
            raise FmaError("internal_error", message, detail=repr(error.cause)) from error
        except RayError as error:
            # For an actor that could not be built, the last line is the constructor's error.
            last_line = str(error).strip().splitlines()[-1]
            cause = last_line.removeprefix("fma_ray.errors.FmaError: ")
            raise UnreachableError(f"{self._label} is down.", detail=cause) from error


def delegates(protocol: type, to: str) -> Callable[[ActorClass], ActorClass]:
    """Give an actor class each method of `protocol`, as a call to the actor's attribute `to`.

    Ray calls only methods that it finds on the class, so `__getattr__` would not do.
    """

    def add_methods(actor_class: ActorClass) -> ActorClass:
        for name, _ in inspect.getmembers(protocol, inspect.iscoroutinefunction):
            setattr(actor_class, name, _delegating_method(name, to))
        return actor_class

    return add_methods


def _delegating_method(name: str, to: str) -> Callable[..., Awaitable[Any]]:
    find_target = attrgetter(f"{to}.{name}")

    async def method(self: object, *args: object, **kwargs: object) -> Any:
        return await find_target(self)(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    return method
