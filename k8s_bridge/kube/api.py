"""A client for the API server that reads and writes objects as plain JSON.

The official client supplies the credentials, TLS and the connection pool. Its generated methods are
not used, because they convert every object to a model, which is slower than keeping the JSON. One
`call` also serves every kind, custom resources included.
"""

import asyncio
import json
import math
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
from kubernetes.aio import client, config

from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object

# The content types of a request's body.
JSON = "application/json"
JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_MERGE_PATCH = "application/strategic-merge-patch+json"

_TIMEOUT_S = 15.0
_WATCH_DURATION_S = 300
_PAGE_SIZE = 500
_MAX_THROTTLED_RETRIES = 10
_MAX_RETRY_AFTER_S = 60
# Calls that get a 401 within this time of each other share one run of the credential plugin.
_MIN_TOKEN_RENEWAL_GAP_S = 5.0


class ApiError(Exception):
    """A call to the API server failed. `status` is the HTTP status, or 0 if there was none."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_stale(self) -> bool:
        """Whether the object was missing or had changed, so that the caller's copy was old."""
        return self.status in (404, 409)

    @property
    def is_refusal(self) -> bool:
        """Whether the server answered with an error that a newer copy of the object cannot cure."""
        return self.status != 0 and not self.is_stale

    @property
    def is_rejection(self) -> bool:
        """Whether validation, admission or RBAC refused the request, as it would again."""
        return self.status in (400, 403, 422)


class ApiClient:
    """Calls the API server within one namespace. Every failure is raised as an `ApiError`."""

    def __init__(self, official: Any, namespace: str, kubeconfig: Path | str | None = None) -> None:
        self.namespace = namespace
        self._official = official
        self._kubeconfig = kubeconfig
        self._token_lock = asyncio.Lock()
        self._token_renewed_at_s = -math.inf

    @classmethod
    async def connect(cls, namespace: str, kubeconfig: Path | None = None) -> "ApiClient":
        """Load credentials from `kubeconfig`, the Pod's service account, or as kubectl would."""
        settings: Any = client.Configuration()
        settings.connection_pool_maxsize = 0  # 0 means no limit.
        settings.retries = None
        path = None
        with _reading_credentials():
            if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(settings)  # The client rereads the token each minute.
                # A Pod's proxy variables are meant for the model hub, and NO_PROXY may not exempt
                # the API server, because aiohttp does not understand address ranges in it.
                settings.client_session_kwargs = {"trust_env": False}
            else:
                path = kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube/config"
                await _load_kubeconfig(path, settings)
            return cls(client.ApiClient(settings), namespace, path)

    async def call(
        self,
        method: str,
        kind: Kind,
        name: str = "",
        body: object = None,
        *,
        query: Mapping[str, object] | None = None,
        content_type: str = JSON,
        timeout_s: float = _TIMEOUT_S,
    ) -> Object:
        """Make one request and return its JSON. `name` may end in a subresource, as `a/status`."""
        with _reaching_server():
            response = await self._send(
                method,
                kind.path(self.namespace, name),
                query=query or {},
                timeout=aiohttp.ClientTimeout(timeout_s),
                body=body,
                content_type=content_type,
            )
            async with response:
                return dict(json.loads(await response.read()))

    async def list(
        self, kind: Kind, query: Mapping[str, object] | None = None
    ) -> tuple[list[Object], str]:
        """Return all the objects of a kind, and the resource version to watch from."""
        items: list[Object] = []
        page_query = {**(query or {}), "limit": _PAGE_SIZE}
        while True:
            page = await self.call("GET", kind, query=page_query)
            # Unlike any other response, a list of a built-in kind leaves these out of its objects.
            type_fields = {
                "apiVersion": kind.api_version,
                "kind": page["kind"].removesuffix("List"),
            }
            items += [type_fields | item for item in page["items"] or []]
            token = page["metadata"].get("continue")
            if not token:
                return items, page["metadata"]["resourceVersion"]
            page_query["continue"] = token

    async def watch(
        self, kind: Kind, version: str, query: Mapping[str, object]
    ) -> AsyncIterator[tuple[str, Object]]:
        """Yield the type and object of each event after `version`, until the server ends it."""
        query = {
            **query,
            "watch": "1",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_DURATION_S),
        }
        timeout = aiohttp.ClientTimeout(_WATCH_DURATION_S + _TIMEOUT_S, sock_connect=_TIMEOUT_S)
        with _reaching_server():
            path = kind.path(self.namespace)
            async with await self._send("GET", path, query=query, timeout=timeout) as response:
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        status = event["object"]
                        raise ApiError(status.get("code", 500), status.get("message", ""))
                    yield event["type"], event["object"]

    async def close(self) -> None:
        await self._official.close()

    async def _send(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, object],
        timeout: aiohttp.ClientTimeout,
        body: object = None,
        content_type: str = JSON,
    ) -> aiohttp.ClientResponse:
        """Return a successful response, unread. Retry after a 429, and once after a 401."""
        throttled_retries = 0
        token_renewed = False
        while True:
            _, url, headers, _, _ = await self._official.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Content-Type": content_type, "Accept": JSON},
                auth_settings=["BearerToken"],
            )
            sent = await self._official.call_api(
                method, url, headers, body, _request_timeout=timeout
            )
            response: aiohttp.ClientResponse = sent.response
            if response.status < 300:
                return response
            async with response:
                text = await response.text(errors="replace")
            if response.status == 401 and self._kubeconfig and not token_renewed:
                await self._renew_token(self._kubeconfig)
                token_renewed = True
            elif response.status == 429 and throttled_retries < _MAX_THROTTLED_RETRIES:
                throttled_retries += 1
                await asyncio.sleep(_retry_after_s(response))
            else:
                raise ApiError(response.status, _error_message(text))

    async def _renew_token(self, kubeconfig: Path | str) -> None:
        """Read the kubeconfig's token again.

        The official client reads it only once, and a cloud's plugin gives one that lasts minutes.
        """
        async with self._token_lock:
            if time.monotonic() < self._token_renewed_at_s + _MIN_TOKEN_RENEWAL_GAP_S:
                return
            # The file is loaded into separate settings, because it may name another cluster by now.
            reloaded = client.Configuration()
            try:
                with _reading_credentials():
                    await _load_kubeconfig(kubeconfig, reloaded)
            finally:
                self._token_renewed_at_s = time.monotonic()
            current = self._official.configuration
            if reloaded.host == current.host:
                current.api_key.update(reloaded.api_key)


async def _load_kubeconfig(path: Path | str, settings: Any) -> None:
    # The official client would wait for a credential plugin forever.
    async with asyncio.timeout(_TIMEOUT_S):
        await config.load_kube_config(
            str(path), client_configuration=settings, persist_config=False
        )


@contextmanager
def _reading_credentials() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # For a bad file, the official client raises any kind of error.
        raise ApiError(0, f"no credentials for Kubernetes: {_describe(error)}") from None


@contextmanager
def _reaching_server() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise ApiError(0, f"the API server does not answer: {_describe(error)}") from None


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__


def _retry_after_s(response: aiohttp.ClientResponse) -> int:
    header = response.headers.get("Retry-After", "")
    return min(_MAX_RETRY_AFTER_S, int(header)) if header.isdecimal() else 1


def _error_message(body: str) -> str:
    """Return the message of a Status object, or the start of a body that is something else."""
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body[:200].strip()
