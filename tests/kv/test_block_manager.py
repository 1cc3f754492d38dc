import collections
import itertools

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kv import prefix_cache
from kv.block_manager import BlockManager
from kv.specs import EVERY_TOKEN, PoolSize, Reach

BLOCK, NUM_BLOCKS = 2, 8


def run_through(manager, token_ids, salt=b"", written=None):
    """Admits, confirms and frees a sequence. Returns its count of cached tokens, and its blocks."""
    num_cached = manager.admit(0, token_ids, len(token_ids), salt)
    assert manager.grow(0, len(token_ids))
    if num_cached < len(token_ids):
        manager.slots(0, num_cached, len(token_ids))
    manager.confirm(0, token_ids, len(token_ids) if written is None else written)
    block_ids = [list(table) for table in manager.block_tables(0)]
    manager.free(0)
    return num_cached, block_ids


def test_a_hit_needs_the_same_prefix_and_salt():
    manager = BlockManager([PoolSize(100, BLOCK)])
    run_through(manager, [1, 2, 3, 4, 5])
    assert run_through(manager, [1, 2, 3, 4, 5])[0] == 4
    assert run_through(manager, [1, 2, 3, 9])[0] == 2
    assert run_through(manager, [3, 4])[0] == 0
    assert run_through(manager, [1, 2], salt=b"other")[0] == 0
    assert [run_through(manager, [1, 2], salt=None)[0] for _ in range(2)] == [0, 0]


def test_colliding_hashes_do_not_make_different_tokens_hit(monkeypatch):
    monkeypatch.setattr(prefix_cache.xxhash, "xxh3_128_digest", lambda data: b"same")
    manager = BlockManager([PoolSize(100, BLOCK)])
    run_through(manager, [1, 2, 3, 4])
    assert run_through(manager, [1, 2, 5, 6])[0] == 2


def test_only_written_blocks_are_cached():
    manager = BlockManager([PoolSize(100, BLOCK)])
    run_through(manager, [1, 2, 3, 4], written=3)
    assert run_through(manager, [1, 2, 3, 4])[0] == 2


def test_the_least_recently_used_tail_is_evicted_first():
    manager = BlockManager([PoolSize(4, BLOCK)])
    for token_ids in ([1, 1, 1, 1], [2, 2, 2, 2], [1, 1, 1, 1], [3, 3]):
        run_through(manager, token_ids)
    assert run_through(manager, [1, 1, 1, 1])[0] == 4
    assert run_through(manager, [2, 2, 2, 2])[0] == 2


def test_a_vast_pool_costs_nothing_and_reuses_unhashed_blocks_before_untouched_ones():
    manager = BlockManager([PoolSize(10**15, BLOCK)])
    assert run_through(manager, [1, 2, 3])[1] == [[0, 1]]
    assert run_through(manager, [4, 5, 6])[1] == [[1, 2]]


def test_a_hit_needs_only_the_last_blocks_of_a_window():
    manager, tokens = BlockManager([PoolSize(100, BLOCK), PoolSize(6, BLOCK, (Reach(3),))]), list(range(12))
    run_through(manager, tokens)
    run_through(manager, [7] * 6)  # evicts the first half of the window's blocks
    assert run_through(manager, [*tokens[:10], 0])[0] == 10
    assert run_through(manager, [*tokens[:4], 0])[0] == 0


@pytest.mark.parametrize("paged", [[PoolSize(100, 16)], []], ids=["hybrid", "recurrent"])
def test_a_hit_is_cut_back_to_a_snapshot_and_leaves_one_where_it_parts(paged):
    manager, first = BlockManager([*paged, PoolSize(8, None)]), list(range(70))
    run_through(manager, first)
    assert run_through(manager, first + [1] * 20)[0] == 64
    assert [run_through(manager, first[:40] + [other] * 30)[0] for other in (1, 2)] == [0, 32]


def test_decoding_keeps_only_its_last_snapshot():
    manager, tokens = BlockManager([PoolSize(100, BLOCK), PoolSize(20, None)]), list(range(21))
    manager.admit(0, tokens[:3], 2, b"")
    for start, end in itertools.pairwise([0, *range(3, 22)]):
        assert manager.grow(0, end)
        manager.slots(0, start, end)
        manager.confirm(0, tokens, end)
    manager.free(0)
    assert sum(slot in manager.pools[1].prefix_cache for slot in range(20)) == 2
    assert [run_through(manager, tokens[:length])[0] for length in (21, 19)] == [20, 2]


def test_withdrawing_takes_out_released_blocks_and_snapshots_too():
    manager, tokens = BlockManager([PoolSize(9, BLOCK, (Reach(2),)), PoolSize(4, None)]), list(range(9))
    manager.admit(0, tokens, 8, b"")
    manager.grow(0, 9)
    manager.slots(0, 0, 9)
    manager.confirm(0, tokens, 9)
    manager.withdraw(0)
    assert not any(block in pool.prefix_cache for pool in manager.pools for block in range(9))


def test_a_sequence_gets_blocks_in_every_table_or_in_none():
    manager = BlockManager([PoolSize(5, 2, (EVERY_TOKEN, Reach(8))), PoolSize(1, None)])
    assert manager.admit(0, [1, 2, 3], 2, b"") == 0
    assert manager.admit(1, [1], 0, b"") is None
    assert not manager.grow(0, 5)
    assert [pool.num_free for pool in manager.pools] == [1, 0]
    assert [list(table) for table in manager.block_tables(0)] == [[0, 1], [2, 3]]


class BlockMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.manager = BlockManager([PoolSize(NUM_BLOCKS, BLOCK)])
        self.ids = itertools.count()
        self.tokens, self.written = {}, {}
        # By (block, offset): all the tokens up to the one stored there.
        self.slots = {}

    def slot(self, sequence_id, position):
        return self.manager.block_tables(sequence_id)[0][position // BLOCK], position % BLOCK

    @rule(token_ids=st.lists(st.integers(0, 1), min_size=1, max_size=7))
    def admit(self, token_ids):
        sequence_id, free = next(self.ids), self.manager.pools[0].num_free
        num_cached = self.manager.admit(sequence_id, token_ids, len(token_ids) - 1, b"")
        if num_cached is None:
            assert self.manager.pools[0].num_free == free < len(token_ids) / BLOCK
        else:
            self.tokens[sequence_id], self.written[sequence_id] = token_ids, num_cached

    @precondition(lambda self: self.tokens)
    @rule(data=st.data(), count=st.integers(1, 7), token_id=st.integers(0, 1))
    def write(self, data, count, token_id):
        sequence_id = data.draw(st.sampled_from(sorted(self.tokens)))
        tokens, start = self.tokens[sequence_id], self.written[sequence_id]
        if start == len(tokens) and self.manager.grow(sequence_id, start + 1):
            tokens.append(token_id)
        self.written[sequence_id] = end = min(start + count, len(tokens))
        for position in range(start, end):
            slot = self.slot(sequence_id, position)
            assert self.manager.pools[0].ref_count(slot[0]) == 1
            self.slots[slot] = tokens[: position + 1]
        self.manager.confirm(sequence_id, tokens, end)

    @precondition(lambda self: self.tokens)
    @rule(data=st.data())
    def free(self, data):
        sequence_id = data.draw(st.sampled_from(sorted(self.tokens)))
        self.manager.free(sequence_id)
        del self.tokens[sequence_id]

    @invariant()
    def every_sequence_reads_its_own_tokens(self):
        for sequence_id, tokens in self.tokens.items():
            for position in range(self.written[sequence_id]):
                assert self.slots[self.slot(sequence_id, position)] == tokens[: position + 1]

    @invariant()
    def references_match_the_tables(self):
        held = collections.Counter(
            block for each in self.tokens for block in self.manager.block_tables(each)[0]
        )
        assert all(self.manager.pools[0].ref_count(block) == held[block] for block in range(NUM_BLOCKS))
        assert self.manager.pools[0].num_free == NUM_BLOCKS - len(held)

    def teardown(self):
        for sequence_id in self.tokens:
            self.manager.free(sequence_id)
        assert sorted(self.manager.pools[0].allocate() for _ in range(NUM_BLOCKS)) == list(range(NUM_BLOCKS))


def test_no_leak_no_double_free_and_no_write_to_a_shared_block():
    options = settings(max_examples=80, stateful_step_count=40, deadline=None, database=None)
    run_state_machine_as_test(seed(0)(BlockMachine), settings=options)
