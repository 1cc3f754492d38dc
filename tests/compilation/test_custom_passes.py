import subprocess
import sys

import pytest
import torch

from compiled_llm import CompilationConfig, GraphPass
from tests.support.toys import DoubleByAdding, assert_equals_eager, compile_toy

aten = torch.ops.aten

SCRIPT = """
import sys
from compiled_llm import Pattern, PatternPass
sys.path.append({root!r})
from tests.support.toys import compile_toy, torch

class Replace(PatternPass):
    def patterns(self, context):
        yield Pattern(lambda x: x.sin(), lambda x: x * {factor}, [context.example(2, 2)])

for _ in range(2):
    compiled, report = compile_toy(lambda x, _: x.sin(), custom_passes=[Replace], cache_dir="cache")
    print(compiled(torch.ones(1, 8))[0, 0].item(), report.cache_hit)
"""


class Narrows(GraphPass):
    def apply(self, module, context):
        (node,) = module.graph.find_nodes(op="call_function", target=aten.sin.default)
        node.target, node.args = aten.sum.dim_IntList, (*node.args, [-1], True)
        return 1


class Widens(GraphPass):
    def apply(self, module, context):
        output = module.graph.output_node()
        (result,) = output.all_input_nodes
        with module.graph.inserting_before(output):
            wide = module.graph.call_function(aten._to_copy.default, (result,), {"dtype": torch.float64})
        output.replace_input_with(result, wide)
        return 1


class AddsANegationPair(GraphPass):
    def apply(self, module, context):
        (node,) = module.graph.find_nodes(op="call_function", target=aten.sin.default)
        with module.graph.inserting_before(node):
            for _ in range(2):
                node.update_arg(0, module.graph.call_function(aten.neg.default, node.args))
        return 1


class CountsNothing(GraphPass):
    def apply(self, module, context):
        module.graph.eliminate_dead_code()


def function(x, weight):
    return x.sin() * weight


def test_a_class_is_kept_as_its_import_path():
    config = CompilationConfig(custom_passes=[DoubleByAdding, "other:Pass"])
    assert config.custom_passes == ["tests.support.toys:DoubleByAdding", "other:Pass"]


@pytest.mark.parametrize(
    ("given", "message"),
    [(type("Local", (GraphPass,), {}), "define Local at the top level"), (DoubleByAdding(), "as its class")],
)
def test_a_pass_that_cannot_be_found_again_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        CompilationConfig(custom_passes=[given])


@pytest.mark.compiles
def test_a_graph_pass_need_not_work_out_the_values_of_its_nodes():
    compiled, _ = compile_toy(function, custom_passes=[AddsANegationPair], splitting_ops=["aten::neg"])
    assert len(compiled.stored.calls) == 2
    assert_equals_eager(compiled, function)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("graph_pass", "message"),
    [
        (Narrows, r"from float32\[\w+, 8\] to float32\[\w+, 1\]"),
        (Widens, "the model's output from .float32.* to .float64"),
        (CountsNothing, "must return the number"),
    ],
)
def test_a_graph_pass_that_breaks_the_rules_is_named(graph_pass, message):
    with pytest.raises(ValueError, match=f"The pass {graph_pass.__name__} failed.*{message}"):
        compile_toy(function, custom_passes=[graph_pass])


@pytest.mark.slow
def test_a_pass_in_the_users_script_is_part_of_the_cache_key(tmp_path, pytestconfig):
    for factor in (10.0, 20.0):
        (tmp_path / "script.py").write_text(SCRIPT.format(root=str(pytestconfig.rootpath), factor=factor))
        printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
        assert printed == f"{factor} False\n{factor} True\n"


@pytest.mark.slow
def test_the_example_fires_on_a_real_model(pytestconfig):
    script = pytestconfig.rootpath / "examples" / "custom_pass.py"
    printed = subprocess.check_output([sys.executable, script], text=True)
    assert "Paris" in printed and "'UseNormKernel': 1" in printed
