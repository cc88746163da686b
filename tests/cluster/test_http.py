"""What depends on Ray and on Serve's own HTTP server: odd requests, ports, proxies and GPUs."""

import http.client
import json
import select
import socket
import time
import urllib.request
from contextlib import contextmanager

import httpx
import pytest

from fma_ray import Client, ports
from testkit.processes import FMA, INSTANT, ROOT, environment, running, title_of, wait_for

pytestmark = pytest.mark.slow

BODY = b'{"model": "a", "echo": 1}'
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
WEBSOCKET = b"Connection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n"
RAYLET_AGENT_TIMEOUT_S = 15


@pytest.fixture(scope="module")
def http_proxy():
    with ports.listen("127.0.0.1") as listener:
        yield listener


@pytest.fixture(scope="module")
def server(tmp_path_factory, http_proxy):
    """It starts on a bad machine: Ray's agents take long, there is a proxy, and a GPU is lost."""
    directory = tmp_path_factory.mktemp("http")
    config = directory / "config.yaml"
    config.write_text(json.dumps({"models": {"a": {"model": "none", "engine": INSTANT}}}))
    proxy = ports.http_url(*http_proxy.getsockname())
    env = environment(http_proxy=proxy, https_proxy=proxy, no_proxy="", NO_PROXY="")
    env |= {"PYTHONPATH": f"{ROOT}/testkit/doubles/nvml:{ROOT}", "LOST_GPU": "0"}
    env |= {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}
    command = [FMA, "serve", config, "--port", "0"]
    with running(command, directory / "serve.log", env, directory) as program:
        [agent] = wait_for(lambda: list(filter(is_dashboard_agent, program.tree())), 300)
        agent.suspend()
        time.sleep(RAYLET_AGENT_TIMEOUT_S + 2)  # This is the fault, not a wait for something.
        agent.resume()
        program.expect("Try it")
        yield program


def is_dashboard_agent(process):
    names = ("dashboard/agent.py", "ray::DashboardAgent")
    return any(word.endswith(names) for word in title_of(process).split()[:3])


@contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60) as sock:
        yield sock


def head(headers, length=None, path=b"/v1/completions"):
    framing = b"Content-Length: %d" % length if length else b"Transfer-Encoding: chunked"
    return b"POST %s HTTP/1.1\r\nHost: localhost\r\n%s%s\r\n\r\n" % (path, headers, framing)


def echo(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    body = response.read()
    assert response.status == 200, body
    return response, json.loads(body)


def test_it_starts_though_rays_agent_is_slow_and_the_agent_then_serves(server):
    [agent] = filter(is_dashboard_agent, server.tree())
    assert wait_for(lambda: sum(c.status == "LISTEN" for c in agent.net_connections()) >= 2)
    assert "Traceback" not in server.output


def test_one_gpu_serves_and_the_status_says_why_the_lost_one_does_not(server):
    response = httpx.post(f"{server.url}/v1/completions", content=BODY, timeout=60)
    assert response.json()["env"]["CUDA_VISIBLE_DEVICES"] == "1"
    with Client(server.url) as admin:
        status = admin.status()
    assert [device.id for device in status.launchers[0].devices] == ["GPU-bbbb-1"]
    assert "GPU 0 is not used, because NVML cannot read it: GPU is lost" in str(status.notes)


@pytest.mark.parametrize("offer", [H2C, WEBSOCKET, b"Connection: Upgrade\r\nUpgrade: TLS/1.2\r\n"])
def test_an_offer_to_upgrade_is_ignored_and_the_connection_goes_on(server, offer):
    large = BODY + b" " * 2**21
    with connected(server) as sock:
        for body, pieces in [
            (BODY, [head(offer, len(BODY)) + BODY]),
            (large, [head(offer, len(large)), large]),
            (BODY, [head(offer), b"%x\r\n%s\r\n" % (len(BODY), BODY), b"0\r\n\r\n"]),
            (BODY, [b"GET /health HTTP/1.1\r\nHost: localhost\r\n%s\r\n" % offer]),
            (BODY, [head(b"", len(BODY)) + BODY]),
        ]:
            for piece in pieces:
                sock.sendall(piece)
            _, seen = echo(sock)
            assert seen == {"status": "ok"} or seen["body"].encode() == body


def test_connect_is_refused(server):
    with connected(server) as sock:
        sock.sendall(b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert sock.recv(12) == b"HTTP/1.1 400"


def test_any_header_may_hold_latin_1(server):
    names = b"X-Request-Id X-Session-Id X-Request-Timeout-Seconds X-Request-Disconnect-Disabled"
    names += b" Serve_Multiplexed_Model_Id User-Agent Authorization Content-Type"
    with connected(server) as sock:
        sock.sendall(
            head(b"".join(b"%s: caf\xe9\r\n" % n for n in names.split()), len(BODY)) + BODY
        )
        response, _ = echo(sock)
    assert response.headers["x-request-id"] == "café"


@pytest.mark.parametrize(
    ("path", "more", "length", "status"),
    [
        (b"/v1/completions", b"", 10**9, b"413"),
        (b"/fma/v1/wake", b"", 10**9, b"413"),
        (b"/v1/completions", H2C, 10**9, b"413"),
        (b"/v1/completions", b"Origin: https://example.com\r\n", 10, b"403"),
        (b"/v1/nothing", b"", 10, b"404"),
    ],
)
def test_a_request_that_its_headers_rule_out_is_not_told_to_go_on(
    server, path, more, length, status
):
    with connected(server) as sock:
        sock.sendall(head(b"Expect: 100-continue\r\n" + more, length, path))
        assert sock.recv(12) == b"HTTP/1.1 " + status
        # Until the connection closes. If it stayed open, the next request would count as the body.
        assert b'"error"' in sock.makefile("rb").read()


@pytest.mark.parametrize(("path", "mib", "status"), [("completions", 80, 413), ("no", 20, 404)])
def test_urllib_gets_an_early_refusal_and_not_a_broken_pipe(server, path, mib, status):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match=f"HTTP Error {status}"):
        direct.open(f"{server.url}/v1/{path}", bytes(mib * 2**20))


def test_any_other_request_is_told_to_go_on(server):
    with connected(server) as sock:
        sock.sendall(head(b"Expect: 100-continue\r\n", len(BODY)))
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(BODY)
        assert echo(sock)[1]["model"] == "a"


def test_serve_has_no_proxy_and_so_no_second_port(server):
    titles = list(map(title_of, server.tree()))
    assert [title for title in titles if "ServeController" in title]
    assert not [title for title in titles if "ProxyActor" in title]


def test_ray_calls_no_proxy_but_engines_still_know_of_it(server, http_proxy):
    env = httpx.post(f"{server.url}/v1/completions", content=BODY, timeout=60).json()["env"]
    assert env["https_proxy"] == ports.http_url(*http_proxy.getsockname())
    assert select.select([http_proxy], [], [], 0)[0] == []
