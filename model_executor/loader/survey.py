"""Builds a model without memory, to say what it will need before any weight is fetched."""

from dataclasses import dataclass

import torch

from kv.layout import StateLayout
from model_executor.checkpoint import QUANTIZED, Checkpoint, CheckpointError
from model_executor.config import RunnerConfig
from model_executor.layers.context import BuildContext, state_layout
from model_executor.loader.build import build_context, build_model
from model_executor.loader.plain import find_plain_tensors
from model_executor.loader.stored import ListedLayers
from model_executor.loader.targets import targets_of
from model_executor.loader.weights import matrix_dtype, stored_layers
from model_executor.models.registry import model_class
from model_executor.models.selection import spec_for
from model_executor.models.spec import ModelSpec


@dataclass(frozen=True)
class Survey:
    """Of one rank."""

    spec: ModelSpec
    context: BuildContext
    weight_bytes: int
    state: StateLayout

    def state_bytes(self, num_tokens: int) -> int:
        pools = zip(self.state.pools(0), self.state.block_bytes, strict=True)
        return sum(pool.held_by(num_tokens) * size for pool, size in pools)


def survey(config: RunnerConfig) -> Survey:
    """Raises what loading would, as far as the names and shapes of the tensors tell."""
    options = config.model
    checkpoint = Checkpoint(options.model, options.revision, config.load.download_dir, options.hf_token)
    spec, is_dummy = spec_for(checkpoint, config), config.load.load_format == "dummy"
    layers = stored_layers(checkpoint, config, spec)
    headers = {} if is_dummy else checkpoint.tensor_headers()
    dtype = getattr(torch, spec.checkpoint_dtype or "float32") if is_dummy else matrix_dtype(headers)
    dtype = (isinstance(layers, ListedLayers) and layers.dtype) or dtype
    context = build_context(config, spec, torch.device("meta"), dtype, layers)
    model = build_model(model_class(spec), spec, context)
    model.plain_tensors = find_plain_tensors(model)
    for name, target in targets_of(model, headers).items():
        if is_dummy or (name in headers and headers[name].dtype == QUANTIZED):
            continue
        if name not in headers:
            raise CheckpointError(f"the weights of {checkpoint.name!r} lack the tensor {name}")
        if (shape := headers[name].shape) != target.shape:
            raise CheckpointError(
                f"{name} has the shape {list(shape)}, but config.json implies {list(target.shape)}"
            )
    # Layers share their rotary table.
    sizes = {
        tensor.untyped_storage(): tensor.nbytes
        for tensor in (*model.parameters(), *model.buffers())
        if not hasattr(tensor, "is_reserve")
    }
    return Survey(spec, context, sum(sizes.values()), state_layout(model))
