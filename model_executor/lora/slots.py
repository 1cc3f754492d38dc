"""Which adapter is in which slot. That follows from the steps alone, so all ranks agree on it."""

import importlib
import zlib
from collections import OrderedDict
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from compilation.cache.store import CompileCache
from model_executor.config import RunnerConfig
from model_executor.kernels import cpu
from model_executor.layers.context import BuildContext
from model_executor.lora.layers import add_slots
from model_executor.lora.reading import AdapterWeights, changes_tower, read_adapter
from model_executor.models.base import CausalLM
from model_executor.sampling.transfer import upload
from model_executor.step import Adapter, ScheduledSequence


class AdapterSlots:
    def __init__(
        self, model: CausalLM, context: BuildContext, config: RunnerConfig, cache: CompileCache
    ) -> None:
        if context.ops.backend == "cpu":
            cpu.load_lora(cache)
        elif context.ops.backend == "triton":
            importlib.import_module("model_executor.kernels.triton.lora")
        self._model, self._config = model, config
        rows = (config.max_num_batched_tokens,)
        self._row_slots = torch.full(rows, -1, dtype=torch.int32, device=context.device)
        self._layers = self._every_layer = add_slots(model, self._row_slots, config, context)
        if model.uncut:  # Each stage of a pipeline checks a whole adapter, and keeps its own layers of it.
            self._every_layer = add_slots(model.whole, self._row_slots, config, context.without_memory())
        # On the host, so that a step never depends on a file.
        self._checked: dict[Adapter, AdapterWeights] = {}
        # Least recently used first.
        self._slots: OrderedDict[Adapter, int] = OrderedDict()

    def check(self, adapter: Adapter, keep: Collection[Adapter]) -> bool:
        """Does `CheckAdapter`."""
        read = read_adapter(adapter, self._model.whole, self._every_layer, self._config)
        weights = {name: read[name] for name in self._layers}
        self._checked = {**{other: self._checked[other] for other in keep}, adapter: weights}
        return changes_tower(adapter, self._model)

    def invent(self, adapter: Adapter) -> None:
        """Gives the name random weights on every projection, which last until the next `check`."""
        rank, generator = self._config.lora.max_lora_rank, torch.Generator()
        generator.manual_seed(zlib.crc32(adapter.checksum.encode()))

        def noise(rows: int, columns: int) -> Tensor:
            return torch.randn(rows, columns, generator=generator) * columns**-0.5

        self._checked[adapter] = {
            name: [
                layer.pack(source, noise(rank, layer.whole_shape[1]), noise(source.out_features, rank) / 10)
                for source in layer.sources(name)
            ]
            for name, layer in self._layers.items()
        }

    def equip(self, model: CausalLM, context: BuildContext, sequences: Sequence[ScheduledSequence]) -> None:
        """For another model that will share these weights, and run just this step."""
        row_slots = upload(self._load_for(sequences), np.int32, context.device)
        add_slots(model, row_slots, self._config, context)

    def select(self, sequences: Sequence[ScheduledSequence], num_rows: int) -> None:
        """Loads the step's adapters, and tells each of its rows, padding included, which slot to use."""
        slots = self._load_for(sequences)
        slots += [-1] * (num_rows - len(slots))
        self._row_slots[:num_rows] = upload(slots, np.int32, self._row_slots.device)

    def clear(self) -> None:
        """For when the slots have lost their contents."""
        self._slots.clear()
        self._row_slots.fill_(-1)

    def _load_for(self, sequences: Sequence[ScheduledSequence]) -> list[int]:
        """Returns each token's slot."""
        adapters = dict.fromkeys(sequence.adapter for sequence in sequences if sequence.adapter is not None)
        assert len(adapters) <= self._config.lora.max_loras
        # Those that are in a slot come first, so that none of them is evicted.
        for adapter in sorted(adapters, key=lambda adapter: adapter not in self._slots):
            if adapter not in self._slots:
                self._load(adapter)
            self._slots.move_to_end(adapter)
        slots: list[int] = []
        for sequence in sequences:
            slots += [-1 if sequence.adapter is None else self._slots[sequence.adapter]] * sequence.num_tokens
        return slots

    def _load(self, adapter: Adapter) -> None:
        count = self._config.lora.max_loras
        if len(self._slots) == count:
            self._slots.popitem(last=False)
        slot = min(set(range(count)).difference(self._slots.values()))
        for name, sources in self._checked[adapter].items():
            self._layers[name].fill_slot(slot, sources)
        self._slots[adapter] = slot
