"""Each coding of quantized weights on a real device."""

import importlib

import pytest
import torch

from tests.support.kernel_cases import Target
from tests.support.quantized_triton_cases import CODING_CASES, FP8_CASES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", CODING_CASES + FP8_CASES, ids=str)
def test_kernels_equal_their_references(case, dtype):
    if case in FP8_CASES and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU cannot multiply FP8")
    importlib.import_module("model_executor.kernels.triton")
    torch.manual_seed(0)
    case.check(Target("triton", "cuda", dtype))
