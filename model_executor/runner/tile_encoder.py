"""Compiles the vision tower, runs it on the tiles of a step, and keeps its results."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from compilation.cache.store import CompileCache
from compilation.compiler import Compiler, Forward
from compilation.config import CompilationMode, code_shaping_values
from compilation.graphs.one_off import OneOffLists
from compilation.passes import PassContext
from compilation.profiling import label
from compilation.report import CompileReport
from compilation.shapes import Dim
from compilation.torch_internals import profiler_enabled
from compilation.tracing import Traceable
from model_executor.config import RunnerConfig
from model_executor.formats.base import Matrix
from model_executor.layers.context import BuildContext
from model_executor.loader.build import LoadingModel
from model_executor.models.vision.spec import PATCHES_AT_ONCE
from model_executor.models.vision.tower import CHANNELS, Tower
from model_executor.runner.graphs import Graphs
from model_executor.step import PlacedTile, ScheduledSequence, Tile

_TRACED_PATCHES = 67
# A launch list keeps the memory of its activations, so a larger tile runs without one.
_MOST_RECORDED_PATCHES = 4096


def _compile(
    loading: LoadingModel, config: RunnerConfig, cache: CompileCache, report: CompileReport
) -> Forward:
    context, tower = loading.context, loading.model.image_encoder
    assert tower is not None
    spec, device = tower.spec, context.device
    most = max(_largest_patch_count(tower, context), *PATCHES_AT_ONCE.values())
    patches, starts = Dim("tokens", 2, most), Dim("query_starts", 2, most)
    examples = [
        torch.zeros(_TRACED_PATCHES, spec.hidden_size, dtype=context.activation_dtype, device=device),
        torch.tensor([0, 1, _TRACED_PATCHES], dtype=torch.int32, device=device),
    ]
    if spec.rope_theta:
        examples.append(torch.arange(_TRACED_PATCHES, device=device))
        examples.append(torch.zeros(_TRACED_PATCHES, spec.hidden_size // spec.num_heads, device=device))
    dims = [patches, starts, patches, patches][: len(examples)]
    factors = {
        "tower": {each.name: getattr(spec, each.name) for each in dataclasses.fields(spec) if each.compare},
        "kernels": [context.ops.backend, context.ops.attention_backend, context.ops.panel_width],
        "device": code_shaping_values(config.device),
        "dtypes": [str(context.weight_dtype), str(context.activation_dtype)],
        "formats": sorted({part.cache_key for part in tower.layers.modules() if isinstance(part, Matrix)}),
    }
    # The sizes and the dump that the user has asked for are the text model's.
    settings = dataclasses.replace(
        config.compilation, compile_sizes=[], compile_ranges_endpoints=[], debug_dump_path=None
    )
    if settings.mode is CompilationMode.STOCK_TORCH_COMPILE:  # it compiles by running
        loading.wait()
    own = CompileReport()
    with report.timing("vision tower"):
        forward = Compiler(settings, cache, own, "tower").compile(
            Traceable(tower.layers, examples, dims, patches, loading.weights.result, is_straight=True),
            PassContext(context.ops, device, context.activation_dtype),
            factors,
            packages=["model_executor"],
        )
    report.compilations += own.compilations
    report.cache_hit &= own.cache_hit
    report.cache_stored &= own.cache_stored
    report.cache_miss_reason = report.cache_miss_reason or own.cache_miss_reason
    report.tower_pass_matches = own.pass_matches
    return forward


def _largest_patch_count(tower: Tower, context: BuildContext) -> int:
    spec = tower.spec
    return context.max_model_len * spec.merge**2 if spec.rope_theta else spec.side**2 + spec.has_class_token


class TileEncoder:
    def __init__(
        self, loading: LoadingModel, graphs: Graphs, config: RunnerConfig, cache: CompileCache
    ) -> None:
        assert loading.model.image_encoder is not None
        self._tower, self._context, self._report = loading.model.image_encoder, loading.context, graphs.report
        self._layers = _compile(loading, config, cache, graphs.report)
        self.cache_bytes = int(config.model.mm_encoder_cache_gb * 2**30)
        self._cache: LRUCache[bytes, Tensor] = LRUCache(self.cache_bytes, lambda rows: rows.nbytes)
        # By sequence, the tile in which its last chunk ended. It is kept whatever the cache has room for.
        self._unfinished: dict[int, tuple[bytes, Tensor]] = {}
        self._records = self._context.device.type == "cpu" and bool(graphs.dispatcher.decode_sizes)
        self._one_off = OneOffLists()

    def clear(self) -> None:
        """Forgets all that the tower has computed."""
        self._cache.clear()
        self._unfinished.clear()
        self._one_off.release()

    @torch.no_grad()
    def encode_largest(self) -> None:
        """To measure the memory that the tower takes."""
        spec, most = self._tower.spec, _largest_patch_count(self._tower, self._context)
        # Qwen's processors stop at 16,384 tokens.
        side = spec.merge * min(int(self._context.max_model_len**0.5) + 1, 128)
        grid = (
            (side, min(side, most // side // spec.merge * spec.merge))
            if spec.rope_theta
            else (spec.side,) * 2
        )
        pixels = np.zeros((grid[0] * grid[1], CHANNELS, spec.frames * spec.patch_size**2), np.uint8)
        tile = Tile(b"", pixels, np.zeros((CHANNELS, 256), np.float32), grid, 0, 0)
        count = max(PATCHES_AT_ONCE[self._context.device.type] // (len(pixels) + 1), 1)
        self._tower.encode([tile] * count, self._run_layers)

    def rows_for(self, sequences: Sequence[ScheduledSequence]) -> dict[bytes, Tensor]:
        """By the key of each of their tiles."""
        wanted = {placed.key: placed for each in sequences for placed in each.tiles}
        found = dict(self._unfinished.values())
        found |= {key: self._cache[key] for key in wanted if key in self._cache}
        for batch in self._batches([placed for key, placed in wanted.items() if key not in found]):
            with label("vision tower"), torch.no_grad():
                results = self._tower.encode([placed.tile for placed in batch], self._run_layers)
            self._report.encoded_tiles += len(batch)
            for placed, rows in zip(batch, results, strict=True):
                found[placed.key] = rows
                if rows.nbytes <= self.cache_bytes:
                    self._cache[placed.key] = rows
        self._unfinished = {
            each.sequence_id: (each.tiles[-1].key, found[each.tiles[-1].key])
            for each in sequences
            if each.tiles and each.tiles[-1].end > each.start + each.num_tokens
        }
        return found

    def _batches(self, tiles: Sequence[PlacedTile]) -> Iterator[list[PlacedTile]]:
        batch, room = list[PlacedTile](), 0
        for placed in tiles:
            if (size := len(placed.tile.pixels) + self._tower.spec.has_class_token) > room:
                yield from filter(None, [batch])
                batch, room = [], PATCHES_AT_ONCE[self._context.device.type]
            batch.append(placed)
            room -= size
        yield from filter(None, [batch])

    def _run_layers(self, x: Tensor, *others: Tensor) -> Tensor:
        if self._records and len(x) <= _MOST_RECORDED_PATCHES and not profiler_enabled():
            return self._one_off.run(lambda: self._layers(x, *others), len(x))
        return self._layers(x, *others)
