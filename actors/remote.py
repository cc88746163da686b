"""An actor, called as if it were the object inside it."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ray.exceptions import RayError, RayTaskError

from fma_ray.errors import FmaError, UnreachableError


class Remote:
    """Calls an actor's methods, and raises Ray's errors as ours. `label` names it in those."""

    def __init__(self, handle: Any, label: str) -> None:
        self._handle = handle
        self._label = label

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, name)

    async def _call(self, name: str, *args: object) -> Any:
        try:
            return await getattr(self._handle, name).remote(*args)
        except RayTaskError as error:
            if isinstance(error.cause, FmaError):
                raise error.cause from None
            message = f"{self._label} met an internal error."
            raise FmaError("internal_error", message, detail=repr(error.cause)) from error
        except RayError as error:
            # For an actor that could not be built, the last line is the constructor's error.
            why = str(error).strip().splitlines()[-1].removeprefix("fma_ray.errors.FmaError: ")
            raise UnreachableError(f"{self._label} is down.", detail=why) from error


def log_to_dashboard() -> None:
    """Ray's dashboard shows an actor's standard error as its log."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for package in map(logging.getLogger, ("fma_ray", "k8s_bridge")):
        package.addHandler(handler)
        package.setLevel(logging.INFO)
