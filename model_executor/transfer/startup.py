"""Opens the tiers that a config names, and makes the mover for them."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterator, Sequence

from torch import Tensor

from kv.layout import StateLayout
from kv.specs import PoolSize
from model_executor.config import RunnerConfig
from model_executor.layers.context import BuildContext
from model_executor.models.base import CausalLM
from model_executor.transfer.blocks import DeviceBlocks, HostBlocks
from model_executor.transfer.connector import open_connector
from model_executor.transfer.fingerprint import Fingerprint
from model_executor.transfer.folder import FolderConnector
from model_executor.transfer.memory import MemoryConnector
from model_executor.transfer.mover import Mover
from model_executor.transfer.tier import Tier

logger = logging.getLogger(__name__)

_HOST = "kv_offloading_size"


@contextlib.contextmanager
def opening_tiers(config: RunnerConfig) -> Iterator[list[Tier]]:
    """The fastest first. They are closed only if the start fails."""
    cache, transfer, tiers = config.cache, config.kv_transfer, []
    shard = config.shard
    rank, ranks = shard.stage * shard.size + shard.rank, shard.size * max(len(shard.partition), 1)
    if cache.kv_offloading_size:
        tiers.append(Tier(_HOST, MemoryConnector(int(cache.kv_offloading_size * 2**30 / ranks), True)))
    if cache.kv_offloading_dir:
        folder = FolderConnector(cache.kv_offloading_dir, int(cache.kv_offloading_dir_size * 2**30))
        tiers.append(Tier("kv_offloading_dir", folder))
    if transfer and transfer.kv_connector:
        connector = open_connector(transfer, rank)
        tiers.append(Tier(transfer.kv_connector, connector, transfer.produces, transfer.consumes))
    try:
        yield tiers
    except BaseException:
        for tier in tiers:
            tier.connector.close()
        raise


def build_mover(
    tiers: list[Tier],
    model: CausalLM,
    context: BuildContext,
    config: RunnerConfig,
    layout: StateLayout,
    state: Sequence[Tensor],
    pools: Sequence[PoolSize],
) -> Mover:
    device = context.device
    blocks = HostBlocks(layout, state) if device.type == "cpu" else DeviceBlocks(layout, state, device)
    host = tiers[0].connector if tiers[0].name == _HOST else None
    assert isinstance(host, MemoryConnector | None)
    pool_bytes = sum(pool.num_blocks * size for pool, size in zip(pools, blocks.sizes, strict=True))
    if host and host.limit <= pool_bytes:
        logger.warning(
            "kv_offloading_size gives a rank %.2f GiB, and the KV cache has %.2f GiB. It holds copies of the "
            "cached blocks too, so it helps only if it is the larger.",
            host.limit / 2**30,
            pool_bytes / 2**30,
        )
    suffix = hashlib.sha256(repr(config.shard).encode()).digest()[:6]
    if host is not None and len(tiers) == 1:
        # What never leaves the process needs only to be told from the blocks of earlier weights.
        return Mover(tiers, host, blocks, lambda: os.urandom(32), suffix)
    fingerprint = Fingerprint(model, context, config, layout)
    return Mover(tiers, host, blocks, fingerprint.take, suffix, fingerprint.audit)
