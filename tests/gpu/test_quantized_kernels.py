"""Quantized weights and caches on a real device."""

import importlib

import pytest
import torch

from compilation.ops import reference
from tests.support.kernel_cases import Target, assert_matches
from tests.support.quantized_triton_cases import (
    CACHE_CASES,
    WEIGHT_CASES,
    check_quantized_linear,
    experts_inputs,
    linear_inputs,
)

pytestmark = pytest.mark.gpu

BF16 = Target("triton", "cuda", torch.bfloat16)


@pytest.fixture(autouse=True)
def kernels():
    importlib.import_module("model_executor.kernels.triton")
    torch.manual_seed(0)


@pytest.mark.parametrize("case", WEIGHT_CASES + CACHE_CASES, ids=str)
def test_in_bf16(case):
    case.check(BF16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", [*WEIGHT_CASES[::3], *CACHE_CASES[::3], *CACHE_CASES[2::3]], ids=str)
def test_in_other_types(case, dtype):
    case.check(Target("triton", "cuda", dtype))


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("bits", [4, 8])
def test_linear_at_the_size_of_a_model(tokens, bits):
    check_quantized_linear(BF16, tokens=tokens, features=4096, depth=14336, bits=bits, group=128)


@pytest.mark.parametrize("op", ["quantized_linear", "quantized_experts"])
def test_captured_op_follows_its_inputs_at_replay(op):
    if op == "quantized_linear":
        inputs = linear_inputs(BF16, tokens=2, features=40, depth=1100, bits=4, group=32, bias=True)
    else:
        inputs = experts_inputs(BF16, tokens=2, bits=4, group=32)
    BF16.kernel(op)(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = BF16.kernel(op)(*inputs)
    for rows in inputs[: 1 if op == "quantized_linear" else 2]:
        rows.normal_()
    graph.replay()
    assert_matches(out, getattr(reference, op)(*inputs))
