"""Chooses among the Triton kernels before a model is traced: their tiles, and whether to fuse its matmuls."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from compilation.cache.factors import library_factors, package_checksum
from compilation.cache.store import CompileCache
from model_executor.config import RunnerConfig
from model_executor.formats.floats import PlainMatrix
from model_executor.kernels.triton import attention, linear, tiles
from model_executor.kernels.triton.layout import next_power_of_2
from model_executor.kernels.triton.tuning import AttentionWork, LinearWork, Work, fusing_pays, tune
from model_executor.layers.context import BuildContext
from model_executor.layers.linear import Linear
from model_executor.loader.build import LoadingModel
from model_executor.models.base import CausalLM

logger = logging.getLogger(__name__)


def choose_kernels(loading: LoadingModel, config: RunnerConfig, cache: CompileCache) -> None:
    model, context = loading.model, loading.context
    passes, fuses = config.compilation.pass_config, config.kernel.fuse_decode_matmuls
    matmuls = linear_works(model, context)
    # An adapter or a sum over ranks stands between a matmul and what it was measured with.
    could_pay = passes.fuse_norm_matmul and not config.lora.enable_lora and config.shard.size == 1
    if passes.tune_kernels:
        loading.wait()  # or their copies would be timed too
        timed = matmuls if fuses or (fuses is None and could_pay) else []
        _tune([*dict.fromkeys(timed), *attention_works(model, context)], context.device, cache)
    if fuses is None:
        fuses = bool(could_pay) and fusing_pays(matmuls, context.device)
    for matrix in _plain_matrices(model, context):
        matrix.is_fused = fuses
    if matmuls:
        logger.info("Decode matmuls use %s.", "the fused Triton kernel" if fuses else "cuBLAS")


def linear_works(model: CausalLM, context: BuildContext) -> list[LinearWork]:
    """One for each matrix of the layers, and each of the kernel's heights."""
    works = []
    for matrix in _plain_matrices(model, context):
        gated = matrix.parts == 2
        features = matrix.features // (1 + gated)
        for rows in linear.ROW_TILES:
            matmul = linear.Matmul(rows, context.activation_dtype, features, matrix.depth, gated)
            works.append(LinearWork(matmul, adds_residual=matrix.features == model.spec.hidden_size))
    return works


def attention_works(model: CausalLM, context: BuildContext) -> list[AttentionWork]:
    """The candidates suit 16-bit heads of up to 256 features, with a cache of the same type."""
    spec, dtype, kv_format = model.spec, context.activation_dtype, context.kv_format
    is_plain = dtype.itemsize == 2 and str(dtype) == f"torch.{kv_format.dtype}" and spec.head_dim <= 256
    if context.ops.attention_backend != "triton" or not is_plain:
        return []
    query_heads, kv_heads = (
        max(each // context.shard.size, 1) for each in (spec.num_heads, spec.num_kv_heads)
    )
    sizes = dtype, dtype, max(next_power_of_2(spec.head_dim), 16), query_heads // kv_heads
    length = min(AttentionWork.length, context.max_model_len)
    return [
        AttentionWork(attention.Heads(like_decode, *sizes), kv_heads, kv_format.block_size, length)
        for like_decode in (True, False)
    ]


def _plain_matrices(model: CausalLM, context: BuildContext) -> list[PlainMatrix]:
    """The output projection has nothing to fuse with."""
    layers = [layer for layer in model.modules() if isinstance(layer, Linear) and layer is not model.lm_head]
    matrices = [layer.matrix for layer in layers if isinstance(layer.matrix, PlainMatrix)]
    return [matrix for matrix in matrices if matrix.weight.dtype == context.activation_dtype]


def _tune(works: Sequence[Work], device: torch.device, cache: CompileCache) -> None:
    def build(folder: Path) -> None:
        logger.info("Timing the tiles of %d kernels.", len(works))
        for work in works:
            tune(work, device)
        (folder / "tiles.json").write_text(json.dumps([tiles.find(device, work.shape) for work in works]))

    def load(folder: Path) -> None:
        for work, measured in zip(works, json.loads((folder / "tiles.json").read_text()), strict=True):
            tiles.record(device, work.shape, tiles.Measured(*measured))

    factors = {
        **library_factors(device),
        "gpu_name": tiles.gpu_name(device),
        "source": package_checksum("model_executor.kernels.triton"),
        "works": repr(works),
    }
    cache.fetch("tiles", factors, build, load)
