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
            [left_behind] = directory.user_directory().glob(f"*/{path.name}")
        left_behind.write_text("token")
        call(f"127.0.0.1:{port}")
    assert seen == [None]


def test_a_server_on_another_machine_with_the_same_home_does_not_displace_it(tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with listener() as (port, seen), published(tmp_path, port):
        with monkeypatch.context() as other_machine:
            other_machine.setattr("socket.gethostname", lambda: "other")
            with published(elsewhere, port):
                pass
        call(f"127.0.0.1:{port}")
    assert seen == ["Bearer token"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("all_proxy", "socks://127.0.0.1:1"), ("SSL_CERT_FILE", "/absent"), ("no_proxy", "[::1]")],
)
def test_a_proxy_setting_that_cannot_be_used_is_named_and_spares_this_machine(
    monkeypatch, name, value
):
    monkeypatch.setenv(name, value)
    with listener() as (port, seen):
        call(f"0.0.0.0:{port}", "given")
    assert seen == ["Bearer given"]
    with pytest.raises(FmaError, match="ALL_PROXY, NO_PROXY or SSL_CERT_FILE"):
        Client("http://192.0.2.1:8000")  # Nothing is sent.
