"""What a pass is, and what it is told."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from compilation.ops import OpSet


@dataclass(frozen=True)
class PassContext:
    ops: OpSet
    device: torch.device
    # Of the activations.
    dtype: torch.dtype
    # The name of the module's buffer that says, for each token, whether its row of the output will be read.
    needed_rows: str | None = None
    # Measures on this machine what `fused_linear` should get as its `tuning`, with such a weight.
    tune_matmuls: Callable[[Tensor], Sequence[int]] | None = None

    def example(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor to trace a pattern with. It holds no data."""
        return torch.empty(shape, dtype=dtype or self.dtype, device="meta")


class GraphPass:
    """Gets ATen and custom ops in program order, writes included. `node.meta["val"]` is a fake value."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def apply(self, module: fx.GraphModule, context: PassContext) -> int:
        """Rewrites `module.graph` in place, and returns the number of places that it changed."""
        raise NotImplementedError
