import asyncio

import pytest
from starlette.testclient import TestClient

from compiled_llm import AsyncEngineArgs
from compiled_llm.config.parser import Parser, add_engine_arguments, read_engine_arguments
from compiled_llm.config.server import ServerConfig
from compiled_llm.server import launch
from compiled_llm.server.access import Access
from compiled_llm.server.app import create_app
from compiled_llm.server.service import EngineService
from tests.support.servers import user

PATH, BODY = "/v1/completions", {"prompt": "a", "max_tokens": 1}
OURS = "https://app.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


@pytest.fixture
def connect(frontend):
    def client(keys=(), origins=(), loopback_host="127.0.0.1"):
        app = create_app(frontend, Access(keys, origins, loopback_host), ServerConfig(max_queued_requests=0))
        return TestClient(app, "http://127.0.0.1:8000")

    return client


def options_from(*flags):
    parser = Parser()
    add_engine_arguments(parser, AsyncEngineArgs)
    return read_engine_arguments(parser.parse_strictly(flags), AsyncEngineArgs).build(ServerConfig)


def test_without_a_key_only_pages_on_loopback_or_allowed_ones_are_answered(connect):
    answered = [
        OURS,
        "HTTPS://App.Example:443",
        "http://localhost:3000",
        "http://127.8.0.1",
        "http://[::1]:1",
    ]
    answered += ["http://[::ffff:7f00:1]", "http://app.localhost"]
    refused = ["null", "", "*", "localhost", "http://page.example", "http://app.example", f"{OURS}:8443"]
    refused += ["http://localhost.example", "http://notlocalhost", "http://127.0.0.1.example", f"{OURS}.org"]
    refused += ["http://localhost@page.example", "http://page.example/.localhost", "http://[::2]", "http://["]
    with connect(origins=[OURS], loopback_host=None) as client:
        replies = {
            each: client.post(PATH, json=BODY, headers={"Origin": each}) for each in answered + refused
        }
    statuses = {origin: reply.status_code for origin, reply in replies.items()}
    assert statuses == dict.fromkeys(answered, 200) | dict.fromkeys(refused, 403)
    error = replies["null"].json()["error"]
    assert (error["code"], error["type"]) == (403, "PermissionDeniedError")
    assert "--allowed-origins" in error["message"]


def test_a_page_that_points_its_name_at_loopback_reads_nothing(connect):
    def status(host, path="/v1/models", **access):
        return connect(**access).get(path, headers={"Host": host}).status_code

    foreign = "page.example:8000"
    assert [status(host) for host in (foreign, "localhost.example", "a$b.example")] == [403] * 3
    assert [status(host) for host in ("LOCALHOST:1", "[::1]:1", "0.0.0.0", "host.docker.internal")] == [
        200
    ] * 4
    same_origin = {"Host": foreign, "Origin": f"http://{foreign}"}
    assert connect().post(PATH, json=BODY, headers=same_origin).status_code == 403
    # Proxies, and the names of containers.
    assert connect().post(PATH, json=BODY, headers={"Host": foreign}).status_code == 200
    assert status(foreign, "/health") == 200
    assert status(foreign, origins=["https://page.example"]) == 200
    assert status(foreign, loopback_host="page.example") == status(foreign, loopback_host=None) == 200


@pytest.mark.parametrize(("keys", "status"), [([], 200), (["key"], 401)])
@pytest.mark.parametrize(("allowed", "origin"), [(OURS, OURS), ("*", OURS), ("null", "null")])
def test_allowed_origins_turn_cors_on(connect, keys, status, allowed, origin):
    client = connect(keys, [allowed])
    preflight = client.options(PATH, headers={"Origin": origin} | PREFLIGHT)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (
        200,
        "authorization",
    )
    reply = client.post(PATH, json=BODY, headers={"Origin": origin})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, allowed)


def test_a_key_is_enough_but_gives_no_cors(connect):
    headers = {"Origin": "http://page.example", "Host": "page.example", "Authorization": "Bearer key"}
    for origins in ([], [OURS]):
        reply = connect(["key"], origins).get("/v1/models", headers=headers)
        assert reply.status_code == 200 and "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("host", "address", "loopback_host"),
    [("MyBox", "127.0.1.1", "mybox"), ("::1", "::1", "::1"), ("0.0.0.0", "0.0.0.0", None)],
)
def test_the_bound_address_decides_whether_hosts_are_checked(host, address, loopback_host):
    options = ServerConfig(host, api_key=["a", "b"], allowed_origins=OURS)
    assert launch.access_of(options, address) == Access(["a", "b"], [OURS], loopback_host)


def test_origins_are_read_as_browsers_write_them():
    flags = [
        "--allowed-origins",
        '["HTTPS://App.Example:443/", "null"]',
        "--allowed-origins",
        "http://[::2]:81",
    ]
    assert options_from(*flags, "model").allowed_origins == [OURS, "null", "http://[::2]:81"]
    for wrong in ("app.example", f"{OURS}/chat", "https://*.example", "[1]", "[", 1):
        with pytest.raises(ValueError, match="allowed_origins"):
            ServerConfig(allowed_origins=wrong)


@pytest.mark.parametrize("key", ["a,b", '["a", "b"]', "[a", "a b"])
def test_one_key_may_hold_any_character(key, monkeypatch, tmp_path):
    (path := tmp_path / "server.yaml").write_text(f"api-key: '{key}'")
    for flags in (["--api-key", key, "model"], ["model", "--config", str(path)]):
        assert options_from(*flags).api_keys() == [key]
    assert ServerConfig(api_key=key).api_keys() == [key]
    monkeypatch.setenv("COMPILED_LLM_API_KEY", key)
    assert ServerConfig().api_keys() == [key]


def test_several_keys(monkeypatch, tmp_path):
    (path := tmp_path / "server.yaml").write_text("api-key: [007, k2]")
    for flags in ("--api-key 007 k2", "--api-key 007 --api-key k2", f"--config {path}"):
        assert options_from("model", *flags.split()).api_keys() == ["007", "k2"]
    monkeypatch.setenv("COMPILED_LLM_API_KEY", "007\r\n\nk2\n")
    assert ServerConfig().api_keys() == ["007", "k2"]
    assert "k2" not in repr([ServerConfig(api_key=["007", "k2"]), AsyncEngineArgs(api_key=["007", "k2"])])
    for wrong in ([], ["k2", " "], ["k2", None]):
        with pytest.raises(ValueError, match="api_key") as refusal:
            ServerConfig(api_key=wrong)
        assert "k2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        (PATH, {"prompt": "a" * 40}),
        (PATH, {"prompt": "b" * 40, "add_special_tokens": False}),
        (PATH, {"prompt": [[9] * 40]}),
        ("/v1/chat/completions", {"messages": user("c" * 40)}),
    ],
)
def test_each_key_and_salt_has_its_own_prefix_cache(connect, path, prompt):
    def ask(key, salt):
        body = prompt | {"max_tokens": 1, "cache_salt": salt}
        return client.post(path, json=body, headers={"Authorization": f"Bearer {key}"})

    owners = [("a", None), ("b", None), ("a", "x"), ("b", "x"), ("a", "1:x"), ("a", "1:"), ("a", "None")]
    with connect(["a", "b"]) as client:
        hits = [
            ask(*each).json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for each in owners * 2
        ]
        assert hits == [False] * len(owners) + [True] * len(owners)
        assert ask("c", None).status_code == 401
        assert {ask("a", salt).json()["error"]["param"] for salt in ("", 1, "x" * 1025)} == {"cache_salt"}


def test_a_batch_line_takes_a_salt(frontend):
    def cached(salt):
        body = {"prompt": "d" * 40, "max_tokens": 1, "cache_salt": salt}
        reply = asyncio.run(EngineService(frontend).answer(PATH, body))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(salt) for salt in "xyx"] == [False, False, True]
