"""Kernels that could race give the same bits every time, with every multiprocessor busy."""

import pytest
import torch

from compilation.graphs.cuda import CudaGraphBackend
from model_executor.kernels.triton import linear, quantized
from model_executor.step import SamplingSpec
from tests.gpu.device import HALF, REHEARSING
from tests.support import fused_sampler_cases
from tests.support.kernel_cases import EPS, norm_weight
from tests.support.quantized_triton_cases import linear_inputs

pytestmark = pytest.mark.gpu

REPEATS, WIDTH = (2, 32) if REHEARSING else (200, 4096)


def count_differing(run, expected):
    return sum(not torch.equal(run(), expected) for _ in range(REPEATS))


@pytest.mark.parametrize("tokens", [16, WIDTH // 2 + 49])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_matmul_repeats(monkeypatch, bits, tokens):
    inputs = linear_inputs(HALF, tokens, features=WIDTH, depth=WIDTH, bits=bits, group=32)

    def run():
        return HALF.kernel("quantized_linear")(*inputs)

    expected = run()
    assert count_differing(run, expected) == 0
    # If this is 0 for every shape on sm_90, the loads can be pipelined there too.
    monkeypatch.setattr(quantized, "has_wgmma", lambda device: False)
    print(f"With pipelined loads, {count_differing(run, expected)} of {REPEATS} results differ.")


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_chain_of_dependent_launches_repeats_what_plain_ones_give(monkeypatch, tokens):
    x, norm = HALF.randn(tokens, WIDTH), norm_weight(HALF, WIDTH)
    gate_up, down = (HALF.randn(parts * WIDTH, WIDTH) * WIDTH**-0.5 for parts in (2, 1))

    def chain():
        rows = x
        for _ in range(2 if REHEARSING else 8):
            inner = linear.fused_linear(rows, gate_up, WIDTH, norm=norm, eps=EPS, activation="silu")
            rows = linear.fused_linear(inner, down, WIDTH, residual=rows)
        return rows

    backend = CudaGraphBackend()
    with backend.capturing():
        chain()
        graph, out = backend.capture(chain)
    monkeypatch.setattr(linear, "has_dependent_launch", lambda device: False)
    for _ in range(REPEATS):
        x.normal_()  # so that a read that comes too early finds other values
        graph.replay()
        assert torch.equal(out, chain())


def test_a_seeded_draw_repeats():
    rows, vocab_size = WIDTH // 16, 8 * WIDTH
    sampler, logits = fused_sampler_cases.fused(HALF, vocab_size, rows), HALF.randn(rows, vocab_size).float()
    specs = [SamplingSpec(1.0, top_k=row % 2 * 200, top_p=0.5, seed=row) for row in range(rows)]
    draws = {
        tuple(fused_sampler_cases.run(sampler, HALF, logits, specs)[0]) for _ in range(REPEATS // 10 + 2)
    }
    assert len(draws) == 1
