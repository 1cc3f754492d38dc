"""The ops through which ranks exchange tensors. A rank has a process to itself.

Every rank gets the very same bits from each, so all of them sample the same tokens.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from compilation.ops import define_op, find_kernel
from model_executor.config import ShardConfig

# The ranks of this process's stage.
_group: Any = None


def use_group(group: Any) -> None:
    global _group
    _group = group


def all_reduce(x: Tensor) -> Tensor:
    if x.is_cuda:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=_group)
        return total
    # In the order of the ranks, so that a row's sum does not depend on its place in the batch.
    first, second, *others = _from_every_rank(x)
    total = first + second
    for part in others:
        total += part
    return total


def gather_vocabulary(logits: Tensor, vocab_size: int) -> Tensor:
    """Joins the ranks' columns, which are those of `ShardConfig.vocabulary_span`."""
    parts = _from_every_rank(logits)
    whole = logits.new_empty(logits.shape[0], vocab_size)
    for rank, part in enumerate(parts):
        span = ShardConfig(rank, len(parts)).vocabulary_span(vocab_size)
        whole[:, span.start : span.stop] = part
    return whole


def _from_every_rank(x: Tensor) -> list[Tensor]:
    x, own, size = x.contiguous(), _group.rank(), _group.size()
    if x.is_cuda:
        stacked = x.new_empty(size, *x.shape)
        dist.all_gather_into_tensor(stacked, x, _group)
        return list(stacked)
    # Gloo's collectives go through a worker thread and take several rounds; a send does neither.
    parts = [x if rank == own else torch.empty_like(x) for rank in range(size)]
    peers = [rank for rank in range(size) if rank != own]
    transfers = [_group.recv([parts[peer]], peer, 0) for peer in peers]
    transfers += [_group.send([x], peer, 0) for peer in peers]
    for transfer in transfers:
        transfer.wait()
    return parts


define_op(all_reduce, lambda x: x.new_empty(x.shape))
define_op(gather_vocabulary, lambda logits, vocab_size: logits.new_empty(logits.shape[0], vocab_size))
ALL_REDUCE = find_kernel("all_reduce", "reference")
GATHER_VOCABULARY = find_kernel("gather_vocabulary", "reference")
