"""`conv`, `scan` and the models with other state than plain attention, on a real device."""

import importlib

import pytest
import torch

from tests.gpu.device import TRITON
from tests.support import oracle, zoo
from tests.support.kernel_cases import Target
from tests.support.recurrent_cases import (
    DECODE,
    FULL_SIZE_SCANS,
    MIXED,
    RECURRENT_CASES,
    check_conv,
    check_scan,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def target(request):
    importlib.import_module("model_executor.kernels.triton")
    torch.manual_seed(0)
    return Target("triton", "cuda", request.param)


@pytest.mark.parametrize("case", RECURRENT_CASES, ids=str)
def test_a_kernel_equals_its_reference(case, target):
    case.check(target)


@pytest.mark.parametrize(
    "sequences", [MIXED, DECODE, [(0, 700, {350: 4, 699: 0})]], ids=["mixed", "decode", "long"]
)
def test_at_full_size(target, sequences):
    check_conv(target, sequences, channels=8192, width=4)
    for sizes in FULL_SIZE_SCANS.values():
        check_scan(target, sequences, **sizes)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "jamba", "mamba2", "deepseek_v3"])
def test_an_engine_equals_transformers(tmp_path, model_type):
    model = zoo.save(tmp_path, model_type)
    with zoo.start(model, 2, compilation={"cudagraph_capture_sizes": [1, 4]}, **TRITON) as llm:
        for _ in range(2):
            oracle.assert_float32_promise(model, oracle.generate(llm, oracle.random_prompts([20, 1, 3]), 3))
