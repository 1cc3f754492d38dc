"""How the rows that a vision tower has made get into the text model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class ImageBuffers(NamedTuple):
    """The runner writes these before a step. Each has an entry for each of its rows."""

    is_image: Tensor
    # For each level, [rows, hidden]. Only those of images hold anything.
    levels: tuple[Tensor, ...]
    # The attention op's argument, for a model whose image tokens see each other.
    ahead: Tensor | None

    @classmethod
    def allocate(
        cls, shape: tuple[int, int, int], looks_ahead: bool, dtype: torch.dtype, device: torch.device
    ) -> "ImageBuffers":
        """`shape` is levels, rows and the hidden size."""
        levels, rows, hidden = shape
        return cls(
            torch.zeros(rows, dtype=torch.bool, device=device),
            tuple(torch.empty(rows, hidden, dtype=dtype, device=device) for _ in range(levels)),
            torch.zeros(rows, dtype=torch.int32, device=device) if looks_ahead else None,
        )

    def like(self, device: torch.device) -> "ImageBuffers":
        count, (rows, hidden) = len(self.levels), self.levels[0].shape
        return self.allocate((count, rows, hidden), self.ahead is not None, self.levels[0].dtype, device)


class ImageRows(nn.Module):
    """At level 0 an image's rows replace its tokens' embeddings. At any other they are added to the state."""

    written_by_steps = ("is_image", "rows")

    def __init__(self, buffers: ImageBuffers, level: int) -> None:
        super().__init__()
        self.adds = level > 0
        self.is_image: Tensor
        self.rows: Tensor
        self.register_buffer("is_image", buffers.is_image, persistent=False)
        self.register_buffer("rows", buffers.levels[level], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # A slice would make the code depend on whether the step fills the buffers.
        numbers = torch.arange(x.shape[0], device=x.device)
        is_image, rows = (each.index_select(0, numbers) for each in (self.is_image, self.rows))
        return torch.where(is_image[:, None], x + rows if self.adds else rows, x)


def image_rows(buffers: ImageBuffers | None, level: int = 0) -> nn.Module:
    return nn.Identity() if buffers is None else ImageRows(buffers, level)
