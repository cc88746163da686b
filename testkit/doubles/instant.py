"""An engine that answers at once, and fails on demand. It is added as any third party's is.

Flags in `args`:
  --crash-in STEP, --hang-in STEP   Exit or hang in fetch, start, sleep or wake.
  --garble-after N                  Change its completions after N wakes; with --embed, its vectors.
  --start-s S, --switch-s S         Take this long to start, or for each sleep and each wake.
  --hold-start PATH                 Do not finish the start until this path exists.
  --block-s S                       Block its event loop for this long in a sleep.
  --child                           Depend on a child process for everything, as vLLM does.
  --stubborn-child                  Start a child that ignores SIGTERM.
  --pausable                        Pause its requests between events, as a built-in engine does.

Fields of a request:
  stream, chunks, interval_s, pad   Stream so many events, so far apart, with so many extra bytes.
                                    Each has its `index`. A plain answer lists them as `tokens`.
  prefill_s                         Take this long before the first event, and after each resume.
  unpausable                        Have to be drained, even with --pausable.
  hold                              Do not finish until this path exists. With --pausable it
                                    reports progress meanwhile, unless `stall` is set.
  die                               Exit in place of finishing.
  echo                              Answer with the request, the spec and the environment.
  print, times                      Write this text to its log so many times.

It counts a prompt token for each word of `prompt` or of `messages`, and a completion token for each
of the `chunks`. A request with `uncounted` leaves both unknown.

While it is awake it locks one of the files in the directory $INSTANT_DEVICES, if that is set.
"""

import asyncio
import fcntl
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from fma_ray import Engine, EngineSpec, asgi
from fma_ray.cli_flags import flag_value
from fma_ray.engines.gate import LAUNCHER_CALL, GateSecrets, current_request

SEEN_AT_IMPORT = os.environ.get("INSTANT_SETTING")
STUBBORN = "import signal; signal.signal(15, signal.SIG_IGN); print(flush=True); signal.pause()"
# Importing these would be most of each start.
SERVER_MODULES = ("uvicorn.protocols.http.httptools_impl", "uvloop")


def fault(args, step):
    if flag_value(args, "--crash-in") == step:
        print(f"RuntimeError: injected fault in {step}", file=sys.stderr, flush=True)
        os._exit(3)
    if flag_value(args, "--hang-in") == step:
        threading.Event().wait()


def take_device():
    if directory := os.environ.get("INSTANT_DEVICES"):
        for path in Path(directory).glob("device-*"):
            with suppress(BlockingIOError):
                fcntl.flock(file := path.open(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                return file
        Path(directory, f"overbooked-{os.getpid()}").touch()
    return None


def count_prompt(request):
    messages = [message for message in request.get("messages") or () if isinstance(message, dict)]
    texts = [request.get("prompt", ""), *(message.get("content", "") for message in messages)]
    current_request().usage.add(prompt_tokens=sum(len(str(text).split()) for text in texts))


class InstantPauser:
    """Holds requests back from a pause until the resume, after which each is prefilled again."""

    def __init__(self):
        self.pauses = 0
        self.running = asyncio.Event()
        self.running.set()

    async def pause(self):
        self.pauses += 1
        self.running.clear()

    async def resume(self):
        self.running.set()


class Generation:
    """One request's work on an engine that may pause it."""

    def __init__(self, pauser, request):
        self.progress = current_request()
        self.pauser = None if self.progress is LAUNCHER_CALL else pauser
        self.prefill_s = request.get("prefill_s", 0)
        self.prefilled_after = None  # The number of pauses before its last prefill.
        if self.pauser and not request.get("unpausable"):
            self.progress.allow_pause()

    async def wait_until_running(self):
        """Return once the request is prefilled, and the engine has not paused it since."""
        while self.prefilled_after != self.pauses():
            while self.pauser and not self.pauser.running.is_set():
                await self.pauser.running.wait()
            self.prefilled_after = self.pauses()
            if self.prefill_s:
                await asyncio.sleep(self.prefill_s)

    async def step(self):
        await self.wait_until_running()
        if self.pauser:
            self.progress.advance()

    def pauses(self):
        return self.pauser.pauses if self.pauser else 0


class InstantEngine(Engine):
    """The engine. The module's docstring lists what a test can ask of it."""

    _fma_counts_tokens = True
    preloaded_in = None

    @classmethod
    def preload(cls):
        if os.environ.get("INSTANT_BREAK_PRELOAD"):
            raise RuntimeError("injected fault in preload")
        cls.preloaded_in = os.getpid()
        for module in SERVER_MODULES:
            import_module(module)

    @classmethod
    def fetch(cls, model, args, progress):
        progress(1, 2)
        fault(args, "fetch")
        return model

    def __init__(self, spec):
        super().__init__(spec)
        print(f"instant engine for {spec.names[0]}", flush=True)
        fault(spec.args, "start")
        while (path := flag_value(spec.args, "--hold-start")) and not Path(path).exists():
            time.sleep(0.005)
        time.sleep(float(flag_value(spec.args, "--start-s") or 0))
        self.switch_s = float(flag_value(spec.args, "--switch-s") or 0)
        if "--stubborn-child" in spec.args:
            command = [sys.executable, "-c", STUBBORN]
            subprocess.Popen(command, start_new_session=True, stdout=subprocess.PIPE).stdout.read(1)
        self.child = None
        if "--child" in spec.args:
            self.child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.device = take_device()
        self.asleep = False
        self.served = self.wakes = 0
        if "--pausable" in spec.args:
            self._fma_pauser = InstantPauser()

    async def check(self):
        if self.child:
            os.write(self.child.stdin.fileno(), b".")
            if not await asyncio.to_thread(os.read, self.child.stdout.fileno(), 1):
                raise RuntimeError("its child has ended")

    async def sleep(self):
        fault(self.spec.args, "sleep")
        if block_s := flag_value(self.spec.args, "--block-s"):
            time.sleep(float(block_s))
        await asyncio.sleep(self.switch_s)
        await self.check()
        self.asleep, self.device = True, None

    async def wake(self):
        fault(self.spec.args, "wake")
        await asyncio.sleep(self.switch_s)
        await self.check()
        self.asleep, self.device = False, take_device()
        self.wakes += 1

    async def __call__(self, scope, receive, send):
        body = await asgi.read_body(receive)
        request = json.loads(body) if body.startswith(b"{") else {"echo": True}
        self.served += 1
        await self.check()
        if not request.get("uncounted"):
            count_prompt(request)
        if request.keys() <= {"model", "prompt"}:
            return await asgi.send_json(send, self.answer())
        work = asyncio.create_task(self.perform(scope, body, request, send))
        try:
            return await receive()  # Until the response is complete, or the client has left.
        finally:
            work.cancel()

    def answer(self):
        if self.asleep:  # The platform has broken its promise; no test can miss this.
            os._exit(4)
        counts = {"served": self.served, "wakes": self.wakes}
        return {"model": self.spec.names[0], "pid": os.getpid(), **counts}

    async def perform(self, scope, body, request, send):
        for _ in range(request.get("times", 0)):
            print(request["print"])
        generation = Generation(self._fma_pauser, request)
        if stream := request.get("stream"):
            await asgi.send_head(send, 200, [(b"content-type", asgi.EVENT_STREAM)])
        padding = b":" * request["pad"] + b"\n\n" if "pad" in request else b""
        tokens = range(request.get("chunks", 1 if stream else 0))
        for index in tokens:
            await asyncio.sleep(request.get("interval_s", 0) if index else 0)
            await generation.step()
            if not request.get("uncounted"):
                generation.progress.usage.add(completion_tokens=1)
            token = self.answer() | {"index": index}
            if stream:
                await asgi.send_chunk(send, asgi.event(token) + padding)
        while "hold" in request and not Path(request["hold"]).exists():
            if not request.get("stall"):
                await generation.step()
            await asyncio.sleep(0.005)
        await generation.wait_until_running()
        if request.get("die"):
            os._exit(5)
        answer = self.answer()
        if stream:
            return await asgi.send_chunk(send, b"data: [DONE]\n\n", last=True)
        if tokens:
            answer["tokens"] = list(tokens)
        if garble_after := flag_value(self.spec.args, "--garble-after"):
            answer["choices"] = [{"text": "sense" if self.wakes < int(garble_after) else "!!!"}]
            if "--embed" in self.spec.args:
                vector = [1.0, 0.001 * self.wakes if self.wakes < int(garble_after) else 1.0]
                answer = {"data": [{"embedding": vector}]}
        if request.get("echo"):
            answer |= {
                "path": scope["path"],
                "query": scope["query_string"].decode(),
                "body": body.decode("latin-1"),
                "headers": {name.decode(): value.decode() for name, value in scope["headers"]},
                "spec": asdict(self.spec),
                "env": dict(os.environ),
                "seen_at_import": SEEN_AT_IMPORT,
                "preloaded_in": self.preloaded_in,
            }
        return await asgi.send_json(send, answer, request.get("status", 200))


if __name__ == "__main__":  # By itself, as the benchmarks' baseline: PORT SECRET
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=2048)
    spec = EngineSpec(names=["direct"], model="none")
    InstantEngine._serve(spec, listener, GateSecrets(inference="unused", control=sys.argv[2]))
