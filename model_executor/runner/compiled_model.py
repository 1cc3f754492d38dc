"""Hands a model to the compiler: which sizes vary, and what its code depends on."""

import dataclasses
import functools
from pathlib import Path

import torch

from compilation.cache.entry import checksum
from compilation.compiler import Compiler, Forward
from compilation.config import CompilationMode, code_shaping_values
from compilation.passes import PassContext
from compilation.shapes import Dim
from compilation.tracing import Traceable
from kv.tensors import allocate_state
from model_executor.config import RunnerConfig
from model_executor.formats.base import Matrix
from model_executor.kernels.cpu.tuning import tune
from model_executor.layers.linear import Linear
from model_executor.loader.build import LoadingModel
from model_executor.runner.signature import FlatModel

# Inductor tunes dynamic code for the size that it was traced at.
_TRACED_TOKENS = 67
# Inductor assumes this of a tensor that is written in place, so a smaller pool gets a spare block.
MIN_BLOCKS = 2


def traceable(model: FlatModel, most_tokens: int, device: torch.device) -> Traceable:
    """Its example step is all padding, so it is safe to run."""
    inputs, layout = model.signature.inputs, model.signature.layout
    dims = {name: Dim(name, 1, most_tokens) for name in ("tokens", "sequences")}
    dims["query_starts"] = Dim("query_starts", 2, most_tokens + 1)
    step = [each.padded(min(_TRACED_TOKENS, most_tokens), min(3, most_tokens), device) for each in inputs]
    # A pool's size is no part of the code: it is measured after compiling, and differs between starts.
    blocks = [Dim(f"blocks_{pool}", MIN_BLOCKS, 2**31 - 1, per_step=False) for _, pool in layout.tensors]
    examples = [*step, *allocate_state(layout, layout.pools(5), device)]
    return Traceable(model, examples, [*(dims[each.dim] for each in inputs), *blocks], dims["tokens"])


def compile_model(
    compiler: Compiler, loading: LoadingModel, flat: FlatModel, config: RunnerConfig
) -> Forward:
    model, context = loading.model, loading.context
    spec = dataclasses.asdict(dataclasses.replace(model.spec, recipe=None, pooling=None, vision=None))
    del spec["checkpoint_dtype"]  # only a claim; the types in use follow
    # A checkpoint chooses a format for each layer, and no option shows that.
    formats = [(name, part.cache_key) for name, part in model.named_modules() if isinstance(part, Matrix)]
    factors = {
        **code_shaping_values(config),
        "architecture": {**spec, "class": type(model).__qualname__},
        "dtypes": [str(context.weight_dtype), str(context.activation_dtype), context.kv_format.dtype],
        "formats": checksum(repr(formats).encode()),
        "state": checksum(repr(flat.signature.layout).encode()),
        "images": context.images is not None,
        "panel_width": context.ops.panel_width,
    }
    if config.compilation.mode is CompilationMode.STOCK_TORCH_COMPILE:  # it compiles by running
        loading.wait()
    target = traceable(flat, config.max_num_batched_tokens, context.device)
    if recipe := model.spec.recipe:
        quoted = {Path(body.file) for body in recipe.bodies}
        target = dataclasses.replace(target, quoted_files=quoted, is_straight=True)
    tuner = functools.partial(_tune_matmuls, loading) if context.ops.backend == "cpu" else None
    return compiler.compile(
        dataclasses.replace(
            target, wait_until_idle=loading.weights.result, shown_names=lambda: _shown_names(flat)
        ),
        PassContext(context.ops, context.device, context.activation_dtype, "needed_rows", tuner),
        factors,
        packages=["model_executor", "kv"],
    )


def _shown_names(flat: FlatModel) -> dict[int | str, str]:
    names: dict[int | str, str] = dict(enumerate(flat.signature.argument_names()))
    if flat.model.spec.recipe:
        from model_executor.models.recipe.names import checkpoint_names  # A built-in family needs no recipes.

        names.update(checkpoint_names(flat).items())
    return names


def _tune_matmuls(loading: LoadingModel, weight: torch.Tensor) -> list[int]:
    loading.wait()
    model = loading.model
    layers = [layer for layer in model.modules() if isinstance(layer, Linear) and layer is not model.lm_head]
    return tune([matmul for layer in layers if (matmul := layer.matrix.to_tune())], weight)
