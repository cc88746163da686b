"""An actor, called as if it were the object inside it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from ray.exceptions import RayError, RayTaskError

from fma_ray.errors import FmaError, UnreachableError
from fma_ray.hotline import Line


class Remote:
    """`direct` names the methods that go by the actor's hotline, with the types that they return.

    Whenever the line is down they go through Ray, which knows whether the actor is dead or back.
    """

    def __init__(self, handle: Any, label: str, direct: Mapping[str, Any] | None = None) -> None:
        self._handle = handle
        self._label = label
        self._direct = direct or {}
        self._line: Line | None = None
        self._dialling = asyncio.create_task(self._dial())

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call_directly if name in self._direct else self._call_by_ray, name)

    def hang_up(self) -> None:
        self._dialling.cancel()
        if self._line:
            self._line.close()

    async def _call_directly(self, name: str, *args: object) -> Any:
        if self._line and self._line.is_open:
            with suppress(ConnectionError):
                return msgspec.convert(await self._line.call(name, *args), self._direct[name])
        if self._dialling.done():
            self._dialling = asyncio.create_task(self._dial())
        return await self._call_by_ray(name, *args)

    async def _call_by_ray(self, name: str, *args: object) -> Any:
        try:
            return await getattr(self._handle, name).remote(*args)
        except RayTaskError as error:
            if isinstance(error.cause, FmaError):
                raise error.cause from None
            raise FmaError("internal_error", f"{self._label}: {error.cause!r}") from error
        except RayError as error:
            # For an actor that could not be built, the last line is the constructor's error.
            why = str(error).strip().splitlines()[-1].removeprefix("fma_ray.errors.FmaError: ")
            raise UnreachableError(f"{self._label} is down: {why}") from error

    async def _dial(self) -> None:
        if self._direct:
            with suppress(FmaError, OSError):
                self._line = await Line.dial(await self._call_by_ray("hotline"))


def log_to_dashboard() -> None:
    """Ray's dashboard shows an actor's standard error as its log."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for package in map(logging.getLogger, ("fma_ray", "k8s_bridge")):
        package.addHandler(handler)
        package.setLevel(logging.INFO)
