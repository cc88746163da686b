"""Makes the bridge's HTTP calls to Pods: to requesters' stubs and to providers.

The bridge calls Pods directly, because a kubelet can take a minute to pass a change on to one.
"""

import json
from collections.abc import Callable

import aiohttp

from fma_ray.protocol.engine_http import IS_SLEEPING_PATH, SLEEP_PATH, WAKE_PATH
from k8s_bridge.kube.objects import at

_TIMEOUT = aiohttp.ClientTimeout(5)
# A direct provider's sleep includes its drain, so it gets longer.
_SLEEP_WAKE_TIMEOUT = aiohttp.ClientTimeout(120, sock_connect=5)
_MAX_RESPONSE_BYTES = 2**16


class PodCallError(Exception):
    """A call to a Pod failed.

    The same fault always gives the same text, so a status that shows it is written only once.
    """


class PodClient:
    """An HTTP client for Pods. It runs `before_call` first each time, which may raise to forbid it.

    Create it inside a running event loop.
    """

    def __init__(self, before_call: Callable[[], None]) -> None:
        self._before_call = before_call
        # No connection is reused, because a Pod's address can pass to another Pod.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(connector=connector)

    async def call(
        self,
        method: str,
        url: str,
        *,
        token: str = "",
        body: str = "",
        timeout: aiohttp.ClientTimeout = _TIMEOUT,
    ) -> object:
        """Return the JSON of a successful response, or None if its body is not JSON."""
        self._before_call()
        headers = {"authorization": f"Bearer {token}"} if token else {}
        try:
            async with self._session.request(
                method,
                url,
                data=body or None,
                headers=headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                answer = await _read_limited(response)
        except TimeoutError:
            raise PodCallError(f"{url} timed out") from None
        except aiohttp.ClientError:
            raise PodCallError(f"{url} cannot be reached") from None
        if not 200 <= response.status < 300:
            raise PodCallError(f"{url} answered with status {response.status}")
        try:
            return json.loads(answer)
        except (ValueError, RecursionError):
            return None

    async def set_sleep_state(self, base_url: str, *, asleep: bool) -> None:
        """Put a vLLM server to sleep or wake it, unless it is in that state already."""
        state = await self.call("GET", base_url + IS_SLEEPING_PATH)
        if at(state, "is_sleeping") is not asleep:
            path = f"{SLEEP_PATH}?level=1&mode=wait" if asleep else WAKE_PATH
            await self.call("POST", base_url + path, timeout=_SLEEP_WAKE_TIMEOUT)

    async def close(self) -> None:
        await self._session.close()


async def _read_limited(response: aiohttp.ClientResponse) -> bytearray:
    """Read a body, but stop soon after the limit, since the Pod runs a user's code."""
    body = bytearray()
    while len(body) <= _MAX_RESPONSE_BYTES:
        chunk = await response.content.readany()
        if not chunk:
            break
        body += chunk
    return body
