"""Stream chat completions until killed, and print `ok` or `error: ...` for each.

Arguments: URL KEY MODEL

It runs in the cpu image, so it imports nothing of testkit.
"""

import json
import sys
import time

import httpx


def ask(url: str, key: str, model: str) -> str:
    """Send one request on a new connection, with no retry, and say how it ended."""
    messages = [{"role": "user", "content": "Tell a long story."}]
    body = {"model": model, "messages": messages, "max_tokens": 100, "stream": True}
    headers = {"Authorization": f"Bearer {key}"}
    try:
        response = httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=900)
    except httpx.HTTPError as error:
        return f"error: {error!r}"
    events = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    if events[-1:] != ["[DONE]"] or any("error" in json.loads(event) for event in events[:-1]):
        return f"error: {response.status_code} {response.text[-300:]!r}"
    return "ok"


if __name__ == "__main__":
    while True:
        print(ask(*sys.argv[1:]), flush=True)
        time.sleep(0.1)
