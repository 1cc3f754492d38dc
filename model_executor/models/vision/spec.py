"""One description of how a model takes images, whatever its family. Imports no torch."""

from dataclasses import dataclass, field
from typing import Literal

Family = Literal["idefics3", "gemma3", "llava", "qwen"]
# By device. Tiles run together up to so many patches. On CPU, more push the rows out of the caches.
PATCHES_AT_ONCE = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    family: Family
    image_token_id: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    activation: str
    norm_eps: float
    patch_size: int
    # Of the grid of learned positions.
    side: int
    # The projector reads the state after each of these numbers of layers.
    taps: tuple[int, ...]
    # A square of patches with this side becomes one token.
    merge: int = 1
    # A patch holds so many copies of the image, as if it were a video.
    frames: int = 1
    # CLIP's, which comes before the patches.
    has_class_token: bool = False
    drops_first_row: bool = False
    projector_activation: str = "gelu"
    projector_bias: bool = True
    # Of the tower's RoPE over rows and columns, or 0. A tower that has it takes any grid.
    rope_theta: float = 0.0
    # For M-RoPE in the text model: how many frequencies follow time, height and width.
    rope_sections: tuple[int, ...] = ()
    # What stands before the names of tensors, the checkpoint's own spelling first.
    tower_prefixes: tuple[str, ...] = field(compare=False)
    projector_prefixes: tuple[str, ...] = field(compare=False)

    @property
    def num_levels(self) -> int:
        """A token's first row replaces its embedding. Each further one is added after a layer."""
        return len(self.taps) if self.family == "qwen" else 1

    @property
    def looks_ahead(self) -> bool:
        """Whether, in the text model, the tokens of a tile all see each other."""
        return self.family == "gemma3"

    def num_tokens(self, grid: tuple[int, int]) -> int:
        return grid[0] * grid[1] // self.merge**2 + self.has_class_token - self.drops_first_row

    def num_positions(self, grid: tuple[int, int]) -> int:
        return max(grid) // self.merge if self.rope_sections else self.num_tokens(grid)

    def owns(self, tensor_name: str) -> bool:
        return tensor_name.startswith(self.tower_prefixes + self.projector_prefixes)
