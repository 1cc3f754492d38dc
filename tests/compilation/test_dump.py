import json
import re

import pytest
import torch

from compilation.code_links import link_nodes
from compilation.dump import MANIFEST, Dump
from compilation.errors import CompilationError
from compilation.passes import GraphPass, Pattern, PatternPass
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
        (lambda x, weight: x.sin(), "the model has no RMSNorm"),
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
    miss = record["stages"][-1]["near_misses"][0]
    assert miss["culprits"] == [[0, "cos_default"]] and [0, "rsqrt_default"] in miss["others"]


@pytest.mark.compiles
def test_a_users_pattern_names_the_ops_that_the_graph_lacks(tmp_path):
    record = stages_of(lambda x, weight: x.sin(), tmp_path, custom_passes=[DropsCumsum])
    assert record["stages"][-1]["near_misses"][0]["reason"] == "the graph has no aten.cumsum"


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
    links = link_nodes(graph, source, {})
    assert links[sine.name] == [("triton_poi_fused_sin_0", 1, True)]
    assert links[product.name] == [("extern_kernels.mm", 6, False)]


@pytest.mark.compiles
def test_a_node_may_be_in_two_kernels_and_a_kernel_may_serve_two_nodes(tmp_path):
    def function(x, weight):
        root = x.abs().sqrt()
        square = torch.outer(weight, weight)
        mixed = (root * 2) @ square @ square + x
        mixed = ((mixed * root).tanh() @ square).erf() @ square
        return (mixed.erf() @ square).view(-1, 2, 4).flatten(1)

    record = stages_of(function, tmp_path, backend="inductor")
    code, nodes = record["code"][-1], record["stages"][-1]["pieces"][0]["nodes"]
    texts = dict(re.findall(r"(cpp_\w+) = async_compile(.*?)'''\)", code["source"], re.DOTALL))

    def linked(op):
        return {
            k["name"] for node in nodes if node["op"] == op for k in code["kernels"].get(node["name"], [])
        }

    for name, count in (("sqrt", 2), ("tanh", 1), ("erf", 1)):
        assert linked(f"aten.{name}") == {kernel for kernel, text in texts.items() if f".{name}(" in text}
        assert len(linked(f"aten.{name}")) == count
    assert linked("aten.mm") == {"extern_kernels.mm", "extern_kernels.addmm"}
    assert linked("aten.add.Tensor") == {"extern_kernels.addmm"}
    assert linked("aten.view") == set()
    assert all(code["kernels"][name] for name in ("erf_default", "erf_default_1"))


class RewritesByHand(GraphPass):
    """Replaces cos(sin(x)) with tanh(x), with the meta of a node that stays, and drops a product by one."""

    def apply(self, module, context):
        graph, aten = module.graph, torch.ops.aten
        ops = (aten.exp.default, aten.sin.default, aten.cos.default, aten.mul.Tensor)
        stays, sine, cosine, product = (graph.find_nodes(op="call_function", target=op)[0] for op in ops)
        with graph.inserting_before(cosine):
            new = graph.call_function(aten.tanh.default, sine.args)
        new.meta = dict(stays.meta)
        cosine.replace_all_uses_with(new)
        product.replace_all_uses_with(product.args[0])
        for node in (cosine, sine, product):
            graph.erase_node(node)
        return 2


@pytest.mark.compiles
def test_work_is_followed_through_a_pass_that_does_not_say_where_it_goes(tmp_path):
    def function(x, weight):
        return (x.exp().sin().cos().neg() * 1).abs()

    compile_toy(function, debug_dump_path=str(tmp_path), custom_passes=[RewritesByHand])
    traced = json.loads(next(tmp_path.glob("*_stages.json")).read_text())["stages"][0]["pieces"][0]["nodes"]
    done = {node["op"]: [name for _, name in node["done_by"]] for node in traced if "done_by" in node}
    assert done == {
        "aten.exp": ["exp_default"],
        "aten.sin": ["tanh_default"],
        "aten.cos": ["tanh_default"],
        "aten.neg": ["neg_default"],
        "aten.mul.Tensor": [],
        "aten.abs": ["abs_default"],
    }
