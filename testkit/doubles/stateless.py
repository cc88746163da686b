"""An instant engine with /v1/responses and /v1/realtime, for which it keeps no state, as vLLM.

A response's text is the JSON of the request's body, so a test sees what the engine was sent. These
further fields of a request are heeded:
  chunks      Generate so many tokens, each with an event in a stream. The default is 3.
  hold        Do not finish until this path exists.
  die         Exit in place of finishing.
  raise       Raise an exception in place of finishing.

A realtime session speaks vLLM's protocol. It "transcribes" each piece of audio as itself, and
counts one token of each kind for it.
"""

import asyncio
import json
import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import uvicorn

from fma_ray import asgi
from fma_ray.engines.gate import current_request, realtime_session
from testkit.doubles.instant import Generation, InstantEngine

STATELESS = "testkit.doubles.stateless:StatelessEngine"


class StatelessEngine(InstantEngine):
    @classmethod
    def _serve(cls, spec, listener, secrets):
        def with_websockets(make_config, *args, **options):
            return make_config(*args, **options | {"ws": "auto"})

        realtime_session.FIRST_UTTERANCE_S = 0.5
        with patch.object(uvicorn, "Config", partial(with_websockets, uvicorn.Config)):
            super()._serve(spec, listener, secrets)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "websocket":
            return await self.transcribe(receive, send)
        body = await asgi.read_body(receive)
        if b'"raise"' in body:  # The base class would perform it in a task, and lose the exception.
            return await self.perform(scope, body, json.loads(body), send)
        return await super().__call__(scope, asgi.replay_body(body, receive), send)

    async def perform(self, scope, body, request, send):
        if scope["path"] != "/v1/responses":
            return await super().perform(scope, body, request, send)
        events = self.respond(request)
        if not request.get("stream"):
            return await asgi.send_json(send, [event async for event in events][-1]["response"])
        await asgi.send_head(send, 200, [(b"content-type", asgi.EVENT_STREAM)])
        number = 0
        async for event in events:
            data = asgi.event(event | {"sequence_number": number})
            framed = b"event: %s\n%s" % (event["type"].encode(), data)
            for piece in (framed[:40], framed[40:]):  # A chunk may end anywhere.
                await asgi.send_chunk(send, piece)
            number += 1
        return await asgi.send_chunk(send, b"", last=True)

    async def respond(self, request):
        response = {"id": request.get("request_id", "resp_own"), "object": "response"}
        response |= {"status": "in_progress", "output": [], "pid": os.getpid()}
        generation = Generation(self._fma_pauser, request)
        yield {"type": "response.created", "response": response}
        for index in range(request.get("chunks", 3)):
            await generation.step()
            current_request().usage.add(completion_tokens=1)
            yield {"type": "response.output_text.delta", "delta": str(index)}
        while "hold" in request and not Path(request["hold"]).exists():
            await generation.step()
            await asyncio.sleep(0.005)
        await generation.wait_until_running()
        if request.get("die"):
            os._exit(5)
        if request.get("raise"):
            raise RuntimeError("The test asked for this.")
        content = [{"type": "output_text", "text": json.dumps(request)}]
        output = [{"type": "message", "role": "assistant", "content": content}]
        final = response | {"status": "completed", "output": output}
        yield {"type": "response.completed", "response": final}

    async def transcribe(self, receive, send):
        async def send_event(kind, **fields):
            await send({"type": "websocket.send", "text": json.dumps({"type": kind, **fields})})

        await receive()
        await send({"type": "websocket.accept"})
        await send_event("session.created")
        model, text = None, ""
        while (message := await receive())["type"] == "websocket.receive":
            event = json.loads(message["text"])
            if event["type"] == "session.update":
                model = event["model"]
            elif event["type"] == "die":
                os._exit(5)
            elif model not in self.spec.names:
                await send_event("error", error="Model not validated.", code="model_not_validated")
            elif event["type"] == "input_audio_buffer.append":
                text += event["audio"]
                current_request().usage.add(prompt_tokens=1, completion_tokens=1)
                await send_event("transcription.delta", delta=event["audio"])
            elif event.get("final"):
                await send_event("transcription.done", text=text)
                text = ""
