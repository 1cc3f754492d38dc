"""Replicas that prefill and replicas that decode, in one process, over the real connector."""

import asyncio
import contextlib
import functools
import json

import pytest
from starlette.testclient import TestClient

from compiled_llm import AsyncEngineArgs
from compiled_llm.api import startup
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.server import ServerConfig
from compiled_llm.replicas import link, split
from compiled_llm.replicas.pool import Pool
from compiled_llm.server.access import Access
from compiled_llm.server.app import create_app
from tests.support.fake_engines import metric
from tests.support.fake_hosts import Handle
from tests.support.scripted_cli import scripted_runner
from tests.support.servers import eventually, user
from tests.support.tiers import TieredRunner

PATH = "/v1/completions"
BODY = {"prompt": "a" * 100, "max_tokens": 6, "seed": 1, "ignore_eos": True}


@pytest.fixture
def serve(tiny_llama, monkeypatch):
    monkeypatch.setattr(
        startup, "start_runner", lambda config: TieredRunner.over(scripted_runner(config), config)
    )
    monkeypatch.setattr(link, "_RECONNECT_SECONDS", 0.01)

    def start(size, num_prefill, keys=(), **options):
        options |= {"optimization_level": 0, "max_num_seqs": 4}
        sizes = {"data_parallel_size": size, "num_prefill_replicas": num_prefill}
        config = AsyncEngineArgs(tiny_llama, **options, **sizes).build(EngineConfig)
        roles = split.assign_roles(config)
        handles = [Handle(AsyncEngineArgs(tiny_llama, **options | role)) for role in roles]
        stack.callback(lambda: [handle.service.shutdown() for handle in handles])
        pool = Pool(handles, handles[0].service.offer, num_prefill, split.passes_addresses(config))
        client = stack.enter_context(
            TestClient(create_app(pool, Access(keys) if keys else None, ServerConfig()))
        )
        client.portal.call(pool.start)
        stack.callback(client.portal.call, pool.shutdown)
        client.handles, client.pool = handles, pool
        return client

    with contextlib.ExitStack() as stack:
        yield start


def ask(client, body=BODY, **options):
    reply = client.post(PATH, json=body, **options).json()
    return [each["text"] for each in reply["choices"]], reply["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


def generated(client):
    return [metric(handle.service._llm, "generation_tokens").value for handle in client.handles]


@pytest.mark.parametrize("on_files", [False, True])
def test_the_tokens_are_one_engines_and_each_replica_does_its_own_part(serve, tmp_path, on_files):
    extra = {"shared_storage_path": str(tmp_path)}
    files = {
        "kv_connector": "SharedStorageConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }
    one, client = serve(1, 0), serve(3, 2, kv_transfer_config=files if on_files else None)
    for body, cached in (
        (BODY, 96),
        (BODY | {"prompt": ["b" * 70, "c" * 40], "n": 2}, 64 + 32),
        (BODY | {"prompt": "d" * 100, "prompt_logprobs": 1}, 0),
        (BODY | {"prompt": "short", "kv_transfer_params": {"do_remote_decode": True}}, 0),
    ):
        assert ask(client, body) == (ask(one, body)[0], cached)
    assert generated(client) == [1, 2, *generated(one)]
    chat = {"messages": user("e" * 100), "max_tokens": 2}
    line = client.portal.call(client.pool.answer, "/v1/chat/completions", chat)
    assert line["usage"]["prompt_tokens_details"]["cached_tokens"] >= 96
    assert client.post(PATH, json=BODY | {"temperature": -1}).status_code == 400


@pytest.mark.parametrize("fault", ["dies", "hangs"])
@pytest.mark.parametrize("num_prefill", [1, 2])
def test_a_prompt_moves_on_from_a_prefill_replica_that_fails(serve, monkeypatch, caplog, fault, num_prefill):
    client = serve(num_prefill + 1, num_prefill)
    handle = client.handles[0]
    if fault == "dies":
        handle.may_start = False
        handle.service._llm._engine.runner.logits_after = None
    else:
        monkeypatch.setattr(split, "_PING_SECONDS", 0.01)
        monkeypatch.setattr(split, "_SILENT_SECONDS", 2)
        handle.command.remote = lambda *_: asyncio.Event().wait()
    assert ask(client) == (ask(serve(1, 0))[0], 96 if num_prefill == 2 else 0)
    assert ("No prefill replica answers" in caplog.text) == (num_prefill == 1)
    assert client.get("/health").status_code == 200
    if fault == "dies":
        handle.may_start = True
        eventually(lambda: client.pool._links[0].alive)
        assert [ask(client, BODY | {"prompt": letter * 100})[1] for letter in "bc"] == [96, 96]
        assert generated(client)[0]


def test_prefill_replicas_that_fall_silent_together_cost_one_wait_and_return_when_they_answer(
    serve, monkeypatch
):
    client, gate = serve(3, 2), asyncio.Event()
    monkeypatch.setattr(split, "_PING_SECONDS", 0.01)
    monkeypatch.setattr(split, "_SILENT_SECONDS", 0.1)

    async def held(host, *arguments):
        await gate.wait()
        await host.command(*arguments)

    for handle in client.handles[:2]:
        handle.command.remote = functools.partial(held, handle.host)
    assert [ask(client, BODY | {"prompt": letter * 100})[1] for letter in "ab"] == [0, 0]
    assert client.pool._prefillers.retries == 1
    monkeypatch.setattr(split, "_PING_SECONDS", 60)
    client.portal.call(gate.set)
    eventually(lambda: not client.pool._prefillers._pings)
    assert ask(client, BODY | {"prompt": "c" * 100})[1] == 96


def test_a_request_that_is_cancelled_leaves_the_prefill_replica(serve):
    client = serve(2, 1)
    llm, sent = client.handles[0].service._llm, []
    llm._engine.step = lambda: None
    call = client.portal.start_task_soon(client.pool.respond, PATH, json.dumps(BODY).encode(), sent.append)
    eventually(lambda: llm._engine.has_requests)
    call.cancel()
    eventually(lambda: not llm._engine.has_requests)
    assert not sent and generated(client) == [0, 0]


def test_stored_blocks_belong_to_a_key_and_not_to_its_place_in_the_list(serve, tmp_path):
    def cached(client, key):
        return ask(client, headers={"x-api-key": key})[1]

    first = serve(1, 0, ["a", "b"], kv_offloading_dir=tmp_path)
    assert cached(first, "a") == 0
    first.handles[0].service.shutdown()
    second = serve(1, 0, ["c", "a"], kv_offloading_dir=tmp_path)
    assert (cached(second, "c"), cached(second, "a")) == (0, 96)


def test_replicas_that_would_share_a_port_are_refused(serve):
    with pytest.raises(ValueError, match="num_prefill_replicas"):
        serve(2, 0, kv_transfer_config={"kv_connector": "ZmqConnector", "kv_role": "kv_both"})
    events = {"enable_kv_cache_events": True, "replay_endpoint": "tcp://127.0.0.1:5558"}
    with pytest.raises(ValueError, match="at least 2 apart; got 5557 and 5558"):
        serve(2, 0, kv_events_config=events)
