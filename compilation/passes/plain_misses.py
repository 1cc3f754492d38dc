"""Says in the model's terms why a built-in pass changed nothing, or left an op. Only a dump runs this."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import fx

from compilation.descriptions import op_family, op_label
from compilation.ops.bfloat import BFLOAT_BITS
from compilation.ops.int16 import INT16_BITS
from compilation.passes.base import GraphPass, PassContext
from compilation.passes.matching import is_size
from compilation.passes.matmuls import MatmulPass, arguments_of

_UNQUANTIZED = (*BFLOAT_BITS, INT16_BITS)


class Reason(NamedTuple):
    text: str
    # Those that come nearest to what the pass looks for.
    nodes: Sequence[fx.Node] = ()


def plain_reasons(graph_pass: GraphPass, graph: fx.Graph, context: PassContext, matches: int) -> list[Reason]:
    """Empty where only a comparison with the pass's pattern can tell."""
    if graph_pass.name not in _REASONS or not type(graph_pass).__module__.startswith(f"{__package__}."):
        return []
    ops = _Ops(graph)
    if matches:
        return list(_norms_left(ops)) if graph_pass.name == "fuse_norm_matmul" else []
    if graph_pass.name == "fuse_lora_matmul" and not ops.named("add_lora"):
        return [Reason("LoRA is off", ops.matmuls)]
    if graph_pass.name == "fuse_rms_norm" and not context.ops.panel_width:
        return [Reason("only the CPU kernels can do this", ops.named("rsqrt"))]
    if isinstance(graph_pass, MatmulPass):
        if not ops.matmuls:
            return [Reason("no matmul runs in the engine's own kernel, which alone can take on more work")]
        if graph_pass.needs_packing and not context.ops.panel_width:
            return [Reason("only the CPU kernels can do this", ops.matmuls)]
    return list(_REASONS[graph_pass.name](ops))


def _name(node: fx.Node) -> str:
    return op_family(op_label(node))


def _readers(node: fx.Node) -> list[fx.Node]:
    """Of an op with several results, those of the first."""
    first = [user for user in node.users if user.target is operator.getitem and not user.args[1]]
    return [user for user in (first[0] if first else node).users if not is_size(user)]


class _Ops:
    def __init__(self, graph: fx.Graph) -> None:
        self._calls = [node for node in graph.nodes if node.op == "call_function" and not is_size(node)]
        self.matmuls = self.named("fused_linear")

    def named(self, *names: str) -> list[fx.Node]:
        return [node for node in self._calls if _name(node) in names]

    def matmuls_with(self, argument: str) -> list[fx.Node]:
        return [node for node in self.matmuls if arguments_of(node).get(argument)]

    def activations(self) -> dict[fx.Node, str]:
        plain = {node: _name(node) for node in self.named("silu", "gelu", "relu")}
        fused = [*self.matmuls_with("activation"), *self.named("gated_activation")]
        return plain | {node: arguments_of(node)["activation"] for node in fused}


def _noops(_: _Ops) -> Iterator[Reason]:
    yield Reason("every reshape and slice changes something")


def _add_norm(ops: _Ops) -> Iterator[Reason]:
    if not ops.named("rsqrt", "rms_norm"):
        norms = ops.named("native_layer_norm")
        yield Reason("the model has LayerNorm, not RMSNorm" if norms else "the model has no RMSNorm", norms)


def _lone_norm(ops: _Ops) -> Iterator[Reason]:
    if ops.named("rsqrt"):
        return
    if kernels := ops.named("rms_norm", "add_rms_norm"):
        yield Reason("every RMSNorm is one op already", kernels)
    else:
        yield from _add_norm(ops)


def _gate(wanted: str, title: str) -> Callable[[_Ops], Iterator[Reason]]:
    def reasons(ops: _Ops) -> Iterator[Reason]:
        activations = ops.activations()
        own = [node for node, name in activations.items() if name.startswith(wanted)]
        gates = [node for node in own if _name(node) != wanted or "mul" in map(_name, node.users)]
        if not own:
            others = " and ".join(sorted(set(activations.values())))
            yield Reason(
                f"the model has no {title}" + (f": it uses {others}" if others else ""), [*activations]
            )
        elif not gates:
            yield Reason(f"the model's {title} gates nothing, as no product follows it", own)
        elif all(_name(node) == wanted and not _gates_its_other_half(node) for node in gates):
            yield Reason(f"the {title} and the value that it gates are not two halves of one result", gates)

    return reasons


def _gates_its_other_half(activation: fx.Node) -> bool:
    whole = activation.all_input_nodes[0].all_input_nodes[:1]
    factors = (node for user in activation.users for node in user.all_input_nodes if node is not activation)
    return any(node.all_input_nodes[:1] == whole for node in factors)


def _rope(ops: _Ops) -> Iterator[Reason]:
    writes, fused = ops.named("write_kv_cache"), ops.named("rope_and_cache")
    if not writes:
        taken = "an earlier pass has already fused RoPE with every cache write"
        yield Reason(taken if fused else "the model has no KV cache to write to", fused)
    elif not ops.named("cat", "rotary_embedding"):
        yield Reason("the model has no rotary embedding (RoPE)", writes)


def _qk_norm(ops: _Ops) -> Iterator[Reason]:
    if reasons := list(_rope(ops)):
        yield from reasons
    elif not any(node.meta["val"].ndim > 2 for node in ops.named("rsqrt", "rms_norm")):
        yield Reason("the model has no RMSNorm on each head's query and key", ops.named("write_kv_cache"))


def _lora(ops: _Ops) -> Iterator[Reason]:
    text = "the adapter does not directly follow a matmul that has its rows and no other work"
    yield Reason(text, ops.named("add_lora"))


def _activation(ops: _Ops) -> Iterator[Reason]:
    plain, gated = ops.named("silu", "gelu", "relu"), ops.activations()
    for node in plain:
        source = node.all_input_nodes[0]
        shared = source in ops.matmuls and len(_readers(source)) > 1
        text = "other ops also read the matmul's result" if shared else "no matmul comes right before it"
        yield Reason(f"the activation stays apart, as {text}", [node])
    if not plain:
        text = "every activation has a gate, and an earlier pass has fused those"
        yield Reason(text if gated else "no SiLU, GELU or ReLU stands by itself in the graph", [*gated])


def _residual(ops: _Ops) -> Iterator[Reason]:
    for matmul in ops.matmuls:
        if adders := [node for node in _readers(matmul) if _name(node) in ("add", "add_rms_norm")]:
            shared = len(_readers(matmul)) > 1
            text = "other ops also read its result" if shared else "what is added has another shape or type"
            yield Reason(f"the matmul cannot do the add, as {text}", [adders[0], matmul])
    sums = [node for node in ops.named("add", "add_rms_norm") if len(node.all_input_nodes) > 1]
    if apart := [node for node in sums if not set(node.all_input_nodes).intersection(ops.matmuls)]:
        yield Reason("another op lies between the matmul and the add", apart)
    if not sums:
        yield Reason("the model adds no residual", ops.matmuls)


def _rounding(which: str) -> Callable[[_Ops], Iterator[Reason]]:
    def reasons(ops: _Ops) -> Iterator[Reason]:
        quantized = [
            node for node in ops.matmuls_with("bits") if arguments_of(node)["bits"] not in _UNQUANTIZED
        ]
        if left := ops.named("quantize_activations"):
            yield Reason(f"no rounding to int8 is both {which} and read by one matmul alone", left)
        elif taken := ops.matmuls_with("quantize"):
            yield Reason("every matmul that rounds its rows to int8 does so itself already", taken)
        elif quantized:
            yield Reason("the weights are quantized, but no rows are rounded to int8", quantized)
        else:
            yield Reason("the weights are not quantized, so no rows are rounded to int8", ops.matmuls)

    return reasons


def _norm(ops: _Ops) -> Iterator[Reason]:
    taken = ops.matmuls_with("eps")
    text = "every norm is in a matmul already" if taken else "the model has no norm"
    yield from list(_norms_left(ops)) or [Reason(text, taken)]


def _norms_left(ops: _Ops) -> Iterator[Reason]:
    for norm in ops.named("rms_norm", "add_rms_norm", "native_layer_norm"):
        readers = _readers(norm)
        if any(reader.op == "output" for reader in readers):
            yield Reason("the last norm feeds the model's head, which is outside this graph", [norm])
        elif _name(norm) == "add_rms_norm":
            yield Reason("the norm is fused with a residual add that no matmul has taken", [norm])
        elif other := next((reader for reader in readers if reader not in ops.matmuls), None):
            yield Reason(
                f"the norm's result is also needed by {_name(other)}, which is no matmul", [norm, other]
            )
        elif any(_adds(reader, norm) for reader in readers):
            yield Reason("the norm's result is also a residual, so it must be stored", [norm])
        else:
            yield Reason("too many matmuls read the norm, or its input changes before they run", [norm])
    if plain := ops.named("rsqrt"):
        yield Reason("the norm is still plain ops, which Inductor compiles", plain)


def _adds(matmul: fx.Node, norm: fx.Node) -> bool:
    return arguments_of(matmul).get("residual") in (norm, *norm.users)


def _embedding(ops: _Ops) -> Iterator[Reason]:
    if lookups := ops.named("embedding"):
        text = "plain ops read the embedding, or its table or ids are in a form that the kernel does not take"
        yield Reason(text, lookups)
    else:
        yield Reason("no embedding has a plain table of its own", ops.named("packed_rows", "quantized_rows"))


def _last_layer_norm(ops: _Ops) -> Iterator[Reason]:
    yield Reason("the model does not end in a matmul and a LayerNorm", ops.named("native_layer_norm")[-1:])


def _unsampled(ops: _Ops) -> Iterator[Reason]:
    yield Reason("every row of the last matmul may be needed by an op after it", ops.matmuls[-1:])


def _tuning(ops: _Ops) -> Iterator[Reason]:
    yield Reason("these kernels take no tuning in the graph", ops.matmuls)


_REASONS: dict[str, Callable[[_Ops], Iterator[Reason]]] = {
    "eliminate_noops": _noops,
    "fuse_add_rms_norm": _add_norm,
    "fuse_silu_mul": _gate("silu", "SiLU"),
    "fuse_gelu_mul": _gate("gelu", "GELU"),
    "fuse_qk_norm_rope_kvcache": _qk_norm,
    "fuse_rope_kvcache": _rope,
    "fuse_rms_norm": _lone_norm,
    "fuse_lora_matmul": _lora,
    "fuse_activation_matmul": _activation,
    "fuse_residual_matmul": _residual,
    "fuse_norm_quant": _rounding("after a norm"),
    "fuse_act_quant": _rounding("apart from a norm"),
    "fuse_norm_matmul": _norm,
    "fuse_embedding": _embedding,
    "fuse_last_layer_norm": _last_layer_norm,
    "drop_unsampled_rows": _unsampled,
    "tune_kernels": _tuning,
}
