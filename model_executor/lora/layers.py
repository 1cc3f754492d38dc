"""Gives a model's linear layers slots for adapters. The model's own code stays as it is."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from compilation.ops.lora import MAX_SOURCES, PANEL, count_panels, pack_down, pack_up
from model_executor.config import RunnerConfig
from model_executor.layers.context import BuildContext
from model_executor.layers.linear import Linear, Source


class Packed(NamedTuple):
    """What an adapter adds to one source, on the host."""

    rank: int
    down: Tensor
    up: Tensor


class LoRALinear(Linear):
    """Its own parameters keep their names, so that loading and updating them know nothing of adapters."""

    written_by_steps = ("row_slots", "lora_ranks", "lora_down", "lora_up")

    def add_slots(self, name: str, row_slots: Tensor, config: RunnerConfig, context: BuildContext) -> None:
        self.widths = [sum(len(rows) for rows, _ in source.spans) for source in self.sources(name)]
        if len(self.widths) > MAX_SOURCES:
            raise ValueError(
                f"enable_lora needs layers that merge at most {MAX_SOURCES}, and {name} has more"
            )
        # Widened in registers, fp16 halves what a decode step reads, and rounds no more than the cache does.
        narrow = context.ops.backend == "cpu" and config.model.dtype != "float32"
        dtype = torch.float16 if narrow else context.activation_dtype
        slots, sources = config.lora.max_loras, len(self.widths)
        blocks, panels = count_panels(config.lora.max_lora_rank), sum(map(count_panels, self.widths))
        self.row_slots = nn.Buffer(row_slots, persistent=False)
        self.lora_ranks = context.parameter((slots, sources), torch.int32)
        self.lora_down = context.parameter((slots, sources, blocks, self.in_features, PANEL), dtype)
        self.lora_up = context.parameter((slots, panels, blocks * PANEL, PANEL), dtype)
        self.add_lora = context.ops.kernel("add_lora")

    def forward(self, x: Tensor) -> Tensor:
        weights = (self.lora_ranks, self.lora_down, self.lora_up)
        return self.add_lora(super().forward(x), x, self.row_slots, *weights, self.widths)

    def pack(self, source: Source, down: Tensor, up: Tensor) -> Packed:
        """Keeps this shard of both. One of the inputs gives a part of the sum, as the layer itself does."""
        down = down[:, self.columns.start : self.columns.stop]
        up = torch.cat([up[rows.start : rows.stop] for rows, _ in source.spans])
        return Packed(len(down), pack_down(down), pack_up(up))

    def fill_slot(self, slot: int, sources: Sequence[Packed | None]) -> None:
        self.lora_ranks[slot] = torch.tensor([packed.rank if packed else 0 for packed in sources])
        panel = 0
        for index, (packed, width) in enumerate(zip(sources, self.widths, strict=True)):
            if packed:
                self.lora_down[slot, index, : len(packed.down)] = packed.down
                self.lora_up[slot, panel : panel + len(packed.up), : packed.up.shape[1]] = packed.up
            panel += count_panels(width)


def add_slots(
    model: nn.Module, row_slots: Tensor, config: RunnerConfig, context: BuildContext
) -> dict[str, LoRALinear]:
    """To every linear layer but the output projection. `row_slots` becomes an input of the graph."""
    layers = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and name != "lm_head":
            layer.__class__ = _with_slots(type(layer))  # type: ignore[arg-type]
            assert isinstance(layer, LoRALinear)
            layer.add_slots(name, row_slots, config, context)
            layers[name] = layer
    return layers


@functools.cache
def _with_slots(kind: type[Linear]) -> type[LoRALinear]:
    return LoRALinear if kind is Linear else type(f"LoRA{kind.__name__}", (kind, LoRALinear), {})
