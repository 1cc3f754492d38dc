"""The scheduler, the block manager and the mover together, over a model that checks every block it reads."""

import functools
import itertools
import random
import threading
import time

import numpy as np
import pytest

from kv.events import block_hash
from model_executor.transfer import mover, tier, zeromq
from tests.compiled_llm.engine import test_interrupts
from tests.support.fake_engines import VOCAB, greedy, is_idle, metric, reference, tokens_of
from tests.support.tiers import SCRIPTED, rebuild, replay, settle

PROMPT = list(range(50))


def run(llm, prompts, count=3, **extras):
    """Checks the tokens, and returns how many of each prompt were cached."""
    outputs = llm.generate([{"prompt_token_ids": each, **extras} for each in prompts], greedy(count))
    assert tokens_of(outputs) == [reference(each, count) for each in prompts]
    return [output.num_cached_tokens for output in outputs]


def connector_of(llm):
    return llm.engine.runner.mover.tiers[-1].connector


def cached_blocks(llm):
    blocks, found = llm.engine._scheduler.blocks, {}
    for pool in blocks.pools:
        for entry in pool.prefix_cache._block_of:
            group, key = entry if pool.size.block_size else (len(blocks._groups), entry)
            parent = int.from_bytes(key.parent[:8]) if len(key.parent) == 16 else None
            found["GPU", group, block_hash(key)] = np.frombuffer(key.tokens, np.uint32).tolist(), parent
    return found


def test_a_prompt_and_its_reply_outlive_the_engine(start, kind, tmp_path):
    with start(kind, kv_offloading_dir=tmp_path) as llm:
        assert run(llm, [PROMPT], 20) == [0]
    llm = start(kind, kv_offloading_dir=tmp_path)
    assert run(llm, [PROMPT] * 3) == [48] * 3
    assert metric(llm, "external_prefix_cache_hits").value == 48  # They share one load.
    assert run(llm, [[*PROMPT, *reference(PROMPT, 20), 7]]) == [64 if kind == "recurrent" else 68]
    assert run(llm, [PROMPT], cache_salt="another") == [0]
    assert is_idle(llm)


def test_only_the_blocks_in_a_window_are_loaded(start, tmp_path):
    with start("only windows", kv_offloading_dir=tmp_path) as llm:
        run(llm, [PROMPT])
    llm = start("only windows", kv_offloading_dir=tmp_path)
    assert run(llm, [PROMPT], 1) == [48] and len(cached_blocks(llm)) == 2


def test_host_memory_keeps_what_the_pool_evicts_until_a_reset(start, kind):
    llm = start(kind, kv_offloading_size=0.01)
    prompts = [[first, *PROMPT] for first in range(12)]
    for expected in (0, 48):
        assert [run(llm, [prompt])[0] for prompt in prompts] == [expected] * 12
        settle(llm)
    assert metric(llm, "external_prefix_cache_hits").value > 6 * 48
    assert llm.reset_prefix_cache() and run(llm, prompts[:1]) == [0]


def test_stores_from_before_a_reset_do_not_fill_host_memory_again(start):
    llm, gate = start(kv_offloading_size=0.01), threading.Event()
    llm.engine.runner.mover._storing.submit(gate.wait)
    try:
        run(llm, [PROMPT])
        assert llm.reset_prefix_cache() and run(llm, [[1]]) == [0]
    finally:
        gate.set()
    settle(llm)
    assert run(llm, [PROMPT]) == [0]


@pytest.mark.parametrize("overlaps", [False, True])
def test_any_timing_and_any_failure_give_the_right_tokens_and_events(start, kind, overlaps, tmp_path):
    rng, delays, endpoint = random.Random(0), random.Random(1), f"ipc://{tmp_path}/replay"
    events = {
        "enable_kv_cache_events": True,
        "endpoint": f"ipc://{tmp_path}/pub",
        "replay_endpoint": endpoint,
    }
    llm = start(kind, overlaps, kv_transfer_config=SCRIPTED, kv_offloading_size=2e-4, kv_events_config=events)

    def hook(name):
        time.sleep(delays.choice([0, 0, 0.001, 0.004]))
        if delays.random() < 0.05:
            raise OSError("it is out of order")

    connector_of(llm).hook = hook
    stems = [rng.choices(range(VOCAB), k=60) for _ in range(5)]
    for _ in range(12):
        prompts = [[*rng.choice(stems)[: rng.choice([3, 18, 35, 60])], rng.randrange(3)] for _ in range(5)]
        stream = llm.stream([{"prompt_token_ids": each} for each in [[1], *stems]], greedy(30))
        next(stream)
        stream.close()  # which aborts some in the middle of a load
        run(llm, prompts, rng.randrange(1, 14))
        if rng.random() < 0.2:
            llm.reset_prefix_cache()
        seen = rebuild(replay(endpoint).values())
        assert {key: value for key, value in seen.items() if key[0] == "GPU"} == cached_blocks(llm)
    assert metric(llm, "external_prefix_cache_hits").value > 0 and is_idle(llm)
    settle(llm)
    llm.engine._links.publish()
    on_host = {key[1:] for key in rebuild(replay(endpoint).values()) if key[0] == "CPU"}
    names = llm.engine.runner.mover._host._records
    assert on_host == {(int.from_bytes(name[24:26]), int.from_bytes(name[16:24])) for name in names} != set()


@pytest.mark.parametrize("has_room", [True, False])
def test_steps_go_on_while_a_store_waits_and_its_blocks_are_reused(start, monkeypatch, caplog, has_room):
    if not has_room:
        monkeypatch.setattr(mover, "_MOST_WAITING_BYTES", 0)
    llm, gate = start(kv_transfer_config=SCRIPTED), threading.Event()
    connector_of(llm).hook = lambda name: name == "store" and gate.wait()
    prompts = [[first, *PROMPT] for first in range(6)]
    run(llm, prompts)
    gate.set()
    settle(llm)
    llm.reset_prefix_cache()
    assert (run(llm, prompts) == [48] * 6) == has_room
    assert ("some are left out" in caplog.text) != has_room


def test_steps_go_on_while_a_load_waits(start):
    llm, gate = start(kv_transfer_config=SCRIPTED), threading.Event()
    run(llm, [PROMPT], 1)
    llm.reset_prefix_cache()
    connector_of(llm).hook = lambda name: name == "load" and gate.wait()
    stream = llm.stream([{"prompt_token_ids": each} for each in (PROMPT, [9])], greedy(20))
    assert {next(stream).prompt_index for _ in range(20)} == {1}
    gate.set()
    assert {output.num_cached_tokens for output in stream} == {48}


def test_cached_blocks_that_are_evicted_during_a_lookup_are_loaded_too(start):
    llm, gate = start(kv_transfer_config=SCRIPTED), threading.Event()
    run(llm, [PROMPT], 1)
    settle(llm)
    llm.reset_prefix_cache()
    assert run(llm, [PROMPT[:13]], 1) == [12]
    connector_of(llm).hook = lambda name: name == "contains" and gate.wait()
    count = 118  # which fills the pool
    queries = metric(llm, "external_prefix_cache_queries").value
    stream = llm.stream([{"prompt_token_ids": each} for each in (PROMPT, [9])], [greedy(1), greedy(count)])
    try:
        assert {next(stream).prompt_index for _ in range(count)} == {1}
    finally:
        gate.set()
    assert [output.num_cached_tokens for output in stream] == [48]
    assert metric(llm, "external_prefix_cache_queries").value == queries + 48


@pytest.mark.parametrize("method", ["contains", "load"])
def test_a_connector_that_hangs_costs_a_warning(start, monkeypatch, caplog, method):
    llm, gate = start(kv_transfer_config=SCRIPTED), threading.Event()
    run(llm, [PROMPT], 1)
    llm.reset_prefix_cache()
    monkeypatch.setattr(tier, "_STUCK_SECONDS", 0.05)
    connector_of(llm).hook = lambda name: name == method and gate.wait()
    try:
        assert run(llm, [PROMPT]) == [0] and "ScriptedConnector does not answer" in caplog.text
        run(llm, [[first, *PROMPT] for first in range(3)])
    finally:
        gate.set()  # The late load must not write to blocks that others now hold.
    monkeypatch.setattr(tier, "_STUCK_SECONDS", 60)
    llm.engine.runner.mover._loading.submit(int).result()
    assert run(llm, [[2, *PROMPT]]) == [48]


@pytest.mark.slow
def test_ctrl_c_on_any_line_stores_no_wrong_block(start, monkeypatch):
    monkeypatch.setattr(
        test_interrupts, "TRACED", ("kv.", "model_executor.transfer", "compiled_llm.engine.cache")
    )
    llm = start(kv_transfer_config=SCRIPTED)
    for line in itertools.count():
        old, new = ([line % 200, line // 200, first, *PROMPT] for first in range(2))
        run(llm, [old], 1)
        llm.reset_prefix_cache()
        both = functools.partial(llm.generate, [{"prompt_token_ids": each} for each in (old, new)], greedy(2))
        _, num_lines = test_interrupts.interrupted(both, line, 1)
        run(llm, [new, old])
        if line > num_lines + 50:
            break
    assert line > 400 and is_idle(llm)


def test_blocks_that_gave_broken_logits_are_taken_out_of_the_tiers(start, tmp_path):
    with start(kv_offloading_dir=tmp_path) as llm:
        run(llm, [PROMPT])
        llm.engine.runner.logits_after = lambda _: np.full(VOCAB, np.nan, np.float32)
        assert llm.generate({"prompt_token_ids": PROMPT}, greedy())[0].outputs[0].finish_reason == "error"
    assert run(start(kv_offloading_dir=tmp_path), [PROMPT]) == [0]


def test_a_prefix_that_is_only_ever_hit_in_the_pool_stays_in_the_folder(start, tmp_path):
    options = {"kv_offloading_dir": tmp_path, "kv_offloading_dir_size": 24 * 4096 / 2**30}
    with start(**options) as llm:
        for ending in range(20):
            run(llm, [PROMPT[:32] + [ending] * 9])
            settle(llm)
    assert run(start(**options), [PROMPT]) == [32]


def zmq_config(role, **more):
    extra = {"secret": "what both engines know"} | more
    return {"kv_connector": "ZmqConnector", "kv_role": role, "kv_port": 0, "kv_connector_extra_config": extra}


@pytest.mark.parametrize("connector", ["ZmqConnector", "SharedStorageConnector"])
def test_a_consumer_goes_on_from_a_producers_blocks(start, kind, connector, tmp_path):
    def config(role, **more):
        on_files = {
            "kv_connector": connector,
            "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
        }
        return zmq_config(role, **more) | ({} if connector == "ZmqConnector" else on_files)

    producer = start(kind, kv_transfer_config=config("kv_producer"))
    producers = [getattr(connector_of(producer), "address", None)]
    consumer = start(kind, kv_transfer_config=config("kv_consumer", producers=producers))
    run(producer, [PROMPT], 1)
    assert run(consumer, [PROMPT, PROMPT[::-1]], 9) == [48, 0]
    # The one loads nothing, and the other stores nothing.
    settle(consumer)
    for llm, prompt in ((producer, PROMPT), (consumer, PROMPT[::-1])):
        assert llm.reset_prefix_cache() and run(llm, [prompt]) == [0]


def test_a_consumer_takes_no_block_from_a_producer_without_its_secret(start):
    stranger = start(kv_transfer_config=zmq_config("kv_producer", secret="x" * 16))
    consumer = start(kv_transfer_config=zmq_config("kv_consumer", producers=[connector_of(stranger).address]))
    connector_of(stranger)._hidden = connector_of(consumer)._hidden  # so that it has sound answers
    run(stranger, [PROMPT], 1)
    assert run(consumer, [PROMPT]) == [0]


def test_a_producer_serves_only_those_with_its_secret_and_may_die(start, caplog, monkeypatch):
    producer = start(kv_transfer_config=zmq_config("kv_producer"))
    producers = [connector_of(producer).address]
    assert producers[0].startswith("127.0.0.1:")
    run(producer, [PROMPT], 1)
    other = start(kv_transfer_config=zmq_config("kv_consumer", producers=producers, secret="x" * 16))
    assert run(other, [PROMPT]) == [0] and "does not answer" not in caplog.text
    assert "has another secret" in caplog.text
    producer.close()
    monkeypatch.setattr(zeromq, "_CONNECT_MS", 10)
    assert run(start(kv_transfer_config=zmq_config("kv_consumer", producers=producers)), [PROMPT]) == [0]
    assert "does not answer" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "prefix cache, which is off"),
        ({"kv_offloading_size": -1}, "kv_offloading_size must be from 0"),
        ({"kv_offloading_size": float("nan")}, "kv_offloading_size must be"),
        ({"kv_offloading_dir": __file__}, "cannot keep blocks"),
        ({"kv_offloading_backend": "lmcache"}, "set it to 'native'"),
        ({"kv_transfer_config": {"kv_connector": "ZmqConnector"}}, "needs a kv_connector, and a kv_role"),
        ({"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}}, "must be one of"),
        ({"kv_transfer_config": SCRIPTED | {"kv_connector": "Batch"}}, "no subclass"),
        ({"kv_transfer_config": SCRIPTED | {"kv_connector": "Absent"}}, "cannot import"),
        (
            {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
            "shared_storage",
        ),
        ({"kv_transfer_config": zmq_config("kv_both", secret="short")}, "needs a secret"),
        ({"kv_transfer_config": zmq_config("kv_both", producer=[])}, "no setting 'producer'"),
        ({"kv_transfer_config": zmq_config("kv_both", producers=["127.0.0.1"])}, "as HOST:PORT"),
        ({"kv_events_config": {"endpoint": "5557"}}, "endpoint must be tcp"),
        ({"num_prefill_replicas": 1}, "no replica to decode"),
    ],
)
def test_refusals(start, options, message):
    with pytest.raises(ValueError, match=message):
        start(**options)


def test_a_connectors_settings_are_not_logged(start):
    llm = start(kv_transfer_config=zmq_config("kv_consumer"))
    assert "both engines know" not in f"{llm.config.to_dict()} {llm.config} {llm._args}"
