"""A client sends the local admin token to the server that wrote it, and to no other."""

import stat
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fma_ray import Client, FmaError
from fma_ray.state import admin_token, directory


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    for name in ("FMA_ADMIN_KEY", "FMA_API_KEY", "FMA_STATE_DIR"):
        monkeypatch.delenv(name, raising=False)


@contextmanager
def listener(host="127.0.0.1", port=0):
    """Yield its port, and the credentials that it is sent."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["authorization"])
            self.send_error(404)

    with HTTPServer((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port, seen
        finally:
            server.shutdown()


def call(url, key=None):
    with Client(url, key) as client, suppress(FmaError):
        client.status()


def published(folder, port, host="127.0.0.1"):
    return admin_token.published("token", host, port, folder, directory.user_directory())


@pytest.mark.parametrize("bound", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize("url", ["127.0.0.1:{}", "http://localhost:{}/v1"])
def test_it_is_found_with_no_set_up(tmp_path, monkeypatch, bound, url):
    monkeypatch.setenv("FMA_API_KEY", "inference")
    with listener() as (port, seen), published(tmp_path, port, bound) as path:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        call(url.format(port))
        call(url.format(port), "given")
    assert seen == ["Bearer token", "Bearer given"]
    assert list(tmp_path.rglob("admin-token-*")) == []


def test_another_port_or_address_never_gets_it(tmp_path):
    with listener() as (port, _), published(tmp_path, port):
        for host, wanted in [("127.0.0.1", 0), ("127.0.0.2", port)]:
            with listener(host, wanted) as (other, seen):
                call(f"{host}:{other}")
            assert seen == [None]


def test_whoever_takes_the_port_of_a_killed_server_does_not_get_it(tmp_path):
    with listener() as (port, seen):
        with published(tmp_path, port) as path:
            left_behind = directory.user_directory() / path.name
        left_behind.write_text("token")
        call(f"127.0.0.1:{port}")
    assert seen == [None]
