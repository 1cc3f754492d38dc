"""Hands a model to the compiler: which sizes vary, and what its code depends on."""

import dataclasses
import functools

import torch
from torch import Tensor, nn

from compilation.cache.entry import checksum
from compilation.compiler import Compiler, Forward
from compilation.config import CompilationMode, code_shaping_values
from compilation.passes import PassContext
from compilation.shapes import Dim
from compilation.tracing import Traceable
from kv.layout import CacheLayout
from kv.tensors import allocate_caches
from model_executor.config import RunnerConfig
from model_executor.kernels.cpu.tuning import Matmul, tune
from model_executor.layers.batch import Batch
from model_executor.layers.context import weighted_layers
from model_executor.layers.linear import Linear
from model_executor.layers.matrix import MatrixFormat
from model_executor.loader.build import LoadingModel
from model_executor.models.base import CausalLM

# Inductor tunes dynamic code for the size that it was traced at.
_TRACED_TOKENS = 67
# Inductor assumes this of a tensor that is written in place, so a smaller pool gets a spare block.
MIN_BLOCKS = 2


class FlatModel(nn.Module):
    """Takes the fields of a batch, then each layer's keys and values."""

    def __init__(self, model: CausalLM, needed_rows: Tensor | None) -> None:
        super().__init__()
        self.model = model
        # The model does not read it, but a pass may.
        self.register_buffer("needed_rows", needed_rows)

    def forward(self, *tensors: Tensor) -> Tensor:
        batch, caches = Batch(*tensors[:6]), tensors[6:]
        return self.model(batch, list(zip(caches[::2], caches[1::2], strict=True)))


def traceable(
    model: CausalLM,
    config: RunnerConfig,
    layout: CacheLayout,
    device: torch.device,
    needed_rows: Tensor | None = None,
) -> Traceable:
    """Its example step is all padding, so it is safe to run."""
    assert config.model.max_model_len is not None
    most_tokens = config.max_num_batched_tokens
    tokens, seqs = Dim("tokens", 1, most_tokens), Dim("sequences", 1, most_tokens)
    num_tokens, num_seqs = min(_TRACED_TOKENS, most_tokens), min(3, most_tokens)

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    batch = Batch(
        token_ids=zeros(num_tokens, dtype=torch.int64),
        positions=zeros(num_tokens, dtype=torch.int64),
        slots=zeros(num_tokens, dtype=torch.int64) - 1,
        block_tables=zeros(num_seqs, -(-config.model.max_model_len // layout.block_size)),
        query_starts=zeros(num_seqs + 1),
        seq_lens=zeros(num_seqs),
    )
    caches = [tensor for pair in allocate_caches(layout, 5, device) for tensor in pair]
    # The pool's size is no part of the code: it is measured after compiling, and differs between starts.
    blocks = Dim("blocks", MIN_BLOCKS, 2**31 - 1, per_step=False)
    dims = [
        tokens,
        tokens,
        tokens,
        seqs,
        Dim("query_starts", 2, most_tokens + 1),
        seqs,
        *[blocks] * len(caches),
    ]
    return Traceable(FlatModel(model, needed_rows), [*batch, *caches], dims, tokens)


def compile_model(
    compiler: Compiler, loading: LoadingModel, config: RunnerConfig, needed_rows: Tensor
) -> Forward:
    model, context, layout = loading.model, loading.context, loading.layout
    spec = dataclasses.asdict(model.spec)
    del spec["checkpoint_dtype"]  # only a claim; the types in use follow
    factors = {
        **code_shaping_values(config),
        "architecture": {**spec, "class": type(model).__qualname__},
        "dtypes": [str(context.weight_dtype), str(context.activation_dtype), layout.dtype],
        "quantization": _quantization(model),
        "panel_width": context.ops.panel_width,
        "heads_first": layout.heads_first,
    }
    if config.compilation.mode is CompilationMode.STOCK_TORCH_COMPILE:  # it compiles by running
        loading.wait()
    target = traceable(model, config, layout, context.device, needed_rows)
    tuner = functools.partial(_tune_matmuls, loading) if context.ops.backend == "cpu" else None
    return compiler.compile(
        dataclasses.replace(target, wait_until_idle=loading.weights.result),
        PassContext(context.ops, context.device, context.activation_dtype, "needed_rows", tuner),
        factors,
        packages=["model_executor", "kv"],
    )


def _quantization(model: CausalLM) -> str:
    """A checkpoint chooses for each layer, and no option shows that."""
    formats = (
        (name, value.scheme)
        for name, layer in weighted_layers(model)
        for value in vars(layer).values()
        if isinstance(value, MatrixFormat) and value.scheme
    )
    return checksum(repr(list(formats)).encode())


def _tune_matmuls(loading: LoadingModel) -> tuple[int, ...]:
    loading.wait()
    layers = [layer for layer in loading.model.modules() if isinstance(layer, Linear)]
    return tune([_matmul_of(layer) for layer in layers if layer is not loading.model.lm_head])


def _matmul_of(layer: Linear) -> Matmul:
    if layer.scales is None:
        return Matmul(layer.in_features, layer.weight)
    rounds = layer.quantize_input is not None
    return Matmul(layer.in_features, layer.weight, layer.scales, *layer.quantization, rounds)
