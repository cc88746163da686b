"""A client sends the local admin token to the server that wrote it, and to no other."""

import stat
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fma_ray import Client, FmaError
from fma_ray.state import admin_token, directory


@pytest.fixture(autouse=True)
def isolated_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    for name in ("FMA_ADMIN_KEY", "FMA_API_KEY", "FMA_STATE_DIR"):
        monkeypatch.delenv(name, raising=False)


@contextmanager
def listener(host="127.0.0.1", port=0):
    """Run an HTTP server. Yield its port, and a list of the credentials that it has received."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers["authorization"])
            self.send_error(404)

    with HTTPServer((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port, received
        finally:
            server.shutdown()


def ask_for_status(url, key=None):
    with Client(url, key) as client, suppress(FmaError):
        client.status()


def published(state_directory, port, host="127.0.0.1"):
    return admin_token.published(
        "token",
        host,
        port,
        state_directory=state_directory,
        user_directory=directory.user_directory(),
    )


@pytest.mark.parametrize("bound", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize("url", ["127.0.0.1:{}", "http://localhost:{}/v1"])
def test_the_token_is_found_with_no_set_up_unless_a_key_is_given(tmp_path, monkeypatch, bound, url):
    monkeypatch.setenv("FMA_API_KEY", "inference")
    with listener() as (port, received), published(tmp_path, port, bound) as path:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        ask_for_status(url.format(port))
        ask_for_status(url.format(port), "given")
    assert received == ["Bearer token", "Bearer given"]
    assert list(tmp_path.rglob("admin-token-*")) == []


def test_another_port_or_address_never_gets_it(tmp_path):
    with listener() as (port, _), published(tmp_path, port):
        for host, wanted_port in [("127.0.0.1", 0), ("127.0.0.2", port)]:
            with listener(host, wanted_port) as (other_port, received):
                ask_for_status(f"{host}:{other_port}")
            assert received == [None]


def test_whoever_takes_the_port_of_a_killed_server_does_not_get_it(tmp_path):
    with listener() as (port, received):
        with published(tmp_path, port) as path:
            [left_behind] = directory.user_directory().glob(f"*/{path.name}")
        left_behind.write_text("token")
        ask_for_status(f"127.0.0.1:{port}")
    assert received == [None]


def test_a_server_on_another_machine_with_the_same_home_does_not_displace_it(tmp_path, monkeypatch):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    with listener() as (port, received), published(tmp_path, port):
        with monkeypatch.context() as other_machine:
            other_machine.setattr("socket.gethostname", lambda: "other")
            with published(elsewhere, port):
                pass
        ask_for_status(f"127.0.0.1:{port}")
    assert received == ["Bearer token"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("all_proxy", "socks://127.0.0.1:1"), ("SSL_CERT_FILE", "/absent"), ("no_proxy", "[::1]")],
)
def test_a_broken_proxy_setting_is_ignored_for_this_machine_and_named_for_another(
    monkeypatch, name, value
):
    monkeypatch.setenv(name, value)
    with listener() as (port, received):
        ask_for_status(f"0.0.0.0:{port}", "given")
    assert received == ["Bearer given"]
    with pytest.raises(FmaError, match="ALL_PROXY, NO_PROXY or SSL_CERT_FILE"):
        Client("http://192.0.2.1:8000")  # Nothing is sent.
