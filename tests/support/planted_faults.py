"""Faults to plant in an engine."""

import torch

from compilation.graphs.dispatcher import GraphDispatcher
from compilation.native.launch import NativeKernel
from compilation.passes import GraphPass
from compilation.splitting import op_name
from model_executor.kernels.cpu.library import kernels


class Harmless(GraphPass):
    def apply(self, module, context):
        return 0


class WrongEpsilon(GraphPass):
    """In the norm before the MLP of layer 1."""

    def apply(self, module, context):
        norms = [node for node in module.graph.nodes if op_name(node) == "compiled_llm::add_rms_norm"]
        norms[2].update_arg(3, 0.5)
        return 1


def drop_rsqrt(graph):
    """For an Inductor hook."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default):
        node.target = torch.ops.aten.reciprocal.default


def break_kernel(monkeypatch, name, change):
    """`change` edits the list of arguments on its way to the C++."""
    launch = NativeKernel.__call__

    def faulty(kernel, *arguments):
        is_named = any(kernel is each for key, each in kernels.items() if key.startswith(name))
        launch(kernel, *(change(list(arguments)) if is_named else arguments))

    monkeypatch.setattr(NativeKernel, "__call__", faulty)


def break_bucket(monkeypatch, broken):
    """Its graph sees the positions of no real step, as if they had been frozen at capture."""
    replay = GraphDispatcher.replay

    def stale(self, bucket, arguments, num_tokens):
        if bucket == broken:
            arguments[1].zero_()
        return replay(self, bucket, arguments, num_tokens)

    monkeypatch.setattr(GraphDispatcher, "replay", stale)
