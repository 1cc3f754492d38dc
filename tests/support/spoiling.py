"""Destroys the contents of every block and slot as soon as nobody has a right to them."""

import contextlib
from unittest import mock

import torch

from kv.block_pool import BlockPool
from model_executor.layers.context import state_layout
from tests.support.engines import runner_of


@contextlib.contextmanager
def spoiling(spoil):
    """Calls spoil(pool, block_id) for a block that is released and not cached, or is evicted."""
    allocate, release = BlockPool.allocate, BlockPool.release

    def allocate_spoilt(pool):
        spoil(pool, block_id := allocate(pool))
        return block_id

    def release_and_spoil(pool, block_id):
        release(pool, block_id)
        if not pool.ref_count(block_id) and block_id not in pool.prefix_cache:
            spoil(pool, block_id)

    with mock.patch.multiple(BlockPool, allocate=allocate_spoilt, release=release_and_spoil):
        yield


def nan_in_released(llm):
    runner = getattr(runner_of(llm), "target", runner_of(llm))
    homes = [pool for _, pool in state_layout(runner.model).tensors]

    def spoil(pool, block_id):
        for tensor, home in zip(runner.caches, homes, strict=True):
            if runner.pools[home] is pool.size:
                tensor[block_id] = torch.nan

    return spoiling(spoil)
