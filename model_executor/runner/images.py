"""Tells the text model, before each step, which of its tokens are an image's, and gives it their rows."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from compilation.cache.store import CompileCache
from model_executor.config import RunnerConfig
from model_executor.layers.context import BuildContext
from model_executor.loader.build import LoadingModel
from model_executor.models.base import CausalLM
from model_executor.runner.graphs import Graphs
from model_executor.runner.tile_encoder import TileEncoder
from model_executor.step import ScheduledSequence, Tile


def image_feed(
    loading: LoadingModel, graphs: Graphs, config: RunnerConfig, cache: CompileCache
) -> "ImageFeed":
    encoder = TileEncoder(loading, graphs, config, cache) if loading.model.image_encoder else None
    return ImageFeed(loading.model, loading.context, encoder)


class ImageFeed:
    def __init__(self, model: CausalLM, context: BuildContext, encoder: TileEncoder | None) -> None:
        """A later pipeline stage has no encoder, and needs only the places of images."""
        assert model.spec.vision is not None and context.images is not None
        self.encoder, self._vision, self._buffers = encoder, model.spec.vision, context.images
        self._table = model.rope_table() if self._vision.rope_sections else None
        self._max_model_len, self._is_clean = context.max_model_len, True

    def stage(self, sequences: Sequence[ScheduledSequence]) -> list[int] | None:
        """Writes the buffers for a step. Returns its positions for RoPE, if they are not the usual ones."""
        if not self._is_clean:
            self._buffers.is_image.zero_()
            if self._buffers.ahead is not None:
                self._buffers.ahead.zero_()
            self._is_clean = True
        if not any(each.tiles or each.rope_shift for each in sequences):
            return None
        rows_of = (
            self.encoder.rows_for(sequences) if self.encoder and any(each.tiles for each in sequences) else {}
        )
        positions: list[int] = []
        for sequence in sequences:
            at, end, shift = sequence.start, sequence.start + sequence.num_tokens, sequence.rope_shift
            for placed in sequence.tiles:
                positions += range(at + shift, placed.start + shift)
                part, at = range(max(at - placed.start, 0), min(end, placed.end) - placed.start), placed.end
                self._write(len(positions), part, rows_of.get(placed.key))
                positions += self._positions(len(positions), placed.start + shift, placed.tile, part)
                shift += placed.tile.num_positions - placed.tile.num_tokens
            positions += range(at + shift, end + shift)
        return positions

    def _write(self, first: int, part: range, rows: Tensor | None) -> None:
        """Some of a tile's tokens are the step's from `first` on."""
        buffers, span, self._is_clean = self._buffers, slice(first, first + len(part)), False
        if rows is not None:
            buffers.is_image[span] = True
            for buffer, level in zip(buffers.levels, rows.chunk(len(buffers.levels), dim=1), strict=True):
                buffer[span] = level[part.start : part.stop]
        if buffers.ahead is not None:
            buffers.ahead[span] = torch.arange(len(part) - 1, -1, -1, device=buffers.ahead.device)

    def _positions(self, first_row: int, base: int, tile: Tile, part: range) -> range:
        """Of some of a tile's tokens.

        With M-RoPE each frequency follows one of three positions, which no row of the table does. So each
        token gets a spare row at the table's end, and the kernels need know nothing of it.
        """
        if (table := self._table) is None:
            return range(base + part.start, base + part.stop)
        tokens, width = torch.arange(part.start, part.stop, device=table.device), tile.grid[1]
        width //= self._vision.merge
        places = base + torch.stack([torch.zeros_like(tokens), tokens // width, tokens % width], dim=1)
        spare = self._max_model_len + first_row
        table[spare : spare + len(part)] = table.gather(0, places[:, self._axes])
        return range(spare, spare + len(part))

    @functools.cached_property
    def _axes(self) -> Tensor:
        """For each column of the table: 0 for time, 1 for height and 2 for width. They take turns."""
        assert self._table is not None
        sections, turns = self._vision.rope_sections, itertools.cycle(range(3))
        frequencies = zip(range(self._table.shape[1] // 2), turns, strict=False)
        axes = [axis if index < 3 * sections[axis] else 0 for index, axis in frequencies]
        return torch.tensor(axes * 2, device=self._table.device)
