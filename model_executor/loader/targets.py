"""Matches a model's tensors with those on offer, and checks the values that are to go into them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from compilation.ops.quantized import Coding, group_scales
from model_executor.checkpoint import CheckpointError
from model_executor.formats.codes import QuantizedMatrix
from model_executor.layers.context import Target, WeightedLayer, weighted_layers
from model_executor.loader.plain import plain_targets
from model_executor.models.base import CausalLM

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Tie(NamedTuple):
    """What a checkpoint calls a tied model's embedding and its head, and where either goes."""

    embedding: str
    head: str
    target: Target


@dataclass(frozen=True)
class _Offered:
    """Answers for our names whether a checkpoint's `names` have them."""

    model: CausalLM
    names: Collection[str]

    def __contains__(self, name: object) -> bool:
        return self.model.checkpoint_name(str(name), self.names) in self.names


def targets_of(model: CausalLM, names: Collection[str]) -> dict[str, Target]:
    """Every tensor of the model, spelled as in `names` where that has it."""
    targets: dict[str, Target] = {}
    for target in _targets(model, names):
        name = model.checkpoint_name(target.name, names)
        targets[name] = _both(targets[name], target) if name in targets else target
    # Either name will do for a tied table.
    if (tie := tie_of(model, names)) and tie.head in names and tie.embedding not in names:
        targets[tie.head] = targets.pop(tie.embedding)
    return targets


def _both(first: Target, second: Target) -> Target:
    """For two layers that load the same tensor."""
    return first._replace(store=lambda values: (first.store(values), second.store(values)))


def _targets(model: CausalLM, names: Collection[str]) -> Iterator[Target]:
    offered = _Offered(model, names)
    for path, layer in weighted_layers(model):
        for target in layer.targets(path, offered):
            yield target if target.largest else target._replace(largest=_largest_of(layer))
    yield from plain_targets(model, offered)


def _largest_of(layer: nn.Module) -> float:
    dtypes = [each.dtype for each in layer.parameters(recurse=False) if each.is_floating_point()]
    return min(torch.finfo(dtype).max for dtype in (*dtypes, torch.float32))


def tie_of(model: CausalLM, names: Collection[str]) -> Tie | None:
    if not (model.spec.tie_embeddings and isinstance(model.lm_head, WeightedLayer)):
        return None
    target = next(model.lm_head.targets("lm_head", ()))
    embedding, head = (model.checkpoint_name(name, names) for name in (target.name, "lm_head.weight"))
    return Tie(embedding, head, target)


def check_scales(name: str, matrix: QuantizedMatrix) -> None:
    for factors in group_scales(matrix.scales, Coding.of(matrix.bits)):
        if factors is not None and not factors.sum(1).isfinite().all():
            raise CheckpointError(f"a scale of {name} holds NaN or infinity")


def check_values(name: str, tensor: Tensor, target: Target) -> None:
    """One pass finds NaN, infinity, and what would become infinite in the engine's type."""
    dtype = target.dtype or torch.float32
    if not dtype.is_floating_point:
        return
    if tensor.dtype not in _FLOATS:
        raise CheckpointError(f"{name} is {tensor.dtype}; give floats of 16 bits or more")
    largest = target.largest or torch.finfo(dtype).max
    low, high = map(float, tensor.detach().aminmax()) if tensor.numel() else (0, 0)
    if -largest <= low <= high <= largest:
        return
    if not tensor.isfinite().all():
        raise CheckpointError(f"{name} holds NaN or infinity")
    raise CheckpointError(
        f"{name} holds {max(low, high, key=abs):g}, but this engine's type for it ends at {largest:g}; "
        "choose a wider dtype or weight_dtype, and no quantization"
    )
