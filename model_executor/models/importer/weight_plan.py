"""Works out, from names and shapes alone, which part of which stored tensor goes where in each parameter."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compilation.torch_internals import OpInterceptor
from model_executor.checkpoint import CheckpointError
from model_executor.models.importer.origins import Refusal
from model_executor.models.importer.transformers_internals import conversions, parallel_styles
from model_executor.models.recipe.data import Piece, Split

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.detach.default, aten.alias.default)
# For each style that divides a tensor: the dimension, and the equal parts of it that are each divided.
_SPLITS = {"colwise": Split(-2, 1), "packed_colwise": Split(-2, 2), "rowwise": Split(-1, 1)}
_NO_SPLIT = ("replicated_with_grad_allreduce", "moe_tp_experts", "mla_kv_a_proj")


def plan_weights(
    model: Any, state: Mapping[str, list[int]], shapes: Mapping[str, Sequence[int]], needed: Collection[str]
) -> tuple[dict[str, str], dict[str, list[Piece]], list[str]]:
    """Each parameter's name in the checkpoint, or else its pieces; and the tensors that nothing reads."""
    renamed: dict[str, str] = {}
    pieces: dict[str, list[Piece]] = {}
    idle = []
    for sources, how in conversions(model, list(shapes)):
        if isinstance(how, str):
            if how in needed and renamed.setdefault(how, sources[0]) != sources[0]:
                raise CheckpointError(
                    f"the checkpoint holds {how} twice, as {renamed[how]} and as {sources[0]}"
                )
            idle += sources * (how in state and how not in needed)
            continue
        tensors = [torch.empty(shapes[source], device="meta") for source in sources]
        with _Follower(dict(zip(sources, tensors, strict=True))) as follower:
            made = how(*tensors)
        idle += sources * made.keys().isdisjoint(needed)
        for name in made.keys() & set(needed):
            if list(made[name].shape) != state[name]:
                raise CheckpointError(
                    f"{sources[0]} and its like give {name} the shape {list(made[name].shape)}, but "
                    f"config.json implies {state[name]}"
                )
            pieces[name] = follower.pieces_of(made[name], name)
    return {name: source for name, source in renamed.items() if name != source}, pieces, idle


class _Follower(OpInterceptor):
    """Follows boxes of the stored tensors through the ops that only move them."""

    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        super().__init__()
        # By id, with the tensor to keep that id in use.
        self._known: dict[int, tuple[Tensor, list[Piece]]] = {}
        for name, x in stored.items():
            self._note(x, [Piece(name, [*x.shape], [0] * x.ndim, [*range(x.ndim)], [*x.shape], [0] * x.ndim)])

    def pieces_of(self, tensor: Tensor, name: str) -> list[Piece]:
        if id(tensor) not in self._known:
            raise Refusal(
                f"{name} is made from the checkpoint by more than stacking, cutting and transposing"
            )
        return self._known[id(tensor)][1]

    def intercept(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        sources = args[0] if op in (aten.cat.default, aten.stack.default) else args[:1]
        if not all(id(source) in self._known for source in sources):
            return result
        found = [self._known[id(source)][1] for source in sources]
        if op in _COPIES:
            self._note(result, found[0])
        elif op in (aten.transpose.int, aten.t.default):
            self._note(result, [each.transposed(*args[1:] or (0, -1)) for each in found[0]])
        elif op in (aten.cat.default, aten.stack.default):
            dim, start, joined = (args[1] if len(args) > 1 else 0) % result.ndim, 0, []
            for source, pieces in zip(sources, found, strict=True):
                is_stacked = op is aten.stack.default
                joined += [
                    (each.unsqueezed(dim) if is_stacked else each).moved(dim, start) for each in pieces
                ]
                start += 1 if is_stacked else source.shape[dim]
            self._note(result, joined)
        elif op in (aten.split.Tensor, aten.split_with_sizes.default):
            dim, start = (args[2] if len(args) > 2 else 0) % args[0].ndim, 0
            for part in result:
                self._note(part, [cut for each in found[0] if (cut := each.cut(dim, start, part.shape[dim]))])
                start += part.shape[dim]
        return result

    def _note(self, tensor: Tensor, pieces: list[Piece]) -> None:
        self._known[id(tensor)] = tensor, pieces


def shard_parameters(model: Any, ranks: int) -> dict[str, Split]:
    """Shrinks the model to one rank's part, by Transformers' plan. Returns how each parameter is divided.

    A block with a style that we lack stays whole on every rank.
    """
    styles = parallel_styles(model) if ranks > 1 else {}
    whole = {name.rpartition(".")[0] for name, style in styles.items() if style not in (*_SPLITS, *_NO_SPLIT)}
    splits = {}
    for name, parameter in list(model.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        styled = name if name in styles else owner
        block = styled.rpartition(".")[0]
        if (split := _SPLITS.get(styles.get(styled, ""))) is None or not block or block in whole:
            continue
        if parameter.ndim == 1 and split.dim == -1:  # the bias of a sum over the ranks
            continue
        splits[name] = split = split._replace(dim=split.dim % parameter.ndim)
        shape = list(parameter.shape)
        shape[split.dim], rest = divmod(shape[split.dim], ranks)
        if rest or shape[split.dim] % split.parts:
            raise Refusal(
                f"tensor_parallel_size {ranks} does not divide {name}, of shape {list(parameter.shape)}"
            )
        setattr(
            model.get_submodule(owner),
            attribute,
            torch.nn.Parameter(parameter.new_empty(shape), requires_grad=False),
        )
    if ranks > 1 and not splits:
        raise Refusal("Transformers has no plan to divide it among ranks; leave tensor_parallel_size at 1")
    return splits
