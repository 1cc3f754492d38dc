"""The model that a recipe describes."""

import functools
import itertools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kv.specs import EVERY_TOKEN, Reach
from model_executor.checkpoint import CheckpointError
from model_executor.config import ShardConfig
from model_executor.layers.attention import CachedAttention, EncoderAttention, Heads, PagedAttention
from model_executor.layers.batch import Batch, LayerCache
from model_executor.layers.context import BuildContext, stateful_layers
from model_executor.layers.embedding import TiedEmbedding
from model_executor.layers.image_rows import image_rows
from model_executor.models.base import CausalLM, only
from model_executor.models.recipe.data import Json, Recipe, Stage
from model_executor.models.recipe.latent import LatentAttention
from model_executor.models.recipe.program import Functions, as_function
from model_executor.models.recipe.recurrent import ImportedConv, ImportedScan
from model_executor.models.recipe.weights import (
    ImportedEmbedding,
    ImportedLinear,
    RoutedLinear,
    Weight,
    unsharded,
)
from model_executor.models.spec import ModelSpec

# Bounds the temporaries while a table of rotations is made.
_POSITIONS_AT_ONCE = 1 << 14


class Constant(nn.Module):
    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value: Tensor
        self.register_buffer("value", value, persistent=False)

    def forward(self) -> Tensor:
        return self.value


class Rotary(nn.Module):
    def __init__(self, cos_sin: Tensor, part: Json, context: BuildContext) -> None:
        super().__init__()
        # Unlike nn.Buffer, this keeps the object: RoPE is fused only if queries and keys read one table.
        self.register_buffer("cos_sin", cos_sin, persistent=False)
        self.rotate, self.dtype = context.ops.layer_op("rotary_embedding"), context.activation_dtype
        self.layout = part["interleaved"], part["offset"]

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.rotate(x.to(self.dtype), positions, self.cos_sin, *self.layout)


class Attention(nn.Module):
    """One that does not write reads the cache of an earlier layer."""

    def __init__(self, part: Json, recipe: Recipe, context: BuildContext) -> None:
        super().__init__()
        self.dtype, heads, context = context.activation_dtype, Heads(*part["heads"]), unsharded(context)
        readers = [
            Heads(*each["heads"]) for each in recipe.parts("attention") if each["cache"] == part["cache"]
        ]
        reaches = {Reach(each.window, each.chunk) for each in readers}
        reach = reaches.pop() if len(reaches) == 1 else EVERY_TOKEN
        self.attention = (
            PagedAttention(heads, context, reach) if part["writes"] else CachedAttention(heads, context)
        )

    def forward(
        self, query: Tensor, key: Any, value: Any, sinks: Any, slopes: Any, batch: Batch, cache: LayerCache
    ) -> Tensor:
        query = query.to(self.dtype)
        if key is None:
            out = self.attention.attend(query, batch, cache, sinks, slopes)
        else:
            out = self.attention(query, key.to(self.dtype), value.to(self.dtype), batch, cache, sinks, slopes)
        return out.unflatten(1, (query.shape[1], -1))


_PARTS = {
    "weight": Weight,
    "embedding": ImportedEmbedding,
    "linear": ImportedLinear,
    "experts": RoutedLinear,
    "attention": Attention,
    "latent": LatentAttention,
    "conv": ImportedConv,
    "scan": ImportedScan,
}


class _Builder:
    def __init__(
        self, recipe: Recipe, context: BuildContext, tied: ImportedLinear | None, spare_positions: int = 0
    ) -> None:
        """A table of rotations ends in `spare_positions` rows, which the runner writes."""
        self._spare_positions = spare_positions
        self._recipe, self._context, self._tied = recipe, context, tied
        self._functions, self._classes = Functions(context), dict[str, type[nn.Module]]()
        self._constant = functools.cache(lambda name: recipe.constants[name].to(context.device, copy=True))
        self._table = functools.cache(self._make_table)

    def stage(self, stage: Stage) -> nn.Module:
        """Stages with one body have one class, and so are traced once."""
        key = str([stage.body, *(part["kind"] for part in stage.parts)])
        if key not in self._classes:
            is_narrow = self._context.activation_dtype != torch.float32
            forward = as_function(self._recipe.bodies[stage.body], stage.parts, is_narrow)
            self._classes[key] = type("Stage", (nn.Module,), {"forward": forward, "__module__": __name__})
        module: Any = self._classes[key]()
        module.functions = self._functions
        for number, part in enumerate(stage.parts):
            module.add_module(f"p{number}", self._part(part))
        return module

    def _part(self, part: Json) -> nn.Module:
        kind, context = part["kind"], self._context
        if kind == "constant":
            return Constant(self._constant(part["name"]))
        if kind == "encoder_attention":
            return EncoderAttention(part["scale"], part["window"], context)
        if kind == "images":
            return image_rows(context.images, part["level"])
        if kind == "rotary":
            return Rotary(self._table(part["table"]), part, context)
        if kind == "embedding" and self._tied is not None and part["name"] == self._tied.weights[0].name:
            return TiedEmbedding(self._tied, context)
        return _PARTS[kind](part, self._recipe, context)

    def _make_table(self, number: int) -> Tensor:
        on_host = replace(self._context, device=torch.device("cpu"), activation_dtype=torch.float32)
        rows_of = _Builder(self._recipe, on_host, None).stage(self._recipe.tables[number])
        stretches = torch.arange(on_host.max_model_len).split(_POSITIONS_AT_ONCE)
        parts = (rows_of(Batch(*[positions] * 4), ()) for positions in stretches)
        first = next(parts)
        length = on_host.max_model_len
        table = first.new_empty(length + self._spare_positions, first.shape[1], device=self._context.device)
        if not table.is_meta:
            for rows, part in zip(
                table[:length].split(_POSITIONS_AT_ONCE), itertools.chain([first], parts), strict=True
            ):
                rows.copy_(part)
        return table


class ImportedModel(CausalLM):
    checkpoint_prefixes = ("",)
    declares_every_tensor = True

    def __init__(self, spec: ModelSpec, context: BuildContext) -> None:
        super().__init__(spec, context)
        assert spec.recipe is not None
        self.recipe = recipe = spec.recipe
        self._idle, self._dtype = frozenset(recipe.idle), context.activation_dtype
        self._head, self.lm_head = self._make_head(context)
        spare = (
            len(context.images.is_image)
            if context.images and spec.vision and spec.vision.rope_sections
            else 0
        )
        builder = _Builder(recipe, context, self.lm_head if spec.tie_embeddings else None, spare)
        # The compiler traces one layer for all that are like it, if each returns one tensor.
        self.layers, self.others = nn.ModuleList(), nn.ModuleDict()
        self._stages: list[Any] = []
        for number, stage in enumerate(recipe.stages):
            module, count = builder.stage(stage), len(recipe.bodies[stage.body].outputs)
            caches = [part["cache"] for part in stage.parts if "cache" in part]
            if count == 1 and stage.inputs:
                self.layers.append(module)
            else:
                self.others[str(number)] = module
            self._stages.append((module, stage.inputs, caches, count))
        self.tail = recipe.tail and builder.stage(recipe.tail)
        self._place_caches()
        # In a pipeline: how many values earlier stages make, and the numbers of those that come and go.
        self._earlier, self._received, self._sent = 0, list[tuple[int, list[int]]](), list[int]()

    def _place_caches(self, first: int = 0) -> None:
        """`first` is the recipe's number for the first of the caches here."""
        in_order = [layer for module, *_ in self._stages for layer in stateful_layers(module).values()]
        in_module_order = list(stateful_layers(self).values())
        self._places = [-1] * first + [in_module_order.index(layer) for layer in in_order]

    def keep_stage(self, shard: ShardConfig) -> None:
        recipe = self.recipe
        bounds = [0, *recipe.layer_starts[1:], len(recipe.stages)]
        first, end = bounds[shard.layers.start], bounds[shard.layers.stop]
        earlier_caches = sum(len(stateful_layers(module)) for module, *_ in self._stages[:first])
        self._stages = self._stages[first:end]
        kept = {module for module, *_ in self._stages}
        self.layers = only(self.layers, [number for number, each in enumerate(self.layers) if each in kept])
        self.others = nn.ModuleDict({name: each for name, each in self.others.items() if each in kept})
        self._place_caches(earlier_caches)
        self._earlier, self._sent = recipe.outputs_before(first), recipe.crossing(end)
        self._received = [(number, recipe.row_shapes[number] or []) for number in recipe.crossing(first)]
        self.received_features = sum(math.prod(shape) for _, shape in self._received)
        if not shard.is_last_stage:
            self.tail = None
            if not any(isinstance(part, TiedEmbedding) for part in self.modules()):
                self.lm_head = None  # type: ignore[assignment]

    def _make_head(self, context: BuildContext) -> tuple[str, Any]:
        """Its weight's name, and the layer."""
        recipe = self.recipe
        (head,) = recipe.head["weights"]
        source = recipe.tied.get(head, head) if self.spec.tie_embeddings else head
        rows = [context.shard.vocabulary_span(recipe.head_features)]
        return head, ImportedLinear({**recipe.head, "weights": [source]}, recipe, context, rows)

    def forward(self, batch: Batch, caches: list[LayerCache], received: Tensor | None = None) -> Tensor:
        values = [] if received is None else self._unpack(received)
        for stage, inputs, cache_numbers, count in self._stages:
            own = tuple([caches[self._places[number]] for number in cache_numbers])
            result = stage(*[values[number] for number in inputs], batch, own)
            values.extend([result] if count == 1 else result)
        return self._pack([values[number] for number in self._sent]) if self._sent else values[-1]

    def _pack(self, values: list[Tensor]) -> Tensor:
        """What the next pipeline stage needs, side by side."""
        rows = [value.reshape(value.shape[0], -1).to(self._dtype) for value in values]
        return rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)

    def _unpack(self, received: Tensor) -> list[Any]:
        values: list[Any] = [None] * self._earlier
        start = 0
        for number, shape in self._received:
            columns = received if len(self._received) == 1 else received.narrow(1, start, math.prod(shape))
            values[number] = columns.contiguous().view(received.shape[0], *shape)
            start += math.prod(shape)
        return values

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)
        return logits if self.tail is None else self.tail(logits, None, ())

    def rope_table(self) -> Tensor | None:
        recipe = self.recipe
        readers = {
            stage.parts[each.args[0]]["kind"] if each.op == "part" else each.op
            for stage in recipe.stages
            for each in recipe.bodies[stage.body].statements
            if "'positions'" in str(each)
        }
        if readers != {"rotary"} or len(recipe.tables) != 1:
            raise CheckpointError(
                "the model uses positions for more than one RoPE, so those of images cannot be given to it; "
                "set language_model_only"
            )
        return next((part.get_buffer("cos_sin") for part in self.modules() if isinstance(part, Rotary)), None)

    def checkpoint_name(self, name: str, stored: Collection[str]) -> str:
        """A tied tensor takes the values of the one that it is tied to, unless it is stored itself."""
        renamed, is_head = self.recipe.renamed, name == "lm_head.weight"
        name = self._head if is_head else name
        names = [name] if is_head or name not in self.recipe.tied else [name, self.recipe.tied[name]]
        spellings = [spelling for each in names for spelling in (each, renamed.get(each, each))]
        return next((spelling for spelling in spellings if spelling in stored), spellings[-1])

    def needs(self, stored_name: str) -> bool:
        tied = (*self.recipe.tied, *self.recipe.tied.values())
        is_other_name = any(stored_name in (name, self.recipe.renamed.get(name)) for name in tied)
        return not (is_other_name or stored_name in self._idle) and super().needs(stored_name)


class ImportedPoolingModel(ImportedModel):
    def _make_head(self, context: BuildContext) -> tuple[str, Any]:
        return "lm_head.weight", None

    def logits(self, hidden: Tensor) -> Tensor:
        """With no vocabulary to score, what is read of a token is its hidden state."""
        return hidden.float()

    def classify(self, pooled: Tensor) -> Tensor:
        """Without a classifier's head, this changes nothing."""
        if self.tail is None:
            return pooled
        # The head was traced as if each text had one token.
        zeros = pooled.new_zeros(len(pooled), dtype=torch.int64)
        return self.tail(pooled, Batch(*[zeros] * 4), ()).float()
