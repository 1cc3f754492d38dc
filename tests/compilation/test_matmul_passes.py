"""The passes that fold work into a matmul, on graphs where that would be wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compilation.cache.store import CompileCache
from compilation.compiler import Compiler
from compilation.config import CompilationConfig
from compilation.ops import OpSet, find_kernel, reference
from compilation.ops.packing import packed_shape
from compilation.ops.quantized import to_words
from compilation.passes import PassContext
from compilation.report import CompileReport
from compilation.shapes import Dim
from compilation.tracing import Traceable
from tests.support.kernel_cases import pack_weight

pytestmark = pytest.mark.compiles

SIZE = 8
LINEAR, NORM, GATE, ADAPT = (
    find_kernel(name, "reference") for name in ("fused_linear", "rms_norm", "gated_activation", "add_lora")
)


class Toy(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Buffer(torch.empty(packed_shape(1, SIZE, SIZE, 4)))
        pack_weight(torch.randn(SIZE, SIZE), self.weight)
        self.halves = nn.Buffer(torch.randn(packed_shape(2, SIZE, SIZE, 4)))
        self.codes = nn.Buffer(torch.empty(packed_shape(1, SIZE, 8, 4), dtype=torch.int32))
        pack_weight(to_words(torch.randint(-9, 9, (SIZE, SIZE), dtype=torch.int8), 8), self.codes)
        self.scales = nn.Buffer(torch.rand(packed_shape(1, SIZE, 1, 4)))
        self.gain = nn.Buffer(torch.rand(SIZE))
        self.needed = nn.Buffer(torch.arange(16) % 3 == 1)
        self.slots = nn.Buffer(torch.arange(16, dtype=torch.int32) % 2 - 1)
        self.ranks = nn.Buffer(torch.tensor([[2]], dtype=torch.int32))
        self.down, self.up = nn.Buffer(torch.randn(1, 1, 1, SIZE, 16)), nn.Buffer(torch.randn(1, 1, 16, 16))

    def linear(self, x):
        return LINEAR(x, self.weight, SIZE)

    def norm(self, x):
        return NORM(x, self.gain, 0.1)

    def layer_norm(self, x):
        return F.layer_norm(x, [SIZE], self.gain, self.gain.sin(), 0.1)

    def adapt(self, base, x):
        return ADAPT(base, x, self.slots, self.ranks, self.down, self.up, [SIZE])

    def forward(self, x):
        return self.function(self, x)


def matches(function, name, **others):
    toy, report, tokens = Toy(function), CompileReport(), Dim("tokens", 1, 16)
    config = CompilationConfig(mode=3, backend="eager", splitting_ops=[], pass_config={name: True, **others})
    context = PassContext(
        OpSet(panel_width=4), torch.device("cpu"), torch.float32, "needed", lambda _: [1, 2]
    )
    target = Traceable(toy, [torch.zeros(5, SIZE)], [tokens], tokens)
    compiled = Compiler(config, CompileCache(config), report).compile(target, context, {})
    x = torch.randn(7, SIZE)
    rows = toy.needed[:7] if name == "drop_unsampled_rows" else slice(None)
    torch.testing.assert_close(compiled(x)[rows], toy(x)[rows])
    return report.pass_matches[name]


@pytest.mark.parametrize(
    ("dtype", "then", "count"),
    [
        (torch.bfloat16, Toy.linear, 1),
        (torch.float32, Toy.linear, 1),
        (torch.bfloat16, lambda _, x: x.sin(), 0),
    ],
    ids=["widened", "fp32", "read by a plain op"],
)
def test_an_embedding_gets_our_kernel_if_only_ours_read_it(dtype, then, count):
    def function(toy, x):
        return then(toy, F.embedding(x.argmax(1), toy.gain.outer(toy.gain).to(dtype)).float())

    assert matches(function, "fuse_embedding") == count


@pytest.mark.parametrize(("before", "count"), [(Toy.linear, 1), (lambda _, x: x.sin(), 0)])
def test_a_last_layer_norm_gets_our_kernel_after_a_matmul(before, count):
    assert matches(lambda toy, x: toy.layer_norm(before(toy, x)), "fuse_last_layer_norm") == count


def read_twice(step):
    def function(toy, x):
        inner = toy.linear(x) if step == "linear" else toy.norm(x)
        return (x + inner if step == "linear" else toy.linear(inner)) * inner

    return function


def input_changes_midway(step):
    def function(toy, x):
        source = x.sin()
        inner = toy.linear(source) if step == "linear" else toy.norm(source)
        source.mul_(3)
        return (x + inner if step == "linear" else toy.linear(inner)) * source

    return function


def in_parallel(changed):
    """Something is written between the two matmuls of one norm, as attention does."""

    def function(toy, x):
        source = x.sin()
        first = toy.linear(normed := toy.layer_norm(source))
        (source if changed == "input" else first).narrow(1, 0, 2).mul_(3)
        return first * toy.linear(normed)

    return function


def statistics_are_read(toy, x):
    normed, mean, _ = torch.native_layer_norm(x, [SIZE], None, None, 0.1)
    return toy.linear(normed) * mean


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda toy, x: x + toy.linear(x), 1),
        (lambda toy, x: toy.linear(x) + x.sin(), 1),
        (lambda toy, x: toy.linear(x) + toy.linear(x.sin()), 1),
        (lambda toy, x: toy.linear(x) + toy.linear(x.sin()) + x, 2),
        (lambda toy, x: x + (toy.linear(x) + toy.linear(x.sin())), 2),
        (lambda toy, x: x + toy.linear(x) + toy.linear(x.sin()), 2),
        (lambda toy, x: (both := toy.linear(x) + toy.linear(x.sin())) + x + both, 1),
        (lambda toy, x: toy.linear(x) + toy.gain, 0),
        (lambda toy, x: toy.linear(x) + 1, 0),
        (lambda toy, x: torch.add(toy.linear(x), x, alpha=2), 0),
        (read_twice("linear"), 0),
        (input_changes_midway("linear"), 0),
    ],
)
def test_residual(function, count):
    assert matches(function, "fuse_residual_matmul") == count


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda toy, x: toy.linear(toy.norm(toy.norm(x))), 1),
        (lambda toy, x: toy.linear(toy.layer_norm(x)), 1),
        (lambda toy, x: toy.linear(F.layer_norm(toy.norm(x), [SIZE])), 1),
        (lambda toy, x: toy.linear(F.layer_norm(x, [SIZE], None, toy.gain, 0.3)), 1),
        (in_parallel("result"), 2),
        (in_parallel("input"), 0),
        (statistics_are_read, 0),
        (read_twice("norm"), 0),
        (input_changes_midway("norm"), 0),
    ],
)
def test_norm(function, count):
    assert matches(function, "fuse_norm_matmul") == count


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda toy, x: toy.norm(x + toy.linear(toy.linear(x).sin())), 2),
        (lambda toy, x: toy.layer_norm(toy.linear(x)), 1),
        (lambda toy, x: toy.linear(toy.linear(x).cumsum(0)), 1),
        (lambda toy, x: x * toy.linear(x).mean(-1, keepdim=True), 1),
        (lambda toy, x: x * toy.linear(x).mean(0, keepdim=True), 0),
        (lambda toy, x: (y := toy.linear(x)) + y.flip(0), 0),
    ],
)
def test_only_rows_that_reach_no_other_are_dropped(function, count):
    assert matches(function, "drop_unsampled_rows") == count


def test_a_norm_that_is_also_the_residual_stays():
    def function(toy, x):
        return (normed := toy.norm(x)) + toy.linear(normed)

    assert matches(function, "fuse_norm_matmul", fuse_residual_matmul=True) == 0


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_an_activation_without_a_gate(activation):
    def function(toy, x):
        adapted = toy.adapt(toy.linear(normed := toy.layer_norm(x)), normed)
        inner = x + reference.activate(adapted, activation)
        two_parts = reference.activate(LINEAR(inner, toy.halves, SIZE), activation)
        return two_parts.narrow(1, 0, SIZE) * (read := toy.linear(x)) * reference.activate(read, activation)

    others = dict.fromkeys(["fuse_lora_matmul", "fuse_norm_matmul", "fuse_residual_matmul"], True)
    assert matches(function, "fuse_activation_matmul", **others) == 1


def test_a_cube_is_no_part_of_an_activation():
    assert matches(lambda toy, x: toy.linear(x).relu() ** 3, "fuse_activation_matmul") == 1


def test_layer_norm_and_rounding():
    rounded = find_kernel("quantize_activations", "reference")

    def function(toy, x):
        return LINEAR(rounded(toy.layer_norm(x)), toy.codes, SIZE, None, toy.scales, 8, 32)

    assert matches(function, "fuse_norm_quant") == 1


def test_exact_gelu_is_gated_in_the_matmul_and_apart():
    def function(toy, x):
        inner = reference.gated_activation(LINEAR(x, toy.halves, SIZE, None), "gelu")
        return reference.gated_activation(inner, "gelu")

    assert matches(function, "fuse_gelu_mul") == 2


def adapted_from_other_rows(toy, x):
    return toy.adapt(toy.linear(x), x.sin())


def adapted_and_read(toy, x):
    return toy.adapt(base := toy.linear(x), x) * base


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda toy, x: toy.adapt(toy.linear(x), x), 1),
        (lambda toy, x: toy.adapt(toy.adapt(toy.linear(x), x), x), 1),
        (lambda toy, x: toy.adapt(x, toy.linear(x)), 0),
        # The weight has one part, so its kernel could not gate.
        (lambda toy, x: GATE(toy.adapt(toy.linear(x), x), "silu"), 1),
        (adapted_from_other_rows, 0),
        (adapted_and_read, 0),
    ],
)
def test_adapters(function, count):
    assert matches(function, "fuse_lora_matmul") == count


def test_every_matmul_gets_the_tuning():
    assert matches(lambda toy, x: toy.linear(toy.linear(x)), "tune_kernels") == 2
