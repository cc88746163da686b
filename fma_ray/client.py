"""The Python client for the administration routes. For inference, use any OpenAI client.

The commands that talk to a server use it too, so it imports nothing of the server's.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import msgspec

from fma_ray import ports
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.keys import KeyInfo, NewKey
from fma_ray.records.log_api import DEFAULT_LIMIT, MAX_LIMIT, RequestPage
from fma_ray.records.record import RequestRecord, UsageTotal
from fma_ray.status import Change, EventRecord, Status

DEFAULT_URL = "http://127.0.0.1:8000"
_FOLLOW_INTERVAL_S = 0.3
_TIMEOUT = httpx.Timeout(30, connect=5)
# A download or a start may take many minutes. The server has its own deadline for every step.
_NO_READ_TIMEOUT = httpx.Timeout(None, connect=5)

T = TypeVar("T")


class Client:
    """Administers a running server. Every failure is an FmaError.

    `url` defaults to FMA_URL, and `api_key` to FMA_ADMIN_KEY. Without such a key, the client sends
    the local admin token if this user runs the server at `url`, and otherwise FMA_API_KEY.
    """

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        self.url = _base_url(url or os.environ.get("FMA_URL") or DEFAULT_URL)
        admin_key = (api_key or os.environ.get("FMA_ADMIN_KEY", "")).strip()
        self._has_admin_key = bool(admin_key)
        self._http = _http_client(self.url, admin_key or os.environ.get("FMA_API_KEY", "").strip())
        # The local admin token goes through this transport, which never uses a proxy. It carries
        # only plain HTTP, so it needs no certificates.
        self._direct = httpx.HTTPTransport(verify=False)

    def status(self) -> Status:
        """Return the state of every model, launcher and engine."""
        return self._call("GET", "status", Status.model_validate)

    def wake(self, model: str) -> str:
        """Wake or start `model`, and wait for it. Return `awake`, `hot`, `warm` or `cold`."""
        return self._command("wake", model, result_field="start")

    def sleep(self, model: str) -> str:
        """Let the model's requests finish, then put it to sleep. Return its state afterwards."""
        return self._command("sleep", model, result_field="state")

    def stop(self, model: str) -> str:
        """Let the model's requests finish, then stop its engine. Return its state afterwards."""
        return self._command("stop", model, result_field="state")

    def drain(self, node: str, on_wait: Callable[[str], object] = lambda _: None) -> None:
        """Take the engines off a node, and wait until their requests have finished.

        `node` is its host name or a launcher's id. `on_wait` is told each cause of the wait.
        """
        shown = None
        while cause := self._drain(node, undo=False):
            if cause != shown:
                on_wait(shown := cause)
            time.sleep(_FOLLOW_INTERVAL_S)

    def undrain(self, node: str) -> None:
        """Put a node back in use, after `drain`."""
        self._drain(node, undo=True)

    def apply(self, config: str | Path | Mapping[str, Any], dry_run: bool = False) -> list[Change]:
        """Replace the server's models with those of a config file or mapping. Return the changes.

        Either every change is made or none is. The call waits until each changed model that was
        running has started in its new revision.
        """
        # The config's schema imports the engines' drivers, which no other call needs.
        from fma_ray.config import from_mapping, load

        if isinstance(config, Mapping):
            parsed = from_mapping(config).with_absolute_paths(Path.cwd())
        else:
            parsed = load(Path(config)).with_absolute_paths(Path(config).absolute().parent)
        return self._call(
            "POST",
            "apply",
            lambda body: [Change.model_validate(change) for change in body["changes"]],
            json={"config": parsed.model_dump(), "dry_run": dry_run},
            timeout=_NO_READ_TIMEOUT,
        )

    def events(self, model: str | None = None, after: int = 0) -> list[EventRecord]:
        """Return the recent events whose `number` is above `after`, oldest first."""
        query: dict[str, object] = {"after": after}
        if model is not None:
            query["model"] = model
        return self._call(
            "GET",
            "events",
            lambda body: [EventRecord.model_validate(event) for event in body["events"]],
            params=query,
        )

    def logs(self, model: str) -> str:
        """Return the recent output of the model's latest engines."""
        text, _ = self._read_logs(model, cursor="")
        return text

    def follow_logs(self, model: str) -> Iterator[str]:
        """Yield the recent output, and then new output as it comes. The iterator never ends."""
        cursor = ""
        while True:
            text, cursor = self._read_logs(model, cursor)
            if text:
                yield text
            time.sleep(_FOLLOW_INTERVAL_S)

    def create_key(
        self,
        name: str,
        *,
        models: Iterable[str] | None = None,
        rpm: int | None = None,
        tpm: int | None = None,
        admin: bool = False,
    ) -> NewKey:
        """Create a named key. The result's `key` is the secret, which cannot be read again.

        `models` limits it to some names, and `rpm` and `tpm` to requests and tokens a minute.
        """
        if models is not None:
            models = [models] if isinstance(models, str) else list(models)
        settings = {"name": name, "models": models, "rpm": rpm, "tpm": tpm, "admin": admin}
        content = json.dumps(settings)  # httpx's own encoder raises for a lone surrogate.
        return self._call(
            "POST", "keys", lambda body: msgspec.convert(body, NewKey), content=content
        )

    def list_keys(self) -> list[KeyInfo]:
        """Return the name and the limits of each named key."""
        return self._call("GET", "keys", lambda body: msgspec.convert(body["keys"], list[KeyInfo]))

    def revoke_key(self, name: str) -> None:
        """Revoke a named key. Requests that it has under way finish."""
        self._call("POST", "keys/revoke", lambda _: None, content=json.dumps({"name": name}))

    def requests(
        self,
        model: str | None = None,
        key: str | None = None,
        id: str | None = None,
        limit: int = DEFAULT_LIMIT,
    ) -> list[RequestRecord]:
        """Return the records of the last `limit` requests that match, oldest first."""
        return self._read_requests(model=model, key=key, id=id, limit=limit).requests

    def follow_requests(
        self,
        model: str | None = None,
        key: str | None = None,
        id: str | None = None,
        limit: int = DEFAULT_LIMIT,
    ) -> Iterator[RequestRecord]:
        """Yield what `requests` returns, and then each new record. The iterator never ends."""
        filters = {"model": model, "key": key, "id": id}
        page = self._read_requests(**filters, limit=limit)
        while True:
            yield from page.requests
            if len(page.requests) < MAX_LIMIT:
                time.sleep(_FOLLOW_INTERVAL_S)
            page = self._read_requests(**filters, after=page.cursor, limit=MAX_LIMIT)

    def usage(self, by: str = "key", since: str | float | None = None) -> list[UsageTotal]:
        """Return the totals by `key` or by `model`, with the most tokens first.

        They are for all time, or `since` a duration ago: text such as `7d`, or seconds.
        """
        return self._call(
            "GET",
            "usage",
            lambda body: msgspec.convert(body["usage"], list[UsageTotal]),
            params=_query(by=by, since=since),
        )

    def close(self) -> None:
        """Close the connections. Leaving a `with` block does this too."""
        self._http.close()
        self._direct.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _command(self, route: str, model: str, *, result_field: str) -> str:
        return self._call(
            "POST",
            route,
            lambda body: str(body[result_field]),
            json={"model": model},
            timeout=_NO_READ_TIMEOUT,
        )

    def _drain(self, node: str, *, undo: bool) -> str:
        content = json.dumps({"node": node, "undo": undo})
        return self._call(
            "POST", "drain", lambda body: str(body["waiting_for"] or ""), content=content
        )

    def _read_logs(self, model: str, cursor: str) -> tuple[str, str]:
        """Return the output that follows `cursor`, and the cursor for the next call."""
        query = {"model": model, "cursor": cursor}
        return self._call("GET", "logs", lambda body: (body["text"], body["cursor"]), params=query)

    def _read_requests(self, **query: object) -> RequestPage:
        return self._call(
            "GET",
            "requests",
            lambda body: msgspec.convert(body, RequestPage),
            params=_query(**query),
        )

    def _call(self, method: str, route: str, parse: Callable[[Any], T], **options: Any) -> T:
        """Call an administration route, and return what `parse` makes of its JSON body."""
        try:
            response = self._send(self._http.build_request(method, f"/fma/v1/{route}", **options))
            response.read()
        except httpx.HTTPError as error:
            advice = "Is `fma serve` running? To use another address, pass --url or set FMA_URL."
            raise UnreachableError(f"No answer from {self.url}: {error}. {advice}") from None
        try:
            if response.is_success:
                return parse(response.json())
            raise _error_in(response)
        except (ValueError, KeyError, TypeError):
            message = (
                f"{self.url} answered with status {response.status_code}, but not in fma-ray's "
                "format. Check that this is the address of an fma-ray server."
            )
            raise FmaError("unavailable", message) from None

    def _send(self, request: httpx.Request) -> httpx.Response:
        """Send `request`, with the local admin token if there is one for this server."""
        base = self._http.base_url
        may_be_local = base.scheme == "http" and base.path == "/" and sys.platform == "linux"
        if may_be_local and not self._has_admin_key:
            from fma_ray.state import admin_token  # It imports fcntl, which Windows lacks.

            # The token is looked up for each request, because every run of a server has a new one.
            if local := admin_token.find(base.host, base.port or 80):
                request.url = request.url.copy_with(host=local.address)
                request.headers["authorization"] = f"Bearer {local.token}"
                return self._direct.handle_request(request)
        return self._http.send(request)


def _query(**values: object) -> dict[str, str]:
    """Return the values that are not None. Bytes of an argument that are not UTF-8 become `?`."""
    given = {name: str(value) for name, value in values.items() if value is not None}
    return {name: text.encode(errors="replace").decode() for name, text in given.items()}


def _base_url(url: str) -> str:
    """Return the server's root URL. `url` may lack its scheme, or be the OpenAI base URL."""
    with_scheme = url if "://" in url else f"http://{url}"
    return with_scheme.rstrip("/").removesuffix("/v1")


def _http_client(url: str, key: str) -> httpx.Client:
    if not key.isprintable():  # The error that httpx raises for this would show the key.
        raise FmaError("invalid_api_key", "The API key holds a control character.")
    try:
        host = httpx.URL(url).host
    except httpx.InvalidURL as error:
        raise FmaError("invalid_request", f"{url} is not a URL: {error}") from None
    try:
        return httpx.Client(
            base_url=url,
            headers={b"authorization": f"Bearer {key}".encode()} if key else {},
            timeout=_TIMEOUT,
            # A proxy that the environment names is for other machines, and would see the key.
            trust_env=not (ports.is_loopback(host) or ports.is_own(host)),
        )
    except (httpx.InvalidURL, ImportError, OSError, ValueError) as error:
        variables = "HTTP_PROXY, ALL_PROXY, NO_PROXY or SSL_CERT_FILE"
        message = f"A variable such as {variables} has a value that cannot be used: {error}"
        raise FmaError("invalid_request", message) from None


def _error_in(response: httpx.Response) -> FmaError:
    error = response.json()["error"]
    retry_after_s = int(response.headers.get("retry-after", 0)) or None
    return FmaError(error["code"], error["message"], retry_after_s)
