"""Small modules and passes, and a way to compile them with no engine around."""

import torch
from torch import nn

from compilation.cache.store import CompileCache
from compilation.compiler import Compiler
from compilation.config import CompilationConfig
from compilation.ops import OpSet, reference
from compilation.passes import GraphPass, PassContext, Pattern, PatternPass
from compilation.report import CompileReport
from compilation.shapes import Dim
from compilation.tracing import Traceable

WIDTH = 8


class Toy(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, WIDTH), requires_grad=False)

    def forward(self, x):
        return self.function(x, self.weight)


def compile_toy(function, most_tokens=64, ops=None, **options):
    """Returns the compiled function and its report."""
    config = CompilationConfig(**{"mode": 3, "backend": "eager", **options})
    report, tokens = CompileReport(), Dim("tokens", 1, most_tokens)
    module = function if isinstance(function, nn.Module) else Toy(function)
    target = Traceable(module, [torch.randn(min(9, most_tokens), WIDTH)], [tokens], tokens)
    context = PassContext(ops or OpSet(), torch.device("cpu"), torch.float32)
    return Compiler(config, CompileCache(config), report).compile(target, context, {}), report


def assert_equals_eager(compiled, function, sizes=(1, 2, 3, 8, 33)):
    for size in sizes:
        x = torch.randn(size, WIDTH)
        torch.testing.assert_close(compiled(x.clone()), Toy(function)(x))


class DoubleByAdding(PatternPass):
    def patterns(self, context):
        yield Pattern(lambda x: x * 2, lambda x: x + x, [context.example(3, 4)])


class ChangesShape(PatternPass):
    def patterns(self, context):
        yield Pattern(lambda x: x * 2, lambda x: x.sum(-1), [context.example(3, 4)])


class ForgetsTheResidual(PatternPass):
    def patterns(self, context):
        def replace(x, residual, weight, eps):
            return reference.rms_norm(x, weight, eps), residual + x

        def shared_sum(x, residual, weight, eps):
            total = residual + x
            return reference.rms_norm(total, weight, eps), total

        yield Pattern(
            shared_sum, replace, [context.example(3, 4), context.example(3, 4), context.example(4), 0.123]
        )


class BranchesOnSize(GraphPass):
    def apply(self, module, context):
        (result,) = module.graph.output_node().all_input_nodes
        return 1 if result.meta["val"].shape[0] > 5 else 0


class Raises(GraphPass):
    def apply(self, module, context):
        raise KeyError("oops")


def sine_to_cosine(graph):
    """An Inductor pass whose effect is plain to see."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.cos.default
