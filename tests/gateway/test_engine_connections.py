"""The gateway's connections to engines, against a server that sends whatever bytes it is told."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress

import aiohttp
import pytest
import uvloop

from fma_ray import ports
from fma_ray.gateway.proxy import engine_connections
from fma_ray.gateway.proxy.engine_connections import ConnectionPool, NotConnectedError

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN = b"5\r\ntoken\r\n"


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


class Engine:
    """Hands a test the far end of each connection that its pool opens."""

    def __init__(self, pool, url, accepted):
        self.pool = pool
        self.url = url
        self._accepted = accepted

    async def post(self, reply, body=b"{}"):
        """Return a new connection that has had `reply`, and the reader and writer at its end."""
        connection = await self.pool.take(self.url)
        reader, writer = await self._accepted.get()
        posting = asyncio.create_task(connection.post("/a?b", [("c", "é")], body))
        self.head = await reader.readuntil(b"\r\n\r\n")
        writer.write(reply)
        await posting
        return connection, reader, writer


@asynccontextmanager
async def serving():
    accepted, writers = asyncio.Queue(), []

    def accept(reader, writer):
        writers.append(writer)
        accepted.put_nowait((reader, writer))

    async with await asyncio.start_server(accept, "127.0.0.1") as server, asyncio.timeout(60):
        with closing(ConnectionPool()) as pool:
            yield Engine(pool, ports.http_url(*server.sockets[0].getsockname()), accepted)
        for writer in writers:
            writer.transport.abort()


async def until_closed(reader):
    with suppress(ConnectionResetError):
        await reader.read()


def test_a_connection_is_reused_until_either_side_closes_it(run, monkeypatch):
    async def main():
        async with serving() as engine:
            connection, _, writer = await engine.post(OK)
            assert engine.head.decode().splitlines() == [
                "POST /a?b HTTP/1.1",
                f"host: {engine.url.removeprefix('http://')}",
                "content-length: 2",
                "c: é",
                "",
            ]
            assert (connection.status, connection.headers) == (200, [(b"content-length", b"2")])
            assert await connection.read() == b"ok"
            engine.pool.give_back(connection)
            assert await engine.pool.take(engine.url) is connection
            engine.pool.give_back(connection)
            writer.close()
            while connection.is_reusable:
                await asyncio.sleep(0)
            with closing((await engine.post(OK))[0]) as second:
                assert second is not connection

        monkeypatch.setattr(engine_connections, "MAX_IDLE_S", 0.01)
        async with serving() as engine:
            connection, reader, _ = await engine.post(OK)
            await connection.read()
            engine.pool.give_back(connection)
            await until_closed(reader)

    run(main())


@pytest.mark.parametrize(
    ("reply", "body_bytes"),
    [(STREAM + TOKEN, 2), (OK.replace(b"Con", b"Connection: close\r\nCon"), 2), (OK, 2**25)],
    ids=["an unfinished stream", "the last response", "an unfinished upload"],
)
def test_a_connection_that_is_unfit_for_another_request_is_closed(run, reply, body_bytes):
    async def main():
        async with serving() as engine:
            connection, reader, _ = await engine.post(reply, bytes(body_bytes))
            assert await connection.read_chunk()
            engine.pool.give_back(connection)
            assert connection.is_closing
            await until_closed(reader)

    run(main())


@pytest.mark.parametrize("rest", [b"", b"nonsense\r\n"])
def test_a_broken_response_gives_what_has_arrived_and_then_an_error(run, rest):
    async def main():
        async with serving() as engine:
            connection, _, writer = await engine.post(STREAM + TOKEN + rest)
            if not rest:
                writer.close()
            assert await connection.read_chunk() == b"token"
            with pytest.raises(aiohttp.ServerDisconnectedError):
                await connection.read_chunk()
        with pytest.raises(NotConnectedError):
            await engine.pool.take(engine.url)

    run(main())


def test_a_response_is_taken_in_only_as_fast_as_it_is_read(run):
    async def main():
        body = bytes(range(256)) * 2**16
        async with serving() as engine:
            head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body)
            connection, _, _ = await engine.post(head + body)
            for _ in range(200):
                await asyncio.sleep(0)
            with closing(connection):
                first = await connection.read_chunk()
                assert len(first) < 2**20
                assert first + await connection.read() == body
                assert connection.is_reusable

    run(main())
