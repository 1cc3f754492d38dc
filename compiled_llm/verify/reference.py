"""Runs the texts as -O0 does, in plain PyTorch, on the engine's own weights."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compilation.ops import OpSet
from compiled_llm.verify.cases import Case, Chunk, Text, blocks_per_table
from kv.specs import FROM_ZERO, StateSlots
from kv.tensors import allocate_state
from model_executor.layers.attention import PagedAttention
from model_executor.layers.batch import LayerCache
from model_executor.layers.context import state_layout
from model_executor.layers.linear import Linear
from model_executor.loader.build import build_model
from model_executor.models.base import CausalLM
from model_executor.runner.inputs import InputBuffers
from model_executor.runner.runner import ModelRunner
from model_executor.runner.signature import Signature

# About how far two fp32 matmuls lie apart that sum in different orders.
_SUM_ERROR = 2 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Reference:
    """But for the state, each tensor has a row for each token of the texts."""

    logprobs: Tensor
    state: list[Tensor]
    # Each attention's keys and values, and the slots of the tokens in them.
    caches: list[LayerCache]
    # For each attention, what goes into it and what comes out.
    queries: list[Tensor]
    attended: list[Tensor]


def run_reference(runner: ModelRunner, texts: Sequence[Text], exact: bool) -> Reference:
    """In fp32 if `exact`, else with the engine's types for activations and cache, and other last bits."""
    whole = Case("prefill", [Chunk(text, 0, len(text.token_ids)) for text in texts])
    model = _eager_model(runner, whole, exact)
    queries, attended = [], []

    def record(_: torch.nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        queries.append(inputs[0])
        attended.append(output)

    generator = torch.Generator(runner.context.device).manual_seed(0)

    def round_otherwise(_: torch.nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        noise = torch.randn(output.shape, generator=generator, device=output.device)
        return (output * (1 + _SUM_ERROR * noise)).to(output.dtype)

    for module in model.modules():
        if not exact and isinstance(module, Linear):
            module.register_forward_hook(round_otherwise)
        if isinstance(module, PagedAttention):
            module.register_forward_hook(record)
    layout = dataclasses.replace(state_layout(model), like=state_layout(runner.model))
    device = runner.context.device
    signature = Signature(layout, runner.context.max_model_len)
    inputs = InputBuffers(signature, len(whole.rows), len(texts), len(texts), device)
    pools = [
        pool if pool.block_size else pool._replace(num_blocks=texts[0].scratch.stop)
        for pool in layout.pools(blocks_per_table(texts))
    ]
    state, sequences = allocate_state(layout, pools, device), whole.step().sequences
    for sequence, text in zip(sequences, texts, strict=True):
        snapshots = tuple((length, slot) for length, slot in (text.snapshots or {}).items() if length)
        sequence.slots = StateSlots(FROM_ZERO, -1, snapshots)
    batch, caches = signature.unpack([*inputs.fill(sequences, None), *state])
    logprobs = model.logits(model(batch, caches)).log_softmax(-1)
    paged = [cache for cache, layer in zip(caches, layout.layers, strict=True) if layer.block_size]
    return Reference(logprobs, state, paged, queries, attended)


def _eager_model(runner: ModelRunner, case: Case, exact: bool) -> CausalLM:
    """It shares the weights, packed or not, so it takes no memory and follows any change to them."""
    unrounded = dataclasses.replace(runner.context.kv_format, dtype="float32", scale_features=(0, 0))
    context = dataclasses.replace(
        runner.context,
        may_round_inputs=not exact,
        images=None,
        kv_format=unrounded if exact else runner.context.kv_format,
        ops=OpSet(panel_width=runner.context.ops.panel_width),
        activation_dtype=torch.float32 if exact else runner.context.activation_dtype,
        allocate=lambda _, dtype: torch.empty(0, dtype=dtype, device=runner.context.device),
    )
    model = build_model(type(runner.model), runner.model.spec, context)
    if runner.adapters is not None:
        runner.adapters.equip(model, context, case.step().sequences)
    loaded = runner.model.state_dict()
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = loaded[name].to(tensor.dtype)
    return model
