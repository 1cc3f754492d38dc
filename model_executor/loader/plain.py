"""The tensors of a model that no `WeightedLayer` loads, such as a plain `nn.Linear`'s. They load by name."""

import functools
import math
from collections.abc import Container, Iterator

import torch
from torch import Tensor, nn

from model_executor.formats.base import Matrix
from model_executor.formats.codes import Quantized, in_floats
from model_executor.layers.context import BuildContext, Target, WeightedLayer
from model_executor.layers.linear import Linear
from model_executor.models.base import CausalLM

_MARK = 77


def place_plain_tensors(model: CausalLM, context: BuildContext) -> None:
    """Gives the engine's device and type to what the model made without its context."""
    for tensor, _, _ in _undeclared(model):
        if isinstance(tensor, nn.Parameter) and not hasattr(tensor, "is_placed"):
            dtype = context.activation_dtype if tensor.is_floating_point() else tensor.dtype
            values = torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach()
            torch.utils.swap_tensors(tensor, nn.Parameter(values.to(context.device, dtype), False))
    for buffer in model.buffers():
        if buffer.device != context.device:
            torch.utils.swap_tensors(buffer, buffer.to(context.device))


def find_plain_tensors(model: CausalLM) -> list[list[str]]:
    """The names of each, of which a shared one has several."""
    return [
        names
        for _, names, owners in _undeclared(model)
        if not any(_is_written_by(model, owner, names[0]) for owner in owners)
    ]


def plain_targets(model: CausalLM, stored: Container[str]) -> Iterator[Target]:
    """A buffer that is not on offer keeps the value that the model gave it."""
    for names in model.plain_tensors:
        tensor = _tensor_at(model, names[0])
        offered = [name for name in names if name in stored]
        store = functools.partial(_store, tensor)
        if isinstance(tensor, nn.Parameter):
            yield Target((offered or names)[0], tuple(tensor.shape), store, dtype=tensor.dtype)
        elif offered and model.needs(offered[0]):  # it may be a mask, which holds infinity
            yield Target(offered[0], tuple(tensor.shape), store, dtype=tensor.dtype, largest=math.inf)


def _store(tensor: Tensor, values: Tensor | Quantized) -> None:
    tensor.copy_(in_floats(values))


def _undeclared(model: CausalLM) -> Iterator[tuple[Tensor, list[str], list[str]]]:
    """The tensors that no target is named after, each with its names and the weighted layers around it."""
    if model.declares_every_tensor:
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    names_of: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names_of.setdefault(tensor, []).append(name)
    for tensor, names in names_of.items():
        paths = [".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 1)]
        parent, _, key = names[0].rpartition(".")
        is_bias = key == "bias" and isinstance(modules[parent], Linear)
        is_tower = names[0].startswith("image_encoder.")
        if is_bias or is_tower or any(isinstance(modules[path], Matrix) for path in paths):
            continue
        owners = {path: layer for path in paths if isinstance(layer := modules[path], WeightedLayer)}
        if not any(each.name in names for path, layer in owners.items() for each in layer.targets(path, ())):
            yield tensor, names, list(owners)


@torch.no_grad()
def _is_written_by(model: CausalLM, owner: str, name: str) -> bool:
    """A layer may fill a tensor from targets of any name, so only a trial can tell."""
    layer, tensor = model.get_submodule(owner), _tensor_at(model, name)
    assert isinstance(layer, WeightedLayer)
    if tensor.is_meta:  # which holds nothing to compare
        return False
    before, marked = tensor.clone(), tensor.fill_(_MARK).clone()
    for target in layer.targets(owner, ()):
        target.store(torch.zeros(target.shape))
    is_written = not torch.equal(_tensor_at(model, name), marked)
    tensor.copy_(before)
    return is_written


def _tensor_at(model: CausalLM, name: str) -> Tensor:
    parent, _, key = name.rpartition(".")
    return getattr(model.get_submodule(parent), key)
