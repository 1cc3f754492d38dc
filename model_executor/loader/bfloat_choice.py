"""At -O3, chooses for each kind of bf16 matrix its layout and the instructions that multiply it.

The choice holds for all buckets. A second layout would double the weights' memory, and a second instruction
would make the last bits of a result depend on its batch.
"""

import functools
import json
import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from compilation.cache.factors import library_factors, package_checksum
from compilation.cache.store import CompileCache
from compilation.ops.bfloat import BFLOAT_BITS, EXACT_GROUP, ROUNDING_GROUP, UNTILED_GROUP, BFloatCoding
from model_executor.config import RunnerConfig
from model_executor.formats.base import BFloatKind
from model_executor.formats.bfloats import BFloatMatrix
from model_executor.kernels import cpu
from model_executor.kernels.cpu import processor
from model_executor.kernels.cpu.bfloat_tuning import Memory, relative_speeds
from model_executor.kernels.cpu.tuning import TIMED_ROWS
from model_executor.loader.memory import HugePageAllocator
from model_executor.models.base import CausalLM
from model_executor.platforms.cores import usable_cores

logger = logging.getLogger(__name__)

# To displace the default, a coding needs this speed on average, and this in every bucket.
_LEAST_MEAN_SPEED, _LEAST_SPEED = 1.03, 0.9
# More than any processor's cache holds.
_MOST_WEIGHTS = 1 << 30
_ARITHMETIC = {EXACT_GROUP: "fp32", ROUNDING_GROUP: "bf16", UNTILED_GROUP: "bf16 without AMX"}


def choose_bfloat_codings(
    outline: CausalLM, config: RunnerConfig, cache: CompileCache
) -> dict[BFloatKind, BFloatCoding]:
    """`outline` is the model without memory. As for a program, no limit on batches is part of the key."""
    tower = set(outline.image_encoder.modules()) if outline.image_encoder else set()
    matrices = [part for part in outline.modules() if isinstance(part, BFloatMatrix) and part not in tower]
    kinds = dict.fromkeys(matrix.kind for matrix in matrices)
    choices = {kind: codings for kind in kinds if len(codings := _candidates(kind.default, config)) > 1}
    if not choices:
        return {}
    if config.kv_transfer is not None or config.cache.kv_offloading_dir:
        logger.info("The bf16 matrices keep their default codings, as engines that share blocks must agree.")
        return {}
    num_weights = min(sum(math.prod((*x.stack, x.features, x.depth)) for x in matrices), _MOST_WEIGHTS)
    # A pooling model never decodes.
    row_counts = TIMED_ROWS[-1:] if outline.spec.pooling else TIMED_ROWS

    def build(folder: Path) -> None:
        _load_kernels({coding for codings in choices.values() for coding in codings}, cache)
        chosen = [_fastest(kind, codings, row_counts, num_weights) for kind, codings in choices.items()]
        (folder / "codings.json").write_text(json.dumps(chosen))

    def load(folder: Path) -> dict[BFloatKind, BFloatCoding]:
        stored = json.loads((folder / "codings.json").read_text())
        return {kind: BFloatCoding(*coding) for kind, coding in zip(choices, stored, strict=True)}

    factors = {
        **library_factors(torch.device("cpu")),
        "source": package_checksum("model_executor.kernels.cpu"),
        "choices": list(choices.items()),
        "rows": row_counts,
        "weights": num_weights,
    }
    return cache.fetch("codings", factors, build, load)


def _candidates(default: BFloatCoding, config: RunnerConfig) -> list[BFloatCoding]:
    """The default comes first. None rounds what it does not, and `compress_weights` fixes the layout."""
    layouts = BFLOAT_BITS if config.kernel.compress_weights is None else [default.bits]
    groups = [default.group]
    # Ranks may choose differently, and must still get the same bits from a matrix that each has, as a router.
    if default.group == ROUNDING_GROUP and config.shard.size == 1:
        groups += [*[UNTILED_GROUP] * processor.has_tiles_and_dots(), EXACT_GROUP]
    codings = [BFloatCoding(bits, group) for bits in layouts for group in groups]
    return [default, *(coding for coding in codings if coding != default)]


def _load_kernels(codings: set[BFloatCoding], cache: CompileCache) -> None:
    loaders = [functools.partial(cpu.load_bfloat, cache, *coding) for coding in codings]
    with ThreadPoolExecutor(usable_cores()) as builders:
        try:
            for built in [*map(builders.submit, loaders), builders.submit(cpu.load_bfloat_packing, cache)]:
                built.result()
        except BaseException:
            cache.abandon()
            raise


def _fastest(
    kind: BFloatKind, codings: Sequence[BFloatCoding], row_counts: Sequence[int], num_weights: int
) -> BFloatCoding:
    allocator = HugePageAllocator()
    memory = Memory(allocator, allocator.reserve, num_weights)
    speeds = relative_speeds(kind.features, kind.depth, codings, row_counts, memory)
    better = [
        coding
        for coding, speed in speeds.items()
        if speed.is_steady and speed.mean >= _LEAST_MEAN_SPEED and speed.least >= _LEAST_SPEED
    ]
    best = max(better, key=speeds.__getitem__, default=kind.default)
    logger.info(
        "Matrices of %d inputs and %d outputs get %s. Relative to the default, the mean speed is %s.",
        kind.depth,
        kind.features,
        _name(best),
        ", ".join(f"{speed.mean:.2f} for {_name(each)}" for each, speed in speeds.items()),
    )
    return best


def _name(coding: BFloatCoding) -> str:
    return f"{coding.bits} bits in {_ARITHMETIC[coding.group]}"
