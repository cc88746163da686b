"""Streams messages with Anthropic's client, which is installed only beside vLLM.

Its arguments are the server's URL, and a JSON list of requests' bodies. It sends each with
`create` and with `stream` at the same time, and prints the texts or the errors as a JSON list.
"""

import asyncio
import json
import sys

import anthropic

FIELDS = {"max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}


async def create(client, body):
    events = await client.messages.create(model="", stream=True, extra_body=body, **FIELDS)
    return "".join([e.delta.text async for e in events if e.type == "content_block_delta"])


async def stream(client, body):
    async with client.messages.stream(model="", extra_body=body, **FIELDS) as events:
        return await events.get_final_text()


async def outcome(call):
    try:
        return await call
    except anthropic.APIStatusError as error:
        return {"status": error.status_code, **error.body["error"]}


async def main(url, bodies):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as client:
        calls = [outcome(call(client, body)) for body in bodies for call in (create, stream)]
        print(json.dumps(await asyncio.gather(*calls)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
