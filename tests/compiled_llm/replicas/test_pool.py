"""The pool and real hosts in one process, over scripted engines and a stand-in for Serve's handles."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from compiled_llm import AsyncEngineArgs, EngineDeadError
from compiled_llm.api import startup
from compiled_llm.config.server import ServerConfig
from compiled_llm.engine.adapters import Adapters
from compiled_llm.replicas import link, pool
from compiled_llm.replicas.pool import Pool
from compiled_llm.server import transport
from compiled_llm.server.access import Access
from compiled_llm.server.app import create_app
from tests.support.fake_engines import metric
from tests.support.fake_hosts import Handle
from tests.support.scripted_cli import scripted_runner
from tests.support.servers import eventually, user

PATH = "/v1/completions"
ENDLESS = {"prompt": "DAWDLE", "max_tokens": 370, "temperature": 0}


@pytest.fixture
def rig(tiny_llama, monkeypatch):
    monkeypatch.setattr(startup, "start_runner", scripted_runner)
    monkeypatch.setattr(link, "_RECONNECT_SECONDS", 0.01)
    handles = [Handle(AsyncEngineArgs(tiny_llama, optimization_level=0, max_num_seqs=4)) for _ in range(2)]
    replicas = Pool(handles, handles[0].service.offer)
    with TestClient(create_app(replicas, None, ServerConfig(max_queued_requests=0))) as client:
        client.portal.call(replicas.start)

        def begin(body):
            """A request in the background, and the messages that it has sent."""
            sent = []

            async def send(message):
                sent.append(message)

            return client.portal.start_task_soon(
                replicas.respond, PATH, json.dumps(body).encode(), send
            ), sent

        yield SimpleNamespace(client=client, pool=replicas, handles=handles, begin=begin)
        client.portal.call(replicas.shutdown)
    for handle in handles:
        handle.service.shutdown()


def total(rig, name):
    lines = rig.client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"compiled_llm:{name}{{"))


def hold_steps_until_a_stream_has_begun(rig, monkeypatch):
    """If every replica dies before its headers are out, the answer is a plain 503."""
    begun, send = threading.Event(), pool._Relay.send

    async def noting_send(relay, message):
        await send(relay, message)
        begun.set()

    monkeypatch.setattr(pool._Relay, "send", noting_send)
    for handle in rig.handles:
        engine = handle.service._llm._engine
        engine.step = lambda step=engine.step: begun.wait(60) and step()


def test_a_shared_prefix_hits_the_cache(rig):
    def cached(prompt):
        usage = rig.client.post(PATH, json={"prompt": prompt, "max_tokens": 1}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(letter * 130) for letter in "ab"] == [0, 0]
    assert all(cached(letter * 130 + "!") for letter in "bbaab")


@pytest.mark.parametrize("loss", ["eviction", "reset"])
def test_a_replica_is_not_preferred_for_a_prefix_that_it_has_lost(rig, loss):
    def served_by():
        llms = [handle.service._llm for handle in rig.handles]
        before = metric(llms[1], "prompt_tokens").value
        assert rig.client.post(PATH, json={"prompt": "a" * 130, "max_tokens": 1}).is_success
        return llms[metric(llms[1], "prompt_tokens").value > before]

    llm = served_by()
    assert served_by() is llm
    if loss == "reset":
        rig.client.portal.call(llm.reset_prefix_cache)
    else:
        pool = llm._engine._scheduler.blocks.pools[0]
        llm._thread.call(
            lambda: [pool.release(each) for each in [pool.allocate() for _ in range(512)]]
        ).result()
        llm._thread.call(lambda: llm._engine.abort([])).result()
    eventually(lambda: not any(rig.pool._router._held))
    assert served_by() is not llm


def test_each_key_has_its_own_cache_and_a_reply_may_come_in_parts(rig, monkeypatch):
    monkeypatch.setattr(transport, "_MESSAGE_BYTES", 1000)
    client = TestClient(create_app(rig.pool, Access(["a", "b", "c"]), ServerConfig(max_queued_requests=0)))
    client.portal = rig.client.portal  # The pool's event loop.

    def cached(key, **fields):
        body = {"prompt": "x" * 130, "max_tokens": 1} | fields
        reply = client.post(PATH, json=body, headers={"Authorization": f"Bearer {key}"}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(key) for key in "abccba"] == [False] * 3 + [True] * 3
    assert not cached("a", prompt_logprobs=5, cache_salt="new")


def test_the_limit_counts_all_replicas_and_cancelling_aborts(rig):
    assert rig.pool.offer.max_num_seqs == 8
    requests = [rig.begin(ENDLESS | {"stream": number < 4})[0] for number in range(8)]
    eventually(lambda: total(rig, "num_requests_running") == 8)
    for request in requests:
        request.cancel()
    eventually(lambda: total(rig, "num_requests_running") == 0)
    assert total(rig, "generation_tokens_total") < 8 * 370


def test_the_tokens_of_a_step_share_a_message(rig):
    requests = [rig.begin(ENDLESS | {"stream": True, "max_tokens": 15}) for _ in range(8)]
    for request, sent in requests:
        request.result()
        assert b"".join(message.get("body", b"") for message in sent).count(b'"text":"z"') == 15
    assert sum(handle.messages for handle in rig.handles) < 8 * 15 / 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_kills_replicas_is_given_up(rig, monkeypatch, stream):
    if stream:
        hold_steps_until_a_stream_has_begun(rig, monkeypatch)
    response = rig.client.post(PATH, json={"prompt": "CRASH", "stream": stream})
    assert response.status_code == (200 if stream else 503)
    assert "3 replicas in turn died" in response.text
    assert total(rig, "replica_deaths_total") == 3
    assert rig.client.post(PATH, json={"prompt": "SAYok|"}).json()["choices"][0]["text"] == "ok"


def test_a_line_that_kills_replicas_stays_unanswered(rig):
    with pytest.raises(EngineDeadError, match="3 replicas"):
        rig.client.portal.call(rig.pool.answer, PATH, {"prompt": "CRASH"})
    refusal = rig.client.portal.call(rig.pool.answer, PATH, {"prompt": "a", "stream": True})
    assert (refusal.status, refusal.param) == (400, "stream")


def test_requests_wait_for_a_replacement_but_not_for_ever(rig, monkeypatch):
    monkeypatch.setattr(pool, "REPLACEMENT_SECONDS", 0.1)
    for handle in rig.handles:
        handle.may_start = False
    assert "no replica has been alive" in rig.client.post(PATH, json={"prompt": "CRASH"}).text
    assert rig.client.get("/health").status_code == 503
    assert total(rig, "replica_alive") == 0

    monkeypatch.setattr(pool, "REPLACEMENT_SECONDS", 60)
    request, sent = rig.begin({"prompt": "SAYback|"})
    rig.client.portal.call(asyncio.sleep, 0.05)
    assert not request.done()
    rig.handles[1].may_start = True
    request.result()
    assert json.loads(sent[1]["body"])["choices"][0]["text"] == "back"
    assert rig.client.get("/health").status_code == 200


def test_shutdown_ends_open_requests(rig):
    (streamed, sent), (whole, _) = (rig.begin(ENDLESS | {"stream": stream}) for stream in (True, False))
    eventually(lambda: len(sent) > 1)
    rig.client.portal.call(rig.pool.shutdown)
    streamed.result()
    assert b"shut down" in sent[-1]["body"] and sent[-1]["body"].endswith(b"[DONE]\n\n")
    with pytest.raises(EngineDeadError, match="shut down"):
        whole.result()


def test_bad_bodies_get_an_engines_refusals(rig):
    assert "not valid JSON" in rig.client.post(PATH, content=b"{").json()["error"]["message"]
    assert rig.client.post(PATH, json={"prompt": "a", "model": "other"}).status_code == 404
    assert (
        rig.client.post("/tokenize", json={"prompt": "abc", "add_special_tokens": False}).json()["count"] == 3
    )


def test_any_replica_continues_a_stored_response(rig):
    first = rig.client.post("/v1/responses", json={"input": "SAYa|"}).json()
    body = {"previous_response_id": first["id"], "input": "b", "max_output_tokens": 1}
    counts = {rig.client.post("/v1/responses", json=body).json()["usage"]["input_tokens"] for _ in range(2)}
    assert counts == {first["usage"]["total_tokens"] + len("_user\nb__assistant\n")}
    assert all(metric(handle.service._llm, "prompt_tokens").value for handle in rig.handles)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_a_stream_that_no_replica_survives_ends_in_its_apis_error(rig, monkeypatch, path):
    hold_steps_until_a_stream_has_begun(rig, monkeypatch)
    body = {"input": "CRASH"} if path == "/v1/responses" else {"messages": user("CRASH"), "max_tokens": 1}
    name, data = rig.client.post(path, json=body | {"stream": True}).text.strip().split("\n")
    assert (
        name == "event: error" and "3 replicas" in json.loads(data.removeprefix("data: "))["error"]["message"]
    )


def test_a_replacement_serves_only_once_it_has_repeated_the_operators_actions(rig, monkeypatch):
    refusing = []

    def hold(adapters, request):
        if request is not None and refusing:
            raise ValueError("its files are gone")

    monkeypatch.setattr(Adapters, "hold", hold)
    monkeypatch.setattr(pool, "_CATCH_UP_SECONDS", 0.01)
    client = TestClient(
        create_app(rig.pool, Access(["a"]), ServerConfig(enable_admin_routes=True)),
        headers={"x-api-key": "a"},
    )
    client.portal = rig.client.portal

    def statuses():
        return {client.post(PATH, json={"model": "sql", "prompt": "SAYa|"}).status_code for _ in range(4)}

    assert client.post("/v1/load_lora_adapter", json={"lora_name": "sql", "lora_path": "p"}).is_success
    assert statuses() == {200} and client.get("/v1/models/sql").is_success

    refusing.append(True)
    old = rig.handles[0].service
    old._llm._thread.failed, old._llm._thread.end = True, "it was told to fail"
    eventually(
        lambda: statuses() == {200} and rig.handles[0].service is not old and total(rig, "replica_alive") == 2
    )
    old.shutdown()
    new = rig.handles[0].service._llm
    assert statuses() == {200} and metric(new, "prompt_tokens").value == 0
    refusing.clear()
    eventually(lambda: statuses() == {200} and metric(new, "prompt_tokens").value)
    assert client.post("/v1/unload_lora_adapter", json={"lora_name": "sql"}).is_success and statuses() == {
        404
    }
