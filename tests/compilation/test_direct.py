"""Pieces that only call the CPU kernels, and the passes that make them so."""

import pytest
import torch
import torch.nn.functional as F

from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compilation.graphs.captured import FullGraph, PiecewiseGraphs
from compilation.graphs.launch_list import LaunchListBackend
from compilation.ops import OpSet, find_kernel, reference
from compilation.ops.packing import packed_shape
from model_executor.kernels import cpu
from tests.support.kernel_cases import pack_weight
from tests.support.toys import WIDTH, Toy, assert_equals_eager, compile_toy

pytestmark = pytest.mark.compiles

CAP, ADD_NORM, LINEAR = (find_kernel(name, "cpu") for name in ("softcap", "add_rms_norm", "fused_linear"))
CUT = {"splitting_ops": ["aten::cumsum"]}


@pytest.fixture(scope="module")
def ops(cache_root):
    cache = CompileCache(CompilationConfig(cache_dir=str(cache_root)))
    cpu.load_rows(cache)
    cpu.load_floats(cache)
    return OpSet("cpu", panel_width=cpu.panel_width())


def cap(x):
    return CAP(x, 1.5)


def splits(x, weight):
    first, _, last = cap(x).split([3, 2, 3], 1)
    return ADD_NORM(last, first, weight[2:5], 0.1)[0]


def offsets_follow_the_size(x, weight):
    last = cap(x)[x.shape[0] - 1].expand(x.shape[0], WIDTH)
    return ADD_NORM(x, last, weight, 0.1)[1]


def sizes_are_computed(x, weight):
    return cap(cap(x).view(x.shape[0] * 2, 4).t()).view(x.shape[0], WIDTH)


def views_cross_a_cut(x, weight):
    right = cap(x)[:, 2:]
    return ADD_NORM(right[:, 1:4], x.cumsum(-1)[:, 5:], weight[:3], 0.1)[0]


def only_a_stride_has_the_size(x, weight):
    column = cap(x.view(WIDTH, x.shape[0]))[:, 0].cumsum(0).expand(x.shape[0], WIDTH).t()
    strided = cap(column)[:, 0]
    return cap(strided.view(2, 4)[weight.cumsum(0).ndim :]).cumsum(1).expand(x.shape[0], 4)


@pytest.mark.parametrize(
    "function",
    [splits, offsets_follow_the_size, sizes_are_computed, views_cross_a_cut, only_a_stride_has_the_size],
)
def test_views_are_right_at_every_size_and_on_replay(ops, function):
    compiled, _ = compile_toy(function, ops=ops, backend="inductor", **CUT)
    assert not any(variant.code.kernels for piece in compiled.stored.code for variant in piece)
    assert_equals_eager(compiled, function)
    x, backend = torch.zeros(3, WIDTH), LaunchListBackend()
    for graph in (FullGraph(backend, compiled, [x]), PiecewiseGraphs(backend, compiled, [x])):
        x.normal_()
        torch.testing.assert_close(graph.replay([x]), Toy(function)(x))


def test_a_view_of_another_type_is_not_taken_for_a_reshape(ops):
    def function(x, weight):
        return cap(x).view(torch.int32)

    assert_equals_eager(compile_toy(function, ops=ops, backend="inductor")[0], function)


def test_an_option_of_inductor_sends_every_piece_through_it(ops):
    def ranges(**options):
        compiled, _ = compile_toy(splits, ops=ops, backend="inductor", compile_sizes=[2], **options)
        assert_equals_eager(compiled, splits)
        return [(variant.low, variant.high) for variant in compiled.stored.code[0]]

    assert ranges() == [(1, 64)]
    assert (2, 2) in ranges(inductor_compile_config={"size_asserts": True})


class Normed(Toy):
    def __init__(self, function):
        super().__init__(function)
        self.matrix = torch.nn.Buffer(torch.empty(packed_shape(1, WIDTH, WIDTH, cpu.panel_width())))
        pack_weight(torch.arange(WIDTH * WIDTH).sin().view(WIDTH, WIDTH), self.matrix)

    def forward(self, x):
        return self.function(x, self.weight, lambda rows: LINEAR(rows, self.matrix, WIDTH))


NORMS = {
    "fuse_rms_norm": lambda x, gain, linear: linear(reference.rms_norm(x, gain, 0.1)),
    "fuse_add_rms_norm": lambda x, gain, linear: reference.rms_norm(x + linear(x), gain, 0.1),
    "fuse_last_layer_norm": lambda x, gain, linear: F.layer_norm(linear(x), [WIDTH], gain, None, 0.1),
}
GAINS = {
    "plain": lambda weight: weight,
    "one number": lambda weight: weight[:1].expand(WIDTH),
    "a column": lambda weight: weight.outer(weight)[:, 1],
}


@pytest.mark.parametrize("gain", GAINS)
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_gets_a_kernel_only_if_that_can_read_its_weight(ops, name, gain):
    norm, make_gain = NORMS[name], GAINS[gain]
    module, x = Normed(lambda x, weight, linear: norm(x, make_gain(weight), linear)), torch.randn(5, WIDTH)
    compiled, report = compile_toy(module, ops=ops, pass_config={name: True})
    torch.testing.assert_close(compiled(x), module(x))
    assert report.pass_matches[name] == (gain == "plain")


@pytest.mark.parametrize(
    ("table", "count"),
    [
        (lambda x, weight: weight.outer(weight), 1),
        (lambda x, weight: x.sin(), 1),
        (lambda x, weight: x.sin().t(), 0),
        (lambda x, weight: x.sin()[:, :4], 0),
        (lambda x, weight: weight.expand(x.shape[0], WIDTH), 0),
    ],
    ids=["fixed", "of tokens", "transposed", "sliced", "expanded"],
)
def test_a_lookup_gets_a_kernel_only_if_its_table_is_dense_at_every_size(ops, table, count):
    def function(x, weight):
        return cap(F.embedding(x.argmax(1) % min(x.shape[0], WIDTH), table(x, weight)))

    compiled, report = compile_toy(function, ops=ops, pass_config={"fuse_embedding": True})
    assert_equals_eager(compiled, function)
    assert report.pass_matches["fuse_embedding"] == count
