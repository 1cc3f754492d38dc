"""The pool and real hosts in one process, over scripted engines and a stand-in for Serve's handles."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from compiled_llm import AsyncEngineArgs, EngineDeadError
from compiled_llm.api import startup
from compiled_llm.replicas import link, pool
from compiled_llm.replicas.pool import Pool
from compiled_llm.server import transport
from compiled_llm.server.access import Access
from compiled_llm.server.app import create_app
from tests.support.fake_hosts import Handle
from tests.support.scripted_cli import scripted_runner
from tests.support.servers import eventually

PATH = "/v1/completions"
ENDLESS = {"prompt": "DAWDLE", "max_tokens": 370, "temperature": 0}


@pytest.fixture
def rig(tiny_llama, monkeypatch):
    monkeypatch.setattr(startup, "start_runner", scripted_runner)
    monkeypatch.setattr(link, "_RECONNECT_SECONDS", 0.01)
    handles = [Handle(AsyncEngineArgs(tiny_llama, optimization_level=0, max_num_seqs=4)) for _ in range(2)]
    replicas = Pool(handles, handles[0].service.offer)
    with TestClient(create_app(replicas, None, 0)) as client:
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


def test_a_shared_prefix_hits_the_cache(rig):
    def cached(prompt):
        usage = rig.client.post(PATH, json={"prompt": prompt, "max_tokens": 1}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(letter * 130) for letter in "ab"] == [0, 0]
    assert all(cached(letter * 130 + "!") for letter in "bbaab")


def test_each_key_has_its_own_cache_and_a_reply_may_come_in_parts(rig, monkeypatch):
    monkeypatch.setattr(transport, "_MESSAGE_BYTES", 1000)
    client = TestClient(create_app(rig.pool, Access(["a", "b", "c"]), 0))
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
def test_a_request_that_kills_replicas_is_given_up(rig, stream):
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
