import gc
import weakref

import pytest
import torch

from compilation.errors import CompilationError
from compilation.graphs.captured import FullGraph, PiecewiseGraphs
from compilation.graphs.launch_list import LaunchListBackend
from compilation.storable import CodeCollector
from compilation.torch_internals import InductorOutput
from tests.support.toys import WIDTH, Toy, assert_equals_eager, compile_toy

pytestmark = pytest.mark.compiles


def layers(x, weight):
    for _ in range(4):
        x = (x * weight).sin().cumsum(-1)
    return x / x.shape[0]


def awkward(x, weight):
    """A constant, a float, a matmul and a fallback that Inductor leaves to ATen, and a write."""
    table = torch.tensor([[float(row * column % 5) for row in range(WIDTH)] for column in range(WIDTH)])
    mixed = (x * 0.25) @ table
    mixed.add_(weight)
    return mixed.cumsum(-1) + torch.arange(x.shape[0] * 2).view(-1, 2).sum(1, keepdim=True)


@pytest.fixture(scope="module")
def awkward_program():
    return compile_toy(awkward, backend="inductor", splitting_ops=["aten::cumsum"])[0]


def test_each_distinct_piece_is_kept_once():
    compiled, report = compile_toy(layers, splitting_ops=["aten::cumsum"])
    assert (report.pieces, report.distinct_pieces) == (5, 2)
    assert_equals_eager(compiled, layers)


def test_weights_are_inputs_of_the_program():
    compiled, _ = compile_toy(lambda x, weight: x * weight)
    compiled._state["weight"].fill_(3)
    assert torch.equal(compiled(torch.ones(2, WIDTH)), torch.full((2, WIDTH), 3.0))


@pytest.mark.parametrize("mode", [2, 3])
def test_nothing_keeps_the_weights_once_the_program_is_gone(mode):
    module = Toy(layers)
    weight = weakref.ref(module.weight)
    compile_toy(module, mode=mode)
    del module
    gc.collect()
    assert weight() is None


def test_sizes_that_inductor_sets_apart_get_code_of_their_own(monkeypatch):
    def assuming(piece, traced_sizes, sizes, settings):
        (tokens,) = sizes.sizes.values()
        bool(tokens == 1), bool(tokens * 100 < 4000)  # each leaves a guard
        return InductorOutput("def call(inputs): ...", {}, 0, 0)

    monkeypatch.setattr("compilation.builder.compile_piece", assuming)
    compiled, _ = compile_toy(lambda x, weight: x * weight, backend="inductor")
    assert sorted((variant.low, variant.high) for variant in compiled.stored.code[0]) == [
        (1, 1),
        (2, 39),
        (40, 64),
    ]


def test_an_exact_size_beats_its_range():
    def scale(x, weight):
        return (x.view(x.shape[0], 2, 4) * weight.view(2, 4)).flatten(1)

    compiled, report = compile_toy(scale, backend="inductor", compile_sizes=[2], compile_ranges_endpoints=[8])
    (variants,) = compiled.stored.code
    assert [(variant.low, variant.high) for variant in variants] == [(2, 2), (1, 8), (9, 64)]
    assert "empty_strided_cpu((2, " in variants[0].code.source and report.compilations == 3
    assert_equals_eager(compiled, scale, sizes=(1, 2, 8, 9, 64))


def test_stored_code_needs_nothing_of_inductor(awkward_program):
    assert_equals_eager(awkward_program, awkward)
    assert not any("torch._inductor" in v.code.source for piece in awkward_program.stored.code for v in piece)


@pytest.mark.parametrize("kind", ["full", "piecewise", "eager"])
def test_a_launch_list_replays_on_new_inputs(awkward_program, kind):
    backend, buffer = LaunchListBackend(), torch.zeros(6, WIDTH)
    graphs = {
        size: PiecewiseGraphs(backend, awkward_program, [buffer[:size]])
        if kind == "piecewise"
        else FullGraph(backend, awkward_program if kind == "full" else Toy(awkward), [buffer[:size]])
        for size in (6, 1)
    }
    assert any("mm" in op for op in backend.unrecorded_ops)
    for size in (6, 1, 6):
        buffer.normal_()
        torch.testing.assert_close(graphs[size].replay([buffer[:size]]), Toy(awkward)(buffer[:size]))


def test_a_launch_list_refuses_a_host_read():
    with pytest.raises(RuntimeError, match="item"):
        FullGraph(LaunchListBackend(), lambda x: x * x.sum().item(), [torch.ones(2)])


def test_inductors_own_module_loads_as_it_does_on_a_gpu(monkeypatch):
    add = CodeCollector.add
    monkeypatch.setattr(CodeCollector, "add", lambda self, output, _: add(self, output, torch.device("cuda")))
    compiled, _ = compile_toy(awkward, backend="inductor", splitting_ops=["aten::cumsum"])
    assert compiled.stored.code[0][0].code.kind == "inductor_module"
    assert_equals_eager(compiled, awkward)


def test_inductor_options_and_passes_take_effect_and_leave_torch_as_it_was():
    from torch._inductor import config

    compiled, _ = compile_toy(
        lambda x, weight: x.sin(),
        backend="inductor",
        inductor_compile_config={"size_asserts": False},
        inductor_passes={"post_grad_custom_post_pass": "tests.support.toys.sine_to_cosine"},
    )
    assert_equals_eager(compiled, lambda x, weight: x.cos())
    assert "assert_size_stride" not in compiled.stored.code[0][0].code.source
    assert config.size_asserts and config.post_grad_custom_post_pass is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"backend": "inductor", "inductor_compile_config": {"size_assert": False}},
            "size_assert.*size_asserts",
        ),
        ({"splitting_ops": ["aten::no_such_op"]}, "no op aten::no_such_op"),
        ({"mode": 2, "backend": "no_such_backend"}, "cannot import 'no_such_backend'"),
        ({"debug_dump_path": "/dev/null/dump"}, "Cannot write to debug_dump_path"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(CompilationError, match=message):
        compile_toy(layers, **options)


def test_a_dump_is_whole_even_on_a_warm_cache_and_deletes_nothing(tmp_path):
    def function(x, weight):
        return x * weight

    dump, options = tmp_path / "dump", {"backend": "inductor", "cache_dir": str(tmp_path / "cache")}
    dump.mkdir()
    (dump / "notes.txt").write_text("mine")
    compile_toy(function, **options)
    compiled, _ = compile_toy(function, debug_dump_path=str(dump), **options)
    assert_equals_eager(compiled, function)

    def text(pattern):
        return next(dump.rglob(pattern)).read_text()

    assert "__compiled_fn" in text("*transformed_bytecode.py")
    assert "aten.mul" in text("*eliminate_noops*.py")
    assert "piece_0(" in text("*split_graph.py")
    assert 'extern "C"' in text("*inductor.py")
    assert text("notes.txt") == "mine"
