"""Named keys on a running server: what each may use and see, and how changes reach gateways."""

import asyncio
import secrets
from contextlib import asynccontextmanager

import httpx
import openai
import pytest
import pytest_asyncio

from fma_ray import Client, FmaError
from fma_ray.config import Config
from fma_ray.controller.controller import Controller
from fma_ray.engines import driver_registry
from fma_ray.errors import UnreachableError
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from fma_ray.gateway.keys import cache
from fma_ray.keys import NO_KEYS, KeySettings, KeyUsage
from fma_ray.protocol.engine_http import INFERENCE_PATHS
from fma_ray.protocol.profile import ModelKind
from fma_ray.protocol.routing import ModelTraits
from fma_ray.state.keys import DirectoryKeyStore
from testkit.doubles import sharing
from testkit.stack import ADMIN, TOKEN, eventually, instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODELS = {"base": instant(), "secret-project": instant()}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    base = sharing.write_model(directory / "base", "base") | {
        "aliases": ["alias"],
        "adapters": {"sql": sharing.write_adapter(directory / "sql", "sql")},
        "presets": {"cold": {"temperature": 0}, "cold-sql": {"model": "sql", "temperature": 0}},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(driver_registry.BUILT_IN, sharing.PATH, sharing.DRIVER)
        async with stack(directory, MODELS | {"base": base}) as running:
            yield running


async def create(http, name=None, **settings):
    """Create a key, and return the headers that carry it."""
    body = {"name": name or secrets.token_hex(4), **settings}
    response = await http.post("/fma/v1/keys", json=body, headers=ADMIN)
    return {"authorization": f"Bearer {response.raise_for_status().json()['key']}"}


async def ask(http, key, model="base", **fields):
    return await http.post("/v1/completions", json={"model": model, **fields}, headers=key)


async def status_of(http, key=None, path="/v1/models"):
    return (await http.get(path, headers=key)).status_code


async def until_status(http, key, expected):
    async def has_it():
        return await status_of(http, key) == expected

    await eventually(has_it)


class Link:
    """Calls a controller as an actor's handle does: every call fails while it is down."""

    def __init__(self, controller):
        self.calls = []
        self.connect(controller)

    def connect(self, controller):
        self._controller = controller
        self._down = asyncio.get_running_loop().create_future()

    def cut(self):
        self._down.set_result(None)

    def __getattr__(self, name):
        async def call(*arguments, **options):
            self.calls.append(name)
            routing, admin = self._controller.routing, self._controller.admin
            if not self._down.done():
                method = getattr(routing, name, None) or getattr(admin, name)
                work = asyncio.create_task(method(*arguments, **options))
                try:
                    await asyncio.wait([work, self._down], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    work.cancel()
                if work.done():
                    return work.result()
            raise UnreachableError("The controller is down.")

        return call


@asynccontextmanager
async def gateway(link):
    """Yield a client of a further gateway."""
    names = Config.model_validate({"models": MODELS}).names()
    app = Gateway(link, link, names, Access.from_env({}, local_token=TOKEN))
    try:
        yield httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
    finally:
        await app.close()


@pytest_asyncio.fixture(loop_scope="module")
async def start_controller():
    """Give a function that starts a controller with no launcher, on a state directory or none."""
    started = []

    def start(directory):
        key_store = directory and DirectoryKeyStore(directory)
        started.append(Controller(Config.model_validate({"models": MODELS}), key_store=key_store))
        return started[-1]

    yield start
    for controller in started:
        await controller.close()


async def test_the_first_key_closes_the_server_and_revoking_it_does_not_open_it(
    start_controller, tmp_path
):
    site = {"origin": "https://chat.example"}
    async with gateway(Link(start_controller(tmp_path))) as http:
        assert await status_of(http) == 200
        assert await status_of(http, site) == 403
        assert await status_of(http, path="/fma/v1/keys") == 401
        for path in ("/fma/v1/keys", "/fma//v1/keys/revoke/"):
            assert (await http.post(path, json={"name": "a"})).status_code == 401

        created = (await http.post("/fma/v1/keys", json={"name": "a"}, headers=ADMIN)).json()
        key = {"x-api-key": created["key"]}
        assert "every request now needs a key" in created["notes"][0]
        assert [await status_of(http, sent) for sent in (None, key, key | site)] == [401, 200, 200]
        assert await status_of(http, path="/metrics") == 401
        assert await status_of(http, path="/health") == 200
        refusal = await http.get("/fma/v1/events")
        assert (refusal.status_code, "local admin token" in refusal.text) == (401, True)
        assert await status_of(http, key, "/fma/v1/keys") == 403
        assert await status_of(http, await create(http, "root", admin=True), "/fma/v1/keys") == 200

        for name in ("a", "root"):
            await http.post("/fma/v1/keys/revoke", json={"name": name}, headers=ADMIN)
        assert [await status_of(http, sent) for sent in (None, key, ADMIN)] == [401, 401, 200]
    async with gateway(Link(start_controller(tmp_path))) as http:
        assert [await status_of(http, sent) for sent in (None, key)] == [401, 401]
    assert created["key"].encode() not in (tmp_path / "state.db").read_bytes()


async def test_keys_outlast_the_controller_and_a_gateway_without_them_admits_nobody(
    start_controller, tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "FIRST_KEYS_TIMEOUT_S", 0.01)
    link = Link(start_controller(tmp_path))
    async with gateway(link) as old:
        kept, revoked = await create(old), await create(old, "revoked")
        link.cut()
        assert [await status_of(old, sent) for sent in (kept, None)] == [200, 401]
        async with gateway(link) as new:
            assert [await status_of(new, sent) for sent in (kept, None, ADMIN)] == [503, 503, 200]
            # No launcher ever reports to this controller, so it publishes no route table.
            link.connect(start_controller(tmp_path))
            await new.post("/fma/v1/keys/revoke", json={"name": "revoked"}, headers=ADMIN)
            for http in (old, new):
                await until_status(http, revoked, 401)
                assert await status_of(http, kept) == 200
        link.cut()
        link.connect(start_controller(tmp_path / "emptied"))
        await until_status(old, kept, 401)
        assert await status_of(old) == 401


async def test_a_gateway_gets_only_the_change_unless_it_has_missed_one(start_controller, tmp_path):
    controller = start_controller(tmp_path)
    keys, version = NO_KEYS, None
    for changes, sent in [("ab", 2), ("c", 1), ("A", 0), ("Bd", 2)]:
        for name in changes:  # A capital revokes.
            if name.isupper():
                await controller.admin.revoke_key(name.lower())
            else:
                await controller.admin.add_key(KeySettings(name=name).generate()[1])
        update = await controller.routing.keys(version)
        keys, version = update.apply(keys), update.version
        assert (len(update.added), keys.listing()) == (sent, await controller.admin.list_keys())


async def test_a_key_that_cannot_be_stored_is_not_created(start_controller, tmp_path):
    async with gateway(Link(start_controller(None))) as http:
        response = await http.post("/fma/v1/keys", json={"name": "a"}, headers=ADMIN)
        assert (response.status_code, "--file" in response.text) == (403, True)
    async with gateway(Link(start_controller(tmp_path))) as http:
        assert await status_of(http) == 200
        (tmp_path / "state.db").write_bytes(b"text" * 100)
        response = await http.post("/fma/v1/keys", json={"name": "a"}, headers=ADMIN)
        assert (response.status_code, "is damaged" in response.text) == (503, True)
        assert (await http.get("/fma/v1/keys", headers=ADMIN)).json() == {"keys": []}


@pytest.mark.parametrize(
    ("granted", "parents"),
    [
        ("base", {"base": None, "alias": None, "cold": "base"}),
        ("sql", {"sql": None, "cold-sql": "sql"}),
        ("alias", {"alias": None}),
        ("cold-sql", {"cold-sql": None}),
        ("not-served-yet", {}),
    ],
)
async def test_a_name_grants_the_other_names_of_the_same_weights(server, granted, parents):
    key = await create(server.http, models=[granted])
    listed = (await server.http.get("/v1/models", headers=key)).json()["data"]
    assert {entry["id"]: entry["parent"] for entry in listed} == parents
    for name in server.config.names():
        expected = 200 if name in parents else 404
        assert await status_of(server.http, key, f"/v1/models/{name}") == expected
        assert (await ask(server.http, key, name)).status_code == expected


async def test_a_forbidden_model_looks_like_an_unknown_one_and_is_not_woken(server):
    key = await create(server.http, models=["alias"])
    for name in ("secret-project", "secret-projects"):
        for response in (
            await ask(server.http, key, name),
            await server.http.get(f"/v1/models/{name}", headers=key),
        ):
            message = f"There is no model '{name}'. The models are alias."
            assert (response.status_code, response.json()["error"]["message"]) == (404, message)
    assert (await server.states())["secret-project"] == "stopped"


@pytest.mark.parametrize(
    "body",
    [
        {"content": b'{"model": "base", "model": "sql"}'},
        {"content": rb'{"model": "base", "mod\u0065l": "sql"}'},
        {"files": [("model", (None, "base")), ("model", (None, "sql"))]},
    ],
)
async def test_every_route_checks_the_last_model_field_which_engines_read(server, body):
    key = await create(server.http, models=["base"])
    for path in INFERENCE_PATHS:
        response = await server.http.post(path, headers=key, **body)
        assert (response.status_code, "no model 'sql'" in response.text) == (404, True)


async def test_an_error_for_the_wrong_kind_suggests_only_the_keys_own_models(
    start_controller, tmp_path
):
    controller = start_controller(tmp_path)
    controller.launchers.expect(set())
    async with gateway(Link(controller)) as http:
        key = await create(http, models=["base"])
        await controller.routing.routes(None)
        for model, kind in [("base", ModelKind.EMBED), ("secret-project", ModelKind.GENERATE)]:
            controller._route_table.set_traits(model, ModelTraits(kind=kind))

        async def is_suggested():
            return "secret-project" in (await ask(http, ADMIN)).text

        await eventually(is_suggested)
        response = await ask(http, key)
        assert (response.status_code, "secret-project" in response.text) == (400, False)


async def test_a_request_over_the_limit_wakes_nothing_and_openais_client_raises_for_it(server):
    key = await create(server.http, rpm=3)
    assert (await ask(server.http, key, "unknown")).status_code == 404  # This does not count.
    responses = await asyncio.gather(*(ask(server.http, key) for _ in range(10)))
    assert sorted(response.status_code for response in responses) == [200] * 3 + [429] * 7

    api_key, url = key["authorization"].split()[1], f"{server.http.base_url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=api_key, max_retries=0) as client:
        with pytest.raises(openai.RateLimitError, match="3 requests a minute") as raised:
            await client.completions.create(model="secret-project", prompt="", stream=True)
    assert raised.value.code == "rate_limit_exceeded"
    assert 1 <= int(raised.value.response.headers["retry-after"]) <= 60
    assert (await server.states())["secret-project"] == "stopped"


@pytest.mark.parametrize("stream", [False, True])
async def test_the_tokens_that_the_engine_counts_are_charged(server, stream):
    key = await create(server.http, tpm=100)
    fields = {"prompt": "a " * 30, "chunks": 10, "max_tokens": 5000, "stream": stream}
    statuses = [(await ask(server.http, key, **fields)).status_code for _ in range(4)]
    assert statuses == [200, 200, 200, 429]


async def test_tokens_that_no_engine_counts_are_estimated(server):
    key = await create(server.http, tpm=100)
    fields = {"uncounted": True, "max_tokens": 50}
    assert [(await ask(server.http, key, **fields)).status_code for _ in range(3)] == [
        200,
        200,
        429,
    ]


async def test_a_request_holds_its_estimate_until_its_client_leaves(server, tmp_path):
    key = await create(server.http, tpm=100)
    held = asyncio.create_task(ask(server.http, key, max_tokens=100, hold=str(tmp_path / "never")))
    await server.until("base", in_flight=1)
    assert "for its unfinished requests" in (await ask(server.http, key)).text
    held.cancel()

    async def is_admitted():
        return (await ask(server.http, key)).is_success

    await eventually(is_admitted)


async def test_gateways_share_a_limit_and_no_request_calls_the_controller(server):
    name = "shared"
    key = await create(server.http, name, rpm=2, tpm=10**6)
    assert [(await ask(server.http, key)).status_code for _ in range(2)] == [200, 200]

    async def is_shared():
        shared = await server.controller.routing.share_key_usage(secrets.token_hex(), KeyUsage())
        return sum(usage.requests.get(name, 0) for usage in shared) == 2

    await eventually(is_shared)
    busy = await create(server.http, models=["base"], rpm=1000, tpm=10**6)
    link = Link(server.controller)
    async with gateway(link) as http:

        async def has_asked_twice():
            return link.calls.count("share_key_usage") >= 2

        await eventually(has_asked_twice)
        link.cut()
        assert (await ask(http, key)).status_code == 429
        assert {(await ask(http, busy)).status_code for _ in range(20)} == {200}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, "missing required field `name`"),
        ({"name": ""}, "1 to 64 printable characters"),
        ({"name": "a\nb"}, "1 to 64 printable characters"),
        ({"name": "a" * 10**5}, "1 to 64 printable characters"),
        ({"name": "FMA_API_KEY"}, "the server's own credential"),
        ({"name": "a", "models": []}, "is empty"),
        ({"name": "a", "models": "base"}, "$.models"),
        ({"name": "a", "model": ["base"]}, "unknown field `model`"),
        ({"name": "a", "rpm": 0}, "`rpm` should be from 1"),
        ({"name": "a", "tpm": 1.5}, "$.tpm"),
        ({"name": "a", "admin": True, "rpm": 1}, "cannot have limits"),
    ],
)
async def test_bad_settings_are_refused(server, body, expected):
    response = await server.http.post("/fma/v1/keys", json=body, headers=ADMIN)
    assert response.status_code == 400
    assert expected in response.json()["error"]["message"]
    assert len(response.text) < 500


async def test_of_two_keys_of_one_name_at_once_only_one_is_created(server):
    posts = [server.http.post("/fma/v1/keys", json={"name": "one"}, headers=ADMIN) for _ in "ab"]
    assert sorted(response.status_code for response in await asyncio.gather(*posts)) == [200, 409]


async def test_the_python_client_takes_any_printable_name(server):
    name = "équipe/<b>'1' & \"2\" [red] 日本"

    def use_client():
        with Client(str(server.http.base_url), TOKEN) as client:
            new = client.create_key(name, models=["base", "bsae"], rpm=5)
            assert "'bsae'" in new.notes[-1]
            [listed] = [key for key in client.list_keys() if key.name == name]
            assert (listed.models, listed.rpm, listed.tpm) == (["base", "bsae"], 5, None)
            client.revoke_key(name)
            with pytest.raises(FmaError, match="There is no key") as raised:
                client.revoke_key(name)
            assert raised.value.code == "key_not_found"
            return new.key

    assert await status_of(server.http, {"x-api-key": await asyncio.to_thread(use_client)}) == 401
