"""Launches the kernels at awkward sizes, for compute-sanitizer to watch."""

import os

# Otherwise a stray access would land in the same allocation.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

from tests.gpu.device import HALF
from tests.support.fused_sampler_cases import SAMPLER_CASES
from tests.support.kernel_cases import CASES
from tests.support.quantized_triton_cases import WEIGHT_CASES
from tests.support.triton_linear_cases import LINEAR_CASES

NAMES = {
    "partial_with_norms",
    "mixed",
    "window_decode",
    "norm_gate-1",
    "norm_gate-5",
    "one_tile",
    "two_tiles",
}

if __name__ == "__main__":
    for case in [
        *(case for case in CASES + LINEAR_CASES + SAMPLER_CASES if case.name in NAMES),
        WEIGHT_CASES[0],
    ]:
        print(case)
        case.check(HALF)
