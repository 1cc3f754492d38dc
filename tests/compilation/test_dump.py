import json

import pytest
import torch

from compilation.code_links import link_nodes
from compilation.dump import MANIFEST, Dump
from compilation.errors import CompilationError
from compilation.passes import Pattern, PatternPass
from tests.compilation import test_passes as near
from tests.support.toys import DoubleByAdding, assert_equals_eager, compile_toy


def stages_of(function, folder, **options):
    compiled, _ = compile_toy(function, debug_dump_path=str(folder), **options)
    assert_equals_eager(compiled, function)
    return json.loads(next(folder.glob("*_stages.json")).read_text())


@pytest.mark.compiles
def test_each_distinct_piece_is_written_before_and_after_a_pass(tmp_path):
    def function(x, weight):
        for _ in range(3):
            x = (x * 2).cumsum(-1)
        return x * torch.tensor(0.5)

    record = stages_of(function, tmp_path, splitting_ops=["aten::cumsum"], custom_passes=[DoubleByAdding])
    texts = {path.name[4:]: path.read_text() for path in tmp_path.glob("*DoubleByAdding.py")}
    assert sorted(texts) == [
        f"piece_{n}_{when}_DoubleByAdding.py" for n in (0, 2) for when in ("after", "before")
    ]
    before, after = texts["piece_0_before_DoubleByAdding.py"], texts["piece_0_after_DoubleByAdding.py"]
    assert "aten.mul" in before and "aten.add" not in before
    assert "aten.add" in after and "aten.mul" not in after

    def marked(stage, change):
        return [node["op"] for piece in stage["pieces"] for node in piece["nodes"] if node.get(change)]

    assert marked(record["stages"][-2], "removed") == ["aten.mul.Tensor"]
    assert marked(record["stages"][-1], "added") == ["aten.add.Tensor"]


class DropsCumsum(PatternPass):
    def patterns(self, context):
        yield Pattern(lambda x: x.cumsum(-1), lambda x: x.flip(-1).flip(-1), [context.example(3, 4)])


@pytest.mark.compiles
def test_a_pass_may_remove_a_cut(tmp_path):
    def function(x, weight):
        return x.sum(-1, keepdim=True).cumsum(-1).sin().cos()

    record = stages_of(function, tmp_path, splitting_ops=["aten::cumsum"], custom_passes=[DropsCumsum])
    assert [stage["calls"] for stage in record["stages"][-2:]] == [[0, 1, 2], [0]]
    assert record["stages"][-1]["pieces"][0]["parent"] == 2


@pytest.mark.compiles
def test_a_dump_fills_the_cache_and_reports_what_the_cache_held(tmp_path):
    def run(dump):
        options = {"cache_dir": str(tmp_path / "cache"), "debug_dump_path": dump and tmp_path / dump}
        return compile_toy(near.cubes, **options)[1].cache_miss_reason

    assert [run("cold"), run(None), run("warm")] == ["there is no entry yet", None, None]
    cold, warm = ([path.name for path in Dump(str(tmp_path / name)).files()] for name in ("cold", "warm"))
    assert cold == warm and len(cold) > 5


def test_a_second_dump_replaces_the_first_and_spares_the_users_files(tmp_path):
    first = Dump(str(tmp_path))
    (tmp_path / "index.html").write_text("mine")
    (tmp_path / "link.txt").symlink_to(tmp_path / "nowhere")
    for name in ("edited", "stale"):
        first.text(name, "first")
    (tmp_path / "000_edited.py").write_text("my notes")

    second = Dump(str(tmp_path))
    second.start()
    second.text("edited", "second")
    second.write("index.html", "page")
    second.write("link.txt", "text")
    assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*") if path.exists()} == {
        "000_edited.py": "my notes",
        "000_edited-2.py": "second",
        "index.html": "mine",
        "index-2.html": "page",
        "link-2.txt": "text",
    }


def test_a_manifest_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / MANIFEST).write_text("mine")
    with pytest.raises(CompilationError, match="was not written by a dump"):
        Dump(str(tmp_path)).start()
    assert (tmp_path / MANIFEST).read_text() == "mine"


def subtracts(x, weight):
    return near.reference.rms_norm(x - x.sin(), weight, 1e-5)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (subtracts, "the graph has aten.sub.Tensor(_, _) where the pattern has aten.add.Tensor(_, _)"),
        (near.cubes, "aten.pow.Tensor_Scalar(_, 4) where the pattern has aten.pow.Tensor_Scalar(_, 2)"),
        (near.scaled_sum, "the graph has aten.add.Tensor(_, _, alpha=2)"),
        (near.broadcast_sum, "`when` refused the arguments [float32[8], "),
        (near.inner_value_escapes, "aten.rsqrt is read by aten.add.Tensor, but `search` does not return it"),
        (near.sum_is_read_early, "is read by aten.cos, before the pattern ends"),
        (near.input_changes_midway, "aten.mul_.Tensor runs in between"),
        (lambda x, weight: x.sin(), "and no aten.rsqrt"),
    ],
)
def test_a_pass_that_matched_nothing_says_why(function, reason, tmp_path):
    miss = stages_of(function, tmp_path, **near.ADD_NORM)["stages"][-1]["near_misses"][0]
    assert reason in miss["reason"]


@pytest.mark.compiles
def test_a_near_miss_names_the_line_that_differs(tmp_path):
    record = stages_of(near.sum_is_read_early, tmp_path, **near.ADD_NORM)
    excerpt = record["excerpts"][record["stages"][-1]["near_misses"][0]["place"]]
    assert excerpt["text"].splitlines()[excerpt["line"] - excerpt["first"]].strip() == "early = total.cos()"


def test_nodes_are_linked_to_triton_kernels_and_to_their_own_calls():
    graph, aten = torch.fx.Graph(), torch.ops.aten
    sine = graph.call_function(aten.sin.default, (graph.placeholder("x"),))
    product = graph.call_function(aten.mm.default, (sine, sine))
    source = f"""\
triton_poi_fused_sin_0 = async_compile.triton('triton_poi_fused_sin_0', '...')
def call(args):
    # Topologically Sorted Source Nodes: [{sine.name}, {product.name}], Original ATen: [aten.sin, aten.mm]
    triton_poi_fused_sin_0.run(arg0_1, buf0, 64, stream=stream0)
    # Topologically Sorted Source Nodes: [{sine.name}, {product.name}], Original ATen: [aten.sin, aten.mm]
    extern_kernels.mm(buf0, buf0, out=buf1)
"""
    assert link_nodes(graph, source, {}) == {sine.name: 1, product.name: 6}
