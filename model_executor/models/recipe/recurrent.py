"""The parts of a stage that carry a state from token to token."""

from typing import Any

from torch import Tensor, nn

from model_executor.layers.batch import Batch, LayerCache
from model_executor.layers.context import BuildContext
from model_executor.layers.recurrent import CausalConv, Scan
from model_executor.models.recipe.data import Json, Recipe
from model_executor.models.recipe.weights import Weight


class _Taps(Weight):
    """Checkpoints have [channels, 1, taps]. In memory the channels of a tap lie together, for the kernels."""

    def by_tap(self) -> Tensor:
        return self.value.view(self.value.shape[-1], -1)

    def forward(self) -> Tensor:
        return self.by_tap().T.view(self.value.shape)


class ImportedConv(nn.Module):
    def __init__(self, part: Json, recipe: Recipe, context: BuildContext) -> None:
        super().__init__()
        self.dtype, self.taps = context.activation_dtype, _Taps({**part, "offset": 0.0}, recipe, context)
        channels, *_, width = recipe.shapes[part["name"]]
        self.conv = CausalConv(channels, width, part["dilation"], part["activation"], context)

    def forward(self, x: Tensor, bias: Tensor | None, batch: Batch, cache: LayerCache) -> Tensor:
        return self.conv(x.to(self.dtype), self.taps.by_tap(), bias, batch, cache)


class ImportedScan(nn.Module):
    def __init__(self, part: Json, recipe: Recipe, context: BuildContext) -> None:
        super().__init__()
        heads, key_size, value_size = part["state"]
        self.dtype = context.activation_dtype
        self.scan = Scan(heads, key_size, value_size, part["scale"], part["normalize"], context)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        log_decay: Any,
        beta: Any,
        rates: Any,
        batch: Batch,
        cache: LayerCache,
    ) -> Tensor:
        rows = [x.to(self.dtype) for x in (query, key, value)]
        gates = [None if x is None else x.float().contiguous() for x in (log_decay, beta, rates)]
        return self.scan(*rows, *gates, batch, cache)
