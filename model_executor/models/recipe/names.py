"""The checkpoint's names for an imported model's tensors, whose own paths hold only numbers such as p5."""

import re

from torch import nn

from compilation.program import module_state
from model_executor.models.recipe.weights import ImportedLinear, Named


def checkpoint_names(model: nn.Module) -> dict[str, str]:
    """By path. A tensor that no checkpoint has, such as a table of rotations, keeps the end of its path."""
    names = {path: re.sub(r".*\.p\d+\.", "", path) for path in module_state(model)}
    for prefix, part in model.named_modules():
        if isinstance(part, ImportedLinear):
            weights = part.weights
        elif isinstance(named := getattr(part, "named", None), Named):
            weights = [named]
        else:
            continue
        stored = [each.recipe.renamed.get(each.name, each.name) for each in weights]
        layer = _joined([name.removesuffix(".weight") for name in stored])
        for own in module_state(part):
            names[f"{prefix}.{own}"] = stored[0] if own == "value" else f"{layer}.{own}"
    return names


def _joined(layers: list[str]) -> str:
    """Of those that one matmul computes, as in mlp.gate_proj+up_proj."""
    parent = layers[0].rpartition(".")[0] + "."
    return "+".join([layers[0], *(layer.removeprefix(parent) for layer in layers[1:])])
