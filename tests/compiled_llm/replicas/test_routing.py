from collections import Counter

import pytest

from compiled_llm.replicas import routing
from compiled_llm.replicas.routing import Router, prefix_keys
from tests.support.servers import user

SYSTEM = [{"role": "system", "content": "Be brief. " * 30}]
FORMS = {
    "text": lambda text: {"prompt": text},
    "texts": lambda text: {"prompt": [text, "other"]},
    "ids": lambda text: {"prompt": list(text.encode())},
    "chat": lambda text: {"messages": SYSTEM + user(text)},
}


def serve(router, index, keys, hashes=None):
    """As a replica would, whose blocks have the chunks' keys as hashes."""
    with router.serving(index, keys) as learn:
        learn(hashes or keys)
        router.follow(index, [{"type": "BlockStored", "block_hashes": hashes or keys}])


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_prefix_returns_to_its_replica_even_if_that_is_a_little_busier(form):
    router = Router(3)
    for index, letter in enumerate("abc"):
        serve(router, index, prefix_keys(form(letter * 200)))
    for index, letter in ((2, "c"), (0, "a"), (1, "b"), (1, "b")):
        loads = {0: 0, 1: 0, 2: 0} | {index: 2}
        assert router.choose(prefix_keys(form(letter * 200 + " and so on" * 9)), loads) == index


def test_one_prefix_for_all_does_not_starve_a_replica():
    router, loads, keys = Router(3), Counter({0: 0, 1: 0, 2: 0}), prefix_keys({"prompt": "a" * 500})
    for _ in range(300):
        loads[index := router.choose(keys, loads)] += 1
        serve(router, index, keys)
    assert max(loads.values()) - min(loads.values()) <= 4


def test_idle_replicas_take_turns():
    router = Router(3)
    assert [router.choose([], {0: 0, 1: 0, 2: 0}) for _ in range(4)] == [0, 1, 2, 0]


def test_memory_is_bounded_and_ends_with_the_replica(monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED_CHUNKS", 2)
    router, busier = Router(2), {0: 1, 1: 0}
    serve(router, 0, [1, 2, 3])
    serve(router, 0, [4, 5, 6, 7])
    assert router.choose([1, 2, 3], busier) == 1
    assert router.choose([4, 5], busier) == 0
    router.forget(0)
    assert router.choose([4, 5], busier) == 1


@pytest.mark.parametrize("hashes", [[7], [7, 8, 9], list(range(20))])
def test_a_prefix_counts_while_it_is_open_or_any_group_holds_it(hashes):
    router, keys, busier = Router(2), [1, 2, 3], {0: 1, 1: 0}
    with router.serving(0, keys):
        assert router.choose(keys, busier) == 0
    assert router.choose(keys, busier) == 1
    for _ in range(2):
        serve(router, 0, keys, hashes)
    for expected in (0, 1):
        router.follow(0, [{"type": "BlockRemoved", "block_hashes": hashes}])
        assert router.choose(keys, busier) == expected


def test_adapters_share_no_prefix():
    first, second = (prefix_keys({"prompt": "a" * 200, "model": name}) for name in "xy")
    assert first and not set(first) & set(second)


def test_keys_and_salts_share_no_prefix():
    owners = [(0, None), (1, None), (0, "1"), (1, "1")]
    keys = [prefix_keys({"prompt": "a" * 64, "cache_salt": salt}, tenant)[0] for tenant, salt in owners]
    assert len(set(keys)) == len(owners)


@pytest.mark.parametrize("body", [{}, {"prompt": 7}, {"prompt": []}, {"prompt": {"a": 1}}, {"messages": 1}])
def test_a_malformed_body_has_no_keys(body):
    assert prefix_keys(body) == []


def test_half_a_character_has_keys():
    assert len(prefix_keys({"prompt": "\ud83d" * 64, "model": "\ud83d"})) == 1
