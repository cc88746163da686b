"""A small server to run as a model's `command`, which shows what it is sent and fails on demand.

It imports only the standard library, so that it starts at once. A request's `do` chooses a fault.
"""

import argparse
import json
import os
import select
import signal
import socketserver
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

# The name with which it answers, as a server would that knows its model only by a path.
OWN_NAME = "/models/weights.bin"
_DAEMON = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit("The daemon got SIGTERM."))
print("ready", flush=True)
time.sleep(600)
"""


def command(flags=""):
    """Return a model's `command` that runs this server."""
    return f"{sys.executable} -I -S {Path(__file__)} --port ${{PORT}} {flags}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        options = self.server.options
        if options.hang:
            threading.Event().wait()
        if self.path == "/metrics" and options.metrics:
            self._send(options.metrics.encode(), "text/plain")
        else:
            self._reply({}, options.health_status if self.path == options.health else 404)

    def do_POST(self):
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        request = json.loads(text) if text.startswith("{") else {"form": text}
        match request.get("do"):
            case "crash":
                os._exit(7)
            case "drop":
                self._drop(request)
            case "generate":
                self._generate(request)
            case "hang":
                self.server.options.hang = True
                self._reply({})
            case "wait":
                self._wait_for_disconnect(request)
            case _:
                self._reply(self._describe(request), request.get("status", 200))

    def log_message(self, *_):
        """Keep the health checks out of the log."""

    def _describe(self, request):
        return {
            "model": OWN_NAME,
            "request": request,
            "path": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "argv": sys.argv[1:],
            "env": dict(os.environ),
            "pids": [os.getpid(), *self.server.daemon_pids],
        }

    def _drop(self, request):
        if request.get("stream"):
            self._begin_stream()
        self.connection.close()

    def _generate(self, request):
        """Answer a prompt of 5 tokens with 3 pieces of 2 tokens each, as OpenAI's API does."""
        self.server.generations += 1
        options = request.get("stream_options", {})
        if "status" in request or options.keys() - set(
            self.server.options.stream_options.split(",")
        ):
            return self._reply({"error": "Refused."}, request.get("status", 400))
        usage = {"prompt_tokens": 5, "completion_tokens": 6}
        if not request["stream"]:
            return self._reply({"usage": usage})
        self._send_stream_head()
        for generated in (2, 4, 6):
            event = {"model": "m", "choices": [{"text": "ab"}], "request": self.server.generations}
            if options.get("continuous_usage_stats"):
                event["usage"] = usage | {"completion_tokens": generated}
            elif options.get("include_usage"):
                event["usage"] = None
            self._send_event(json.dumps(event))
        if request.get("wait"):
            return select.select([self.connection], [], [])
        if options.get("include_usage"):
            self._send_event(json.dumps({"choices": [], "usage": usage}))
        self._send_event("[DONE]")
        return self.wfile.write(b"0\r\n\r\n")

    def _begin_stream(self):
        self._send_stream_head()
        self._send_event(json.dumps({"model": OWN_NAME}))

    def _send_stream_head(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def _send_event(self, data):
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))

    def _wait_for_disconnect(self, request):
        if request.get("stream"):
            self._begin_stream()
        print(f"Request {request['id']} has begun.", flush=True)
        select.select([self.connection], [], [])
        print(f"Request {request['id']} was cancelled.", flush=True)

    def _reply(self, value, status=200):
        self._send(json.dumps(value).encode(), "application/json", status)

    def _send(self, body, content_type, status=200):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _start_daemon():
    daemon = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _DAEMON], stdout=subprocess.PIPE, start_new_session=True
    )
    daemon.stdout.readline()
    return daemon.pid


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--bind", default="127.0.0.1")
    parser.add_argument("--health", default="/health")
    parser.add_argument("--health-status", type=int, default=200)
    parser.add_argument("--metrics")
    parser.add_argument("--stream-options", default="include_usage")  # Those that it accepts.
    parser.add_argument("--exit", type=int)
    for flag in ("--hang", "--ignore-sigterm", "--daemon"):
        parser.add_argument(flag, action="store_true")
    options, _ = parser.parse_known_args()
    print(f"Process {os.getpid()} has the arguments {sys.argv[1:]}.", flush=True)
    daemon_pids = [_start_daemon()] if options.daemon else []
    if options.exit is not None:
        sys.exit(options.exit)
    if options.ignore_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # This server does not set SO_REUSEADDR, so it needs a port that nothing else has bound.
    with socketserver.ThreadingTCPServer((options.bind, options.port), Handler) as server:
        server.options, server.daemon_pids, server.daemon_threads = options, daemon_pids, True
        server.generations = 0
        server.serve_forever()


if __name__ == "__main__":
    main()
