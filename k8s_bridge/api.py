"""The API server, through the official client. Objects stay JSON: its models are slower."""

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

from k8s_bridge.kinds import Kind
from k8s_bridge.objects import Object

_TIMEOUT_S = 15.0
_WATCH_S = 300
_PAGE = 500
_MAX_PAUSES = 10
_RENEWAL_GAP_S = 5.0  # Calls that are refused together share one run of the plugin.
STRATEGIC = "application/strategic-merge-patch+json"
MERGE = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"


class ApiError(Exception):
    """`status` is 0 when the server was not reached."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    @classmethod
    async def connect(cls, namespace: str, kubeconfig: Path | None = None) -> "Api":
        """With `kubeconfig`; or else as the Pod's service account; or else as kubectl would."""
        settings: Any = client.Configuration()
        settings.connection_pool_maxsize, settings.retries = 0, None
        path = None
        with _reading_credentials():
            if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(settings)  # It reads the token again each minute.
                # A Pod's proxy is for the model hub, and aiohttp knows no ranges in NO_PROXY.
                settings.client_session_kwargs = {"trust_env": False}
            else:
                path = kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube/config"
                await _load_kubeconfig(path, settings)
            return cls(client.ApiClient(settings), namespace, path)

    def __init__(
        self, api_client: Any, namespace: str, kubeconfig: Path | str | None = None
    ) -> None:
        self._client = api_client
        self.namespace = namespace
        self._kubeconfig = kubeconfig
        self._renewing = asyncio.Lock()
        self._renewed_at_s = -math.inf

    async def call(
        self,
        method: str,
        kind: Kind,
        name: str = "",
        body: object = None,
        *,
        query: Mapping[str, object] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        timeout = aiohttp.ClientTimeout(_TIMEOUT_S)
        try:
            async with await self._open(
                method, kind, name, body, query, content_type, timeout
            ) as reply:
                return dict(json.loads(await reply.read()))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _unreached(error) from None

    async def list(
        self, kind: Kind, query: Mapping[str, object] | None = None
    ) -> tuple[list[Object], str]:
        """Return the objects, and the version to watch from."""
        items: list[Object] = []
        paging: dict[str, object] = {"limit": _PAGE}
        while True:
            page = await self.call("GET", kind, query={**(query or {}), **paging})
            items += page["items"] or []
            if not (token := page["metadata"].get("continue")):
                return items, page["metadata"]["resourceVersion"]
            paging["continue"] = token

    async def watch(
        self, kind: Kind, version: str, query: Mapping[str, object]
    ) -> AsyncIterator[tuple[str, Object]]:
        """Yield each event's type and object, until the server ends the watch."""
        options = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "true"}
        options |= {"timeoutSeconds": str(_WATCH_S)}
        timeout = aiohttp.ClientTimeout(_WATCH_S + _TIMEOUT_S, sock_connect=_TIMEOUT_S)
        try:
            async with await self._open(
                "GET", kind, "", None, {**query, **options}, "application/json", timeout
            ) as reply:
                async for line in reply.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise ApiError(
                            event["object"].get("code", 500), event["object"].get("message", "")
                        )
                    yield event["type"], event["object"]
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _unreached(error) from None

    async def close(self) -> None:
        await self._client.close()

    async def _open(
        self,
        method: str,
        kind: Kind,
        name: str,
        body: object,
        query: Mapping[str, object] | None,
        content_type: str,
        timeout: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        pauses, renewed = 0, False
        while True:
            _, url, headers, _, _ = await self._client.param_serialize(
                method,
                kind.path(self.namespace, name),
                query_params=list((query or {}).items()),
                header_params={"Content-Type": content_type, "Accept": "application/json"},
                auth_settings=["BearerToken"],
            )
            sent = await self._client.call_api(method, url, headers, body, _request_timeout=timeout)
            reply: aiohttp.ClientResponse = sent.response
            if reply.status < 300:
                return reply
            async with reply:
                text = await reply.text(errors="replace")
            if reply.status == 401 and self._kubeconfig and not renewed:
                await self._renew_token(self._kubeconfig)
                renewed = True
                continue
            if reply.status != 429 or (pauses := pauses + 1) > _MAX_PAUSES:
                raise ApiError(reply.status, _reason(text))
            pause = reply.headers.get("Retry-After", "")
            await asyncio.sleep(min(60, int(pause)) if pause.isdecimal() else 1)

    async def _renew_token(self, kubeconfig: Path | str) -> None:
        """The client reads a kubeconfig's token once, and a cloud's plugin gives one of minutes."""
        async with self._renewing:
            if time.monotonic() < self._renewed_at_s + _RENEWAL_GAP_S:
                return
            # Apart, so that a file that now names another cluster does not move us there.
            ours, fresh = self._client.configuration, client.Configuration()
            try:
                with _reading_credentials():
                    await _load_kubeconfig(kubeconfig, fresh)
            finally:
                self._renewed_at_s = time.monotonic()
            if fresh.host == ours.host:
                ours.api_key.update(fresh.api_key)


async def _load_kubeconfig(path: Path | str, settings: Any) -> None:
    async with asyncio.timeout(_TIMEOUT_S):  # The client would wait for a plugin for ever.
        await config.load_kube_config(
            str(path), client_configuration=settings, persist_config=False
        )


@contextmanager
def _reading_credentials() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # For a bad file, the client lets out whatever it ran into.
        cause = str(error) or type(error).__name__
        raise ApiError(0, f"no credentials for Kubernetes: {cause}") from None


def _reason(text: str) -> str:
    try:
        return str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        return text[:200].strip()


def _unreached(error: Exception) -> ApiError:
    return ApiError(0, f"the API server does not answer: {str(error) or type(error).__name__}")
