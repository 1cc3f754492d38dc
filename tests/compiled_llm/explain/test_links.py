"""Each node must lead to the kernels that do its work.

The truth here owes nothing to the passes or to Inductor's comments. A node's work needs certain weights, such
as its norm's, and the kernel that does it is the one to which the generated code passes those weights.
"""

import re

import pytest

pytestmark = pytest.mark.compiles


def family(node):
    return node["op"].split(".")[1] if "." in node["op"] else node["op"]


class Truth:
    def __init__(self, piece, excerpts):
        self.nodes, self.excerpts = {node["name"]: node for node in piece["nodes"]}, excerpts

    def inputs(self, node):
        return [self.nodes[name] for name in node["inputs"]]

    def own(self, node):
        weights = [each["op"] for each in self.inputs(node) if each.get("role") == "state"]
        return [name for name in weights if "needed" not in name][:1]

    def before(self, node):
        """The weight of the nearest matmul that feeds it. Of two, the later one."""
        source = max(self.inputs(node), key=list(self.nodes.values()).index)
        return self.own(source) if family(source) == "fused_linear" else self.before(source)

    def after(self, node):
        reader = next(each for each in reversed(self.nodes.values()) if node["name"] in each["inputs"])
        return self.own(reader) or self.after(reader)

    def weights(self, node):
        """None for a node that this cannot judge."""
        op, functions = family(node), {self.excerpts[place]["function"] for place in node["stack"]}
        if op == "getitem" and family(maker := self.inputs(node)[0]) == "add_rms_norm":
            return self.before(maker) if node["call"].endswith("1)") else self.own(maker)
        if op == "add_rms_norm":
            return self.own(node) + self.before(node)
        if op in ("add_lora", "gated_activation"):
            return self.before(node)
        if op == "quantize_activations":
            return self.after(node)
        if self.own(node):
            return self.own(node)
        if "rms_norm" in functions:
            return self.after(node)
        if op == "_to_copy":
            return self.own(self.inputs(node)[0])
        if "rotary_embedding" in functions or op == "write_kv_cache":
            return [each["op"] for each in self.nodes.values() if each["op"].endswith("cos_sin")]
        return self.before(node) if op in ("add", "silu", "gelu") or "gated_activation" in functions else None


def kernels_given(weight, piece, code):
    """Their lines: of the call, or for a generated kernel of its definition."""
    inputs = [node["op"] for node in piece["nodes"] if node["kind"] == "placeholder"]
    lines, found = code["source"].splitlines(), set()
    for number, line in enumerate(lines, 1):
        if call := re.match(
            rf"\s+(?:\w+ = )?(torch\.ops\S+|cpp_\w+)\(.*\barg{inputs.index(weight)}_1\b", line
        ):
            defined = (at for at, text in enumerate(lines, 1) if text.startswith(f"{call[1]} = "))
            found.add(next(defined, number))
    return found


def check_links(report):
    """For each node that computes, at every stage and in every piece. Returns the ops that it met."""
    met, final = set(), report["stages"][-1]["pieces"]
    for code in report["code"]:
        index = code["piece"]
        for stage in reversed(report["stages"]):
            piece = stage["pieces"][index]
            truth, index = Truth(piece, report["excerpts"]), piece["parent"]
            for node in (node for node in piece["nodes"] if node.get("needs_code")):
                weights = truth.weights(node)
                assert weights, node
                expected = {
                    line for weight in weights for line in kernels_given(weight, final[code["piece"]], code)
                }
                assert {home for home, _ in node["done_by"]} == {code["piece"]}
                linked = {kernel["line"] for _, name in node["done_by"] for kernel in code["kernels"][name]}
                assert linked == expected, (stage.get("name"), node, weights)
                met.add(family(node))
    return met


def test_every_node_leads_to_the_kernels_that_are_given_its_weights(explained):
    assert check_links(explained.report) > {"rsqrt", "add", "add_rms_norm", "getitem", "silu", "cat"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "op"),
    [
        ("int8", "quantize_activations"),
        ("int8 with LoRA", "add_lora"),
        ("custom ops", "rotary_embedding"),
        ("-O3", "rsqrt"),
        ("qwen3", "rsqrt"),
    ],
)
def test_so_it_does_with_other_passes_at_work(other_runs, run, op):
    assert op in check_links(other_runs(run).report)


@pytest.mark.slow
def test_a_sum_of_two_matmuls_leads_to_both_and_so_does_the_norm_that_both_read(other_runs):
    stages = other_runs("gptj").report["stages"]
    traced, final = stages[0]["pieces"], stages[-1]["pieces"]

    def fused_work(node):
        doers = [
            each for home, name in node["done_by"] for each in final[home]["nodes"] if each["name"] == name
        ]
        return [each["fused"] for each in doers]

    sums = [fused_work(node) for node in traced[-1]["nodes"] if family(node) == "add"][-2:]
    assert [["+residual" in work for work in each] for each in sums] == [[True, True]] * 2
    norm = next(node for node in traced[0]["nodes"] if family(node) == "native_layer_norm")
    assert ["+layer_norm" in work for work in fused_work(norm)] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("run", ["bert", "mamba2"])
def test_no_work_of_an_imported_model_is_without_a_kernel(other_runs, run):
    report = other_runs(run).report
    traced = [node for piece in report["stages"][0]["pieces"] for node in piece["nodes"]]
    assert all(node["done_by"] for node in traced if node.get("needs_code"))
    for code in report["code"]:
        nodes = report["stages"][-1]["pieces"][code["piece"]]["nodes"]
        assert all(code["kernels"][node["name"]] for node in nodes if node.get("needs_code"))
