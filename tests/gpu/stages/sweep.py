"""Times the candidate tiles of one model's kernels, beside cuBLAS and cuDNN, and saves the winners."""

import contextlib
import functools
import sys

import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.runtime.errors import OutOfResources

from model_executor.kernels.triton import attention, linear, tiles, tuning
from tests.gpu.device import HALF, REHEARSING
from tests.gpu.stages.common import SIZES, arguments, record


def works_of(config):
    """Those that `runner.gpu_kernels` finds in such a model, which is too slow to build for this."""
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    matrices = (
        [(heads + 2 * kv_heads) * size, hidden],
        [hidden, heads * size],
        [inner, hidden],
        [hidden, inner],
    )
    for rows in linear.ROW_TILES:
        for index, matrix in enumerate(matrices):
            matmul = linear.Matmul(rows, HALF.dtype, *matrix, gated=index == 2)
            yield tuning.LinearWork(matmul, adds_residual=index % 2 == 1)
    for like_decode in (True, False):
        shape = attention.Heads(like_decode, HALF.dtype, HALF.dtype, size, heads // kv_heads)
        yield tuning.AttentionWork(shape, kv_heads, 16, SIZES.tuned_length)


def cudnn_microseconds(work, device):
    """Of the same prefill, with keys that are not paged."""
    counts = work.kv_heads * work.heads.group, work.kv_heads, work.kv_heads
    inputs = [HALF.randn(1, work.length, count, work.heads.features).transpose(1, 2) for count in counts]
    attend = functools.partial(F.scaled_dot_product_attention, *inputs, is_causal=True, enable_gqa=True)
    with sdpa_kernel(SDPBackend.MATH if REHEARSING else SDPBackend.CUDNN_ATTENTION):
        return tuning.microseconds(lambda _: attend(), 1, device)


def main():
    args, device, wrong = arguments(), HALF.randn(1).device, []
    works = list(works_of(SIZES.models[args.model]))
    for work in works:
        if args.compile_only:
            for run in work.trial(device).candidates.values():
                with contextlib.suppress(OutOfResources):
                    run(0)
            continue
        wrong += tuning.tune(work, device)
        tiles.save(args.results / "tiles.json")
        record(args.results, "tile", shape=str(work.shape), **tiles.find(device, work.shape)._asdict())
    if not args.compile_only:
        record(args.results, "cudnn", model=args.model, microseconds=cudnn_microseconds(works[-1], device))
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
