import re

import msgspec
import pytest
import zmq

from compiled_llm.config.kv_events import KVEventsConfig
from tests.support.fake_engines import greedy
from tests.support.servers import eventually
from tests.support.tiers import AllBlocksCleared, Batch, replay

ON = {"enable_kv_cache_events": True, "endpoint": "tcp://127.0.0.1:0", "replay_endpoint": "tcp://127.0.0.1:0"}


def generate(llm, prompt):
    llm.generate({"prompt_token_ids": prompt}, greedy(1))


def endpoints(caplog):
    return re.findall(r"KV events are \w+ at (\S+)\.", caplog.text)[-2:]


def test_a_subscriber_gets_vllms_frames_and_can_replay_what_it_missed(start, caplog):
    llm = start("windows", kv_events_config=ON | {"topic": "kv", "buffer_steps": 3, "data_parallel_rank": 2})
    published, replayed = endpoints(caplog)
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.rcvtimeo = 30_000
        socket.subscribe(b"kv")
        socket.connect(published)
        eventually(lambda: llm.reset_prefix_cache() and socket.poll(10))
        for prompt in (list(range(9)), list(range(13))):
            generate(llm, prompt)
        batches = {}
        while sum(not isinstance(batch.events[0], AllBlocksCleared) for batch in batches.values()) < 2:
            topic, number, payload = socket.recv_multipart()
            assert (topic, len(number)) == (b"kv", 8)
            batches[int.from_bytes(number)] = msgspec.msgpack.decode(payload, type=Batch)
    *_, first, second = batches.values()
    assert [
        (each.group_idx, each.kv_cache_spec_kind, each.kv_cache_spec_sliding_window) for each in first.events
    ] == [
        (0, "full_attention", None),
        (1, "sliding_window", 9),
        (2, "chunked_local_attention", None),
    ]
    head, tail = first.events[0], second.events[0]
    assert (head.parent_block_hash, head.token_ids, head.block_size) == (None, list(range(8)), 4)
    assert (tail.parent_block_hash, tail.token_ids) == (head.block_hashes[1], [8, 9, 10, 11])
    assert first.data_parallel_rank == 2
    last = max(batches)
    assert replay(replayed, last - 1, b"kv") == {last - 1: first, last: second}
    assert list(replay(replayed, 0, b"kv")) == [last - 2, last - 1, last]


def test_a_port_that_is_taken_is_refused_and_a_closed_engine_frees_its_own(start, caplog):
    llm = start(kv_events_config=ON)
    config = ON | {"endpoint": endpoints(caplog)[0]}
    with pytest.raises(ValueError, match="kv_events_config cannot use tcp://127"):
        start(kv_events_config=config)
    llm.close()
    generate(start(kv_events_config=config), [1])


def test_events_are_off_unless_asked_for_and_then_on_loopback(start):
    assert KVEventsConfig().endpoint == "tcp://127.0.0.1:5557"
    for config in (None, {"topic": "a"}, ON | {"publisher": "null"}):
        assert start(kv_events_config=config).engine._links is None


def test_events_that_cannot_come_are_warned_of(start, caplog):
    start(kv_events_config=ON)
    assert "kv_events_config" not in caplog.text
    start(kv_events_config={"topic": "a"})
    assert "unless its enable_kv_cache_events is true" in caplog.text
    start(kv_events_config=ON, enable_prefix_caching=False)
    assert "prefix cache, which is off" in caplog.text
