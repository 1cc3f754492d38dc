"""The tensors that a forward pass reads."""

from typing import NamedTuple

from torch import Tensor

LayerCache = tuple[Tensor, Tensor]


class Batch(NamedTuple):
    """T tokens of S sequences. `compilation.ops.reference` gives the exact meaning of each field."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T]
    block_tables: Tensor  # [S, max blocks]
    query_starts: Tensor  # [S + 1]
    seq_lens: Tensor  # [S]
