"""A vision transformer, over the packed patches of some tiles."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_executor.layers.attention import EncoderAttention
from model_executor.layers.batch import Batch
from model_executor.layers.context import BuildContext
from model_executor.models.vision.parts import MLP, Name, Norm, Projection, Values
from model_executor.models.vision.projectors import PROJECTORS
from model_executor.models.vision.spec import VisionSpec
from model_executor.step import Tile

CHANNELS = 3


class _Names(NamedTuple):
    patches: str
    positions: str
    layers: str
    norms: tuple[str, str]
    qkv: tuple[str, ...]
    output: str
    mlp: tuple[str, str]


_CLIP_NAMES = _Names(
    "embeddings.patch_embedding",
    "embeddings.position_embedding.weight",
    "encoder.layers",
    ("layer_norm1", "layer_norm2"),
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    ("mlp.fc1", "mlp.fc2"),
)
_QWEN_NAMES = _Names(
    "patch_embed.proj",
    "pos_embed.weight",
    "blocks",
    ("norm1", "norm2"),
    ("attn.qkv",),
    "attn.proj",
    ("mlp.linear_fc1", "mlp.linear_fc2"),
)


class _Layer(nn.Module):
    def __init__(self, name: Name, names: _Names, spec: VisionSpec, context: BuildContext) -> None:
        super().__init__()
        hidden, self.heads = spec.hidden_size, spec.num_heads
        self.norm1, self.norm2 = (Norm(name / each, hidden, spec.norm_eps, context) for each in names.norms)
        sources = [name / each for each in names.qkv]
        self.qkv = Projection(sources, [hidden], 3 * hidden // len(sources), context)
        self.rotate = context.ops.layer_op("rotary_embedding")
        self.attention = EncoderAttention((hidden // self.heads) ** -0.5, 0, context)
        self.output = Projection([name / names.output], [hidden], hidden, context)
        sizes = (hidden, spec.intermediate_size, hidden)
        self.mlp = MLP((name / names.mlp[0], name / names.mlp[1]), sizes, spec.activation, context)

    def forward(self, x: Tensor, starts: Tensor, *rotation: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(1, (3 * self.heads, -1)).split(self.heads, 1)
        if rotation:
            query, key = self.rotate(query, *rotation), self.rotate(key, *rotation)
        attended = self.attention(query, key, value, None, Batch(starts, starts, starts, starts))
        x = x + self.output(attended.flatten(1))
        return x + self.mlp(self.norm2(x))


class TowerLayers(nn.Module):
    """The part that is compiled. `rotation` is each row's number, and each row's cosines and sines."""

    def __init__(self, names: _Names, spec: VisionSpec, context: BuildContext) -> None:
        super().__init__()
        self.taps, name = spec.taps, Name(spec.tower_prefixes) / names.layers
        self.layers = nn.ModuleList(
            _Layer(name / str(index), names, spec, context) for index in range(max(spec.taps))
        )

    def forward(self, x: Tensor, starts: Tensor, *rotation: Tensor) -> Tensor:
        states = {0: x} if 0 in self.taps else {}
        for count, layer in enumerate(self.layers, 1):
            x = layer(x, starts, *rotation)
            if count in self.taps:
                states[count] = x
        return x if len(self.taps) == 1 else torch.cat([states[count] for count in self.taps], dim=1)


class Tower(nn.Module):
    def __init__(self, spec: VisionSpec, features: int, context: BuildContext) -> None:
        """`features` is the text model's hidden size."""
        super().__init__()
        self.spec, self.device, self.dtype = spec, context.device, context.activation_dtype
        name, hidden = Name(spec.tower_prefixes), spec.hidden_size
        names = _QWEN_NAMES if spec.family == "qwen" else _CLIP_NAMES
        patch = [CHANNELS, *[spec.frames] * (spec.family == "qwen"), spec.patch_size, spec.patch_size]
        self.patches = Projection([name / names.patches], patch, hidden, context, not spec.has_class_token)
        table = [spec.side**2 + spec.has_class_token, hidden]
        self.positions = Values(name / names.positions, table, torch.float32, context)
        if spec.has_class_token:
            self.class_token = Values(name / "embeddings.class_embedding", [hidden], torch.float32, context)
            self.first_norm = Norm(name / "pre_layrnorm", hidden, spec.norm_eps, context)
        self.layers = TowerLayers(names, spec, context)
        self.projector = PROJECTORS[spec.family](spec, features, context)

    def encode(self, tiles: Sequence[Tile], layers: Callable[..., Tensor]) -> list[Tensor]:
        """The rows of each tile's tokens. `layers` is `self.layers`, or what it was compiled to."""
        rows = [self._embed(tile) for tile in tiles]
        lengths = list(map(len, rows))
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.device)
        rotation = []
        if self.spec.rope_theta:
            cos_sin = torch.cat([self._cos_sin(tile.grid) for tile in tiles])
            rotation = [torch.arange(len(cos_sin), device=self.device), cos_sin]
        states = layers(torch.cat(rows), starts, *rotation)
        return [self.projector(each) for each in states.split(lengths)]

    def _embed(self, tile: Tile) -> Tensor:
        pixels, levels = (torch.from_numpy(each).to(self.device) for each in (tile.pixels, tile.levels))
        codes = pixels + torch.arange(CHANNELS, dtype=torch.int32, device=self.device)[:, None] * 256
        values = levels.to(self.dtype).flatten().index_select(0, codes.flatten())
        x, table = self.patches(values.view(len(pixels), -1)), self.positions.value
        if self.spec.has_class_token:
            return self.first_norm((torch.cat([self.class_token.value[None], x]) + table).to(self.dtype))
        grid = table.unflatten(0, (self.spec.side, -1))
        if tile.grid != grid.shape[:2]:
            planes = grid.permute(2, 0, 1)[None]
            grid = F.interpolate(planes, tile.grid, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        return x + self._in_patch_order(grid).to(self.dtype)

    def _cos_sin(self, grid: tuple[int, int]) -> Tensor:
        """Half of the frequencies follow a patch's row, and the others its column."""
        half = self.spec.hidden_size // self.spec.num_heads // 2
        frequencies = 1.0 / self.spec.rope_theta ** (torch.arange(0, half, 2, device=self.device) / half)
        places = torch.meshgrid([torch.arange(size, device=self.device) for size in grid], indexing="ij")
        angles = (self._in_patch_order(torch.stack(places, dim=2))[..., None] * frequencies).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def _in_patch_order(self, grid: Tensor) -> Tensor:
        """From [rows, columns, features]."""
        merge = self.spec.merge
        return grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)
