"""At -O3, chooses for each kind of bf16 matrix its layout and the instructions that multiply it.

The choice holds for all buckets. A second layout would double the weights' memory, and a second instruction
would make the last bits of a result depend on its batch.
"""

import functools
import itertools
import json
import logging
import statistics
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
    """`outline` is the model without memory. Experts and a vision tower keep the defaults."""
    tower = set(outline.image_encoder.modules()) if outline.image_encoder else set()
    matrices = [part for part in outline.modules() if isinstance(part, BFloatMatrix) and part not in tower]
    kinds = dict.fromkeys(matrix.kind for matrix in matrices if not matrix.stack)
    choices = {kind: codings for kind in kinds if len(codings := _candidates(kind.default, config)) > 1}
    if not choices:
        return {}
    num_weights = min(sum(each.features * each.depth for each in matrices), _MOST_WEIGHTS)
    # A pooling model never decodes.
    most_decoded = 0 if outline.spec.pooling else config.max_num_seqs
    row_counts = [*(rows for rows in TIMED_ROWS[:-1] if rows <= most_decoded), TIMED_ROWS[-1]]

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
        "threads": torch.get_num_threads(),
        "choices": list(choices.items()),
        "rows": row_counts,
        "weights": num_weights,
    }
    return cache.fetch("codings", factors, build, load)


def _candidates(default: BFloatCoding, config: RunnerConfig) -> list[BFloatCoding]:
    """The default comes first. None rounds what it does not, and `compress_weights` fixes the layout."""
    layouts, groups = (
        BFLOAT_BITS if config.kernel.compress_weights is None else [default.bits],
        [default.group],
    )
    if default.group == ROUNDING_GROUP:
        groups += [*[UNTILED_GROUP] * processor.has_tiles_and_dots(), EXACT_GROUP]
    return list(
        dict.fromkeys([default, *itertools.starmap(BFloatCoding, itertools.product(layouts, groups))])
    )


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
    means = {coding: statistics.geometric_mean(own) for coding, own in speeds.items()}
    better = [
        each for each in codings if means[each] >= _LEAST_MEAN_SPEED and min(speeds[each]) >= _LEAST_SPEED
    ]
    best = max(better, key=means.__getitem__, default=kind.default)
    logger.info(
        "Matrices of %d inputs and %d outputs get %s. The mean speeds are: %s.",
        kind.depth,
        kind.features,
        _name(best),
        ", ".join(f"{speed:.2f} for {_name(each)}" for each, speed in means.items()),
    )
    return best


def _name(coding: BFloatCoding) -> str:
    return f"{coding.bits} bits in {_ARITHMETIC[coding.group]}"
