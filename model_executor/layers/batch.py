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
    # [T]: each token's slot, or its sequence's block if there is one for each sequence. -1 is padding.
    slots: Tensor
    block_tables: Tensor  # [S, max blocks]
