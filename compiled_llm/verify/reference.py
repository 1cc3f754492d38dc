"""Runs the texts as -O0 does, in plain PyTorch, on the engine's own weights."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compilation.ops import OpSet
from compiled_llm.verify.cases import Case, Chunk, Text
from kv.tensors import allocate_caches
from model_executor.formats.scheme import Scheme
from model_executor.layers.attention import PagedAttention
from model_executor.loader.build import build_model
from model_executor.models.base import CausalLM
from model_executor.runner import ModelRunner
from model_executor.runner.inputs import InputBuffers


@dataclass(frozen=True)
class Reference:
    """But for the caches, each tensor has a row for each token of the texts."""

    logprobs: Tensor
    slots: Tensor
    # Each layer's keys, then its values.
    caches: list[Tensor]
    # For each layer, what goes into its attention and what comes out.
    queries: list[Tensor]
    attended: list[Tensor]


def run_reference(runner: ModelRunner, texts: Sequence[Text], exact: bool) -> Reference:
    """In fp32 if `exact`, else with the engine's types for activations and cache."""
    context, layout = runner.context, runner.layout
    whole = Case("prefill", [Chunk(text, 0, len(text.token_ids)) for text in texts])
    model = _eager_model(runner, whole, exact)
    queries, attended = [], []

    def record(_: torch.nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        queries.append(inputs[0])
        attended.append(output)

    for module in model.modules():
        if isinstance(module, PagedAttention):
            module.register_forward_hook(record)
    num_blocks = sum(len(text.block_ids) for text in texts)
    inputs = InputBuffers(
        len(whole.rows), len(texts), len(texts), num_blocks, layout.block_size, context.device
    )
    batch = inputs.fill(whole.step().sequences, None)
    caches = allocate_caches(
        dataclasses.replace(layout, dtype="float32") if exact else layout, num_blocks, context.device
    )
    logprobs = model.logits(model(batch, caches)).log_softmax(-1)
    return Reference(logprobs, batch.slots, [tensor for pair in caches for tensor in pair], queries, attended)


def _eager_model(runner: ModelRunner, case: Case, exact: bool) -> CausalLM:
    """It shares the weights, packed or not, so it takes no memory and follows any change to them."""

    def scheme_of(layer: str) -> Scheme | None:
        scheme = runner.context.scheme_of(layer)
        return dataclasses.replace(scheme, int8_activations=False) if scheme and exact else scheme

    context = dataclasses.replace(
        runner.context,
        scheme_of=scheme_of,
        ops=OpSet(panel_width=runner.context.ops.panel_width),
        activation_dtype=torch.float32 if exact else runner.context.activation_dtype,
        allocate=lambda _, dtype: torch.empty(0, dtype=dtype, device=runner.context.device),
    )
    model = build_model(type(runner.model), runner.model.spec, context)
    if runner.adapters is not None:
        runner.adapters.equip(model, context, case.step().sequences)
    for name, parameter in model.named_parameters():
        parameter.data = runner.model.get_parameter(name).to(parameter.dtype)
    return model
