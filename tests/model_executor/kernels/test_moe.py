"""The mixture of experts, on every backend."""

import importlib
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compilation.ops import reference
from compilation.ops.packing import packed_shape
from model_executor.kernels import cpu
from tests.support.kernel_cases import Target, assert_matches, assert_result_matches, pack_weight
from tests.support.marks import slow

# NumPy warns about the infinities and NaN that a GPU handles quietly.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ON_GPU = [Target("triton", "cuda", dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]


@pytest.fixture(
    params=[
        Target("cpu"),
        slow(Target("triton")),
        Target("triton", dtype=torch.float16),
        *(pytest.param(target, marks=pytest.mark.gpu) for target in ON_GPU),
    ],
    ids=lambda target: f"{target.backend}-{target.device}-{target.dtype}",
)
def target(request, cache_root):
    torch.manual_seed(0)
    if request.param.backend == "cpu":
        cpu.load(CompileCache(CompilationConfig(cache_dir=str(cache_root))))
    elif pytest.importorskip("triton").knobs.runtime.interpret != (request.param.device == "cpu"):
        pytest.skip("Triton runs either under its interpreter or on a GPU")
    else:
        importlib.import_module("model_executor.kernels.triton")
    return request.param


def packed(stack, parts):
    shape = packed_shape(parts, stack.shape[1] // parts, stack.shape[2], cpu.panel_width())
    result = stack.new_empty(len(stack), *shape)
    for matrix, panels in zip(stack, result, strict=True):
        pack_weight(matrix, panels)
    return result


@dataclass
class Mixture:
    target: Target
    experts: int = 7
    top_k: int = 3
    renormalize: bool = True
    activation: str = "silu"
    hidden: int = 72
    inner: int = 43
    # Of the CPU kernel's weights; Triton's have the type of the activations.
    packed_dtype: torch.dtype = torch.float16

    def __post_init__(self):
        shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        self.plain = self.weights = [self.target.randn(self.experts, *s) * s[1] ** -0.5 for s in shapes]
        if self.target.backend == "cpu":
            self.plain = gate_up, down = [stack.to(self.packed_dtype) for stack in self.plain]
            self.weights = packed(gate_up, 2), packed(down, 1)
        self.options = self.top_k, self.renormalize, self.activation

    def inputs(self, tokens):
        """Both are strided views."""
        return [self.target.randn(tokens, width + 16)[:, 16:] for width in (self.hidden, self.experts)]

    def run(self, x, logits):
        return self.target.kernel("mixture_of_experts")(x, logits, *self.weights, *self.options)

    def expected(self, x, logits):
        return reference.mixture_of_experts(x, logits, *self.plain, *self.options)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (1, {}),
        (5, {"renormalize": False, "activation": "gelu_tanh", "packed_dtype": torch.float16}),
        (70, {"experts": 2, "top_k": 2, "packed_dtype": torch.float32}),
        (9, {"experts": 1, "top_k": 1, "renormalize": False}),
        (3, {"experts": 128, "top_k": 8, "hidden": 32, "inner": 16}),
        (40, {"inner": 130}),
    ],
    ids=str,
)
def test_kernel_equals_reference(target, tokens, options):
    mixture = Mixture(target, **options)
    inputs = mixture.inputs(tokens)
    assert_result_matches(mixture.run(*inputs), mixture.expected(*inputs))


@pytest.mark.compiles
def test_ties_go_to_the_first_experts_and_large_logits_do_not_overflow(target):
    mixture = Mixture(target, renormalize=False)
    x, logits = mixture.inputs(100)
    logits.fill_(500)
    assert_result_matches(mixture.run(x, logits), mixture.expected(x, logits))


@pytest.mark.compiles
def test_a_row_depends_on_no_other_not_even_on_nan(target, monkeypatch):
    # Triton's interpreter multiplies with NumPy, whose BLAS may sum each row of a tile in another order.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("...ij,...jk", a, b).astype(dtype))
    mixture = Mixture(target)
    x, logits = mixture.inputs(40)
    clean = mixture.run(x, logits)
    assert torch.equal(mixture.run(x[-1:], logits[-1:]), clean[-1:])
    x[:20], logits[:10], logits[10:20, ::2] = torch.nan, torch.nan, torch.nan
    logits[20], logits[21] = torch.inf, -torch.inf
    poisoned = mixture.run(x, logits)
    assert poisoned[:20].isnan().all()
    assert torch.equal(poisoned[22:], clean[22:])


@pytest.mark.compiles
@pytest.mark.parametrize("target", [Target("cpu")], indirect=True)
def test_cpu_kernel_gives_the_same_bits_on_any_threads_and_has_a_packed_reference(target):
    mixture, before = Mixture(target), torch.get_num_threads()
    inputs = mixture.inputs(60)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(mixture.run(*inputs))
    torch.set_num_threads(before)
    assert torch.equal(*results)
    assert_matches(results[0], reference.mixture_of_experts(*inputs, *mixture.weights, *mixture.options))


@pytest.mark.compiles
@pytest.mark.parametrize("target", [Target("cpu")], indirect=True)
def test_cpu_kernel_refuses_what_it_would_misread(target):
    mixture = Mixture(target)
    x, logits = mixture.inputs(2)
    with pytest.raises(ValueError, match="not packed"):
        mixture.run(x, logits[:, 1:])
    with pytest.raises(ValueError, match="cannot route"):
        mixture.run(x, logits[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("target", ON_GPU[:1], indirect=True)
@pytest.mark.parametrize("tokens", [1, 700])
def test_a_captured_call_follows_the_routing_at_replay(target, tokens):
    mixture = Mixture(target, experts=128, top_k=8, hidden=2048, inner=768)
    inputs = mixture.inputs(tokens)
    mixture.run(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = mixture.run(*inputs)
    for _ in range(2):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        assert_matches(out, mixture.expected(*inputs))
