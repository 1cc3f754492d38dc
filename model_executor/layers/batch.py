"""The tensors that a forward pass reads, for T tokens of S sequences.

`compilation.ops.reference` gives the exact meaning of each.
"""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    query_starts: Tensor  # [S + 1]
    seq_lens: Tensor  # [S]


class LayerCache(NamedTuple):
    """A layer's state, and where in it the step's sequences are."""

    # Those of its `StateSpec`, each with a dimension of blocks in front.
    tensors: tuple[Tensor, ...]
    # [T]: where each token's key and value go, or the recurrent state after it. -1 is nowhere.
    slots: Tensor
    # [S, max blocks]. For recurrent state [S, 1]: the slot to read, or a code of `kv.specs`.
    block_tables: Tensor
