"""Administration from Python. For inference, use any OpenAI client."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
from pydantic import BaseModel

from fma_ray import ports
from fma_ray.config import from_mapping, load
from fma_ray.config.changes import with_absolute_paths
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.status import Change, EventRecord, Status

DEFAULT_URL = "http://127.0.0.1:8000"
_FOLLOW_INTERVAL_S = 0.3

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


class Client:
    """`url` defaults to FMA_URL, and `api_key` to FMA_ADMIN_KEY.

    Without a key it uses the local admin token, if this user runs the server at `url`, and else
    FMA_API_KEY. Every failure is an FmaError.
    """

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        url = url or os.environ.get("FMA_URL") or DEFAULT_URL
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        key = (api_key or os.environ.get("FMA_ADMIN_KEY", "")).strip()
        self._has_key = bool(key)
        key = key or os.environ.get("FMA_API_KEY", "").strip()
        if not key.isprintable():  # httpx's own error would show it.
            raise FmaError("invalid_api_key", "The API key holds a control character.")
        try:
            host = httpx.URL(self.url).host
        except httpx.InvalidURL as error:
            raise FmaError("invalid_request", f"{url} is not a URL: {error}") from None
        try:
            self._http = httpx.Client(
                base_url=self.url,
                headers={b"authorization": f"Bearer {key}".encode()} if key else {},
                timeout=httpx.Timeout(30, connect=5),
                # A proxy that the environment names is for other machines, and would see the key.
                trust_env=not (ports.is_loopback(host) or ports.is_own(host)),
            )
        except (httpx.InvalidURL, ImportError, OSError, ValueError) as error:
            variables = "HTTP_PROXY, ALL_PROXY, NO_PROXY or SSL_CERT_FILE"
            message = f"A variable such as {variables} cannot be used: {error}"
            raise FmaError("invalid_request", message) from None
        self._direct = httpx.HTTPTransport(verify=False)  # Plain HTTP, past any proxy.

    def status(self) -> Status:
        return self._call("GET", "status", Status.model_validate)

    def wake(self, model: str) -> str:
        """Wake or start `model`, and wait for it. Return `awake`, `hot`, `warm` or `cold`."""
        return self._act("wake", model, "start")

    def sleep(self, model: str) -> str:
        """Let its requests finish, and put it to sleep. Return its state afterwards."""
        return self._act("sleep", model, "state")

    def stop(self, model: str) -> str:
        """Let its requests finish, and end its engine. Return its state afterwards."""
        return self._act("stop", model, "state")

    def apply(self, config: str | Path | Mapping[str, Any], dry_run: bool = False) -> list[Change]:
        """Make the models those of a config file or mapping, all or none. Return what differs.

        It waits until each changed model that was running has started in its new revision.
        """
        if isinstance(config, Mapping):
            loaded, directory = from_mapping(config), Path.cwd()
        else:
            loaded, directory = load(Path(config)), Path(config).absolute().parent
        order = {"config": with_absolute_paths(loaded, directory).model_dump(), "dry_run": dry_run}
        options = {"json": order, "timeout": httpx.Timeout(None, connect=5)}  # It may download.
        return self._call("POST", "apply", _each(Change, "changes"), **options)

    def events(self, model: str | None = None, after: int = 0) -> list[EventRecord]:
        """Return the recent events, oldest first, whose `number` is above `after`."""
        query = {"after": after} | ({} if model is None else {"model": model})
        return self._call("GET", "events", _each(EventRecord, "events"), params=query)

    def logs(self, model: str) -> str:
        """Return the recent output of the model's latest engines."""
        return self._read_logs(model, "")[0]

    def follow_logs(self, model: str) -> Iterator[str]:
        """Yield the recent output, then new output as it comes, for ever."""
        cursor = ""
        while True:
            text, cursor = self._read_logs(model, cursor)
            if text:
                yield text
            time.sleep(_FOLLOW_INTERVAL_S)

    def close(self) -> None:
        self._http.close()
        self._direct.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _act(self, verb: str, model: str, field: str) -> str:
        # The server has a deadline for every step; a start may take minutes.
        options = {"json": {"model": model}, "timeout": httpx.Timeout(None, connect=5)}
        return self._call("POST", verb, lambda answer: str(answer[field]), **options)

    def _read_logs(self, model: str, cursor: str) -> tuple[str, str]:
        query = {"model": model, "cursor": cursor}
        return self._call("GET", "logs", lambda page: (page["text"], page["cursor"]), params=query)

    def _send(self, method: str, path: str, options: dict[str, Any]) -> httpx.Response:
        request, url = self._http.build_request(method, path, **options), self._http.base_url
        is_direct = url.scheme == "http" and url.path == "/" and sys.platform == "linux"
        if is_direct and not self._has_key:
            from fma_ray.state import admin_token  # It needs Linux, as a server does.

            # Each time, since every run of the server has a token of its own.
            if found := admin_token.find(url.host, url.port or 80):
                request.url = request.url.copy_with(host=found.address)
                request.headers["authorization"] = f"Bearer {found.token}"
                return self._direct.handle_request(request)
        return self._http.send(request)

    def _call(self, method: str, route: str, read: Callable[[Any], T], **options: Any) -> T:
        try:
            reply = self._send(method, f"/fma/v1/{route}", options)
            reply.read()
        except httpx.HTTPError as error:
            hint = "Is `fma serve` running? Name another address with --url or FMA_URL."
            raise UnreachableError(f"No answer from {self.url}: {error}. {hint}") from None
        try:
            if reply.is_success:
                return read(reply.json())
            problem = reply.json()["error"]
            retry_after_s = int(reply.headers.get("retry-after", 0)) or None
            raise FmaError(problem["code"], problem["message"], retry_after_s)
        except (ValueError, KeyError, TypeError):
            message = f"{self.url} answered {reply.status_code}, but not as fma-ray does."
            raise FmaError("unavailable", message) from None


def _each(kind: type[M], field: str) -> Callable[[Any], list[M]]:
    return lambda answer: [kind.model_validate(item) for item in answer[field]]
