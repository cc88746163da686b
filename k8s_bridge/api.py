"""The API server, through the official client. Objects stay JSON: its models are slower."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Mapping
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
        try:
            if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(settings)
            else:
                path = kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube/config"
                await config.load_kube_config(
                    str(path), client_configuration=settings, persist_config=False
                )
        except (config.ConfigException, OSError) as error:
            raise ApiError(0, f"no credentials for Kubernetes: {error}") from None
        settings.connection_pool_maxsize, settings.retries = 0, None
        return cls(client.ApiClient(settings), namespace)

    def __init__(self, api_client: Any, namespace: str) -> None:
        self._client = api_client
        self.namespace = namespace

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
        pauses = 0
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
            if reply.status != 429 or (pauses := pauses + 1) > _MAX_PAUSES:
                raise ApiError(reply.status, _reason(text))
            pause = reply.headers.get("Retry-After", "")
            await asyncio.sleep(min(60, int(pause)) if pause.isdecimal() else 1)


def _reason(text: str) -> str:
    try:
        return str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        return text[:200].strip()


def _unreached(error: Exception) -> ApiError:
    return ApiError(0, f"the API server does not answer: {str(error) or type(error).__name__}")
