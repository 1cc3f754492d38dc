"""Finds the first place in a step that differs from the reference.

Fusion removes most values of the model. Those around attention survive it, and are also where pieces meet.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from compilation.config import ATTENTION_OP
from compilation.descriptions import named_arguments
from compilation.ops.cache import from_cache
from compilation.program import StoredProgram
from compilation.torch_internals import OpInterceptor, OpOverload, schema
from compiled_llm.verify.cases import Case
from compiled_llm.verify.comparison import Comparison
from compiled_llm.verify.report import Divergence

# Of a row's norm. Summing in another order stays far below it in fp32.
_RELATIVE_LIMIT = 1e-4
# Times the error of eager PyTorch in the engine's types, at the same place.
_ROUNDING_MARGIN = 4


class _AttentionWatcher(OpInterceptor):
    def __init__(self) -> None:
        super().__init__()
        self.queries: list[Tensor] = []
        self.attended: list[Tensor] = []

    def intercept(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if schema(op).name == ATTENTION_OP:
            named = named_arguments(op, args, kwargs)
            self.queries.append(named["query"].clone())
            self.attended.append(named["out"].clone())
        return result


def find_divergence(comparison: Comparison, case: Case, graphs: bool, watch: bool) -> Divergence:
    """Without `watch`, or inside a full graph, only what the step leaves in the cache can be seen."""
    runner, exact, rounded = comparison.runner, comparison.exact, comparison.rounded
    step, rows = case.step(), case.rows
    watcher, key_sizes = _AttentionWatcher(), [cache.tensors[0].shape[-1] for cache in exact.caches]
    with comparison.cache_before(case):
        with watcher if watch else contextlib.nullcontext():
            runner.forward(step, runner.bucket_for(step) if graphs else None)
        written = [
            from_cache(keys[slots], values[slots], size)
            for ((keys, values), slots), size in zip(comparison.written_by(case), key_sizes, strict=True)
        ]

    def differs(actual: Tensor, expected: Tensor, rounding: float) -> bool:
        error = _relative_error(actual[: len(rows)], expected)
        return not error <= max(_RELATIVE_LIMIT, _ROUNDING_MARGIN * rounding)

    def activations_differ(name: str, layer: int) -> bool:
        actual, expected, eager = (getattr(source, name)[layer] for source in (watcher, exact, rounded))
        return differs(actual, expected[rows], _relative_error(eager, expected))

    def cache_differs(layer: int) -> bool:
        pairs = (
            from_cache(keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots], key_sizes[layer])
            for (keys, values), slots, _ in (exact.caches[layer], rounded.caches[layer])
        )
        return any(
            differs(actual, expected[rows], _relative_error(eager, expected))
            for actual, expected, eager in zip(written[layer], *pairs, strict=True)
        )

    layers = len(written)
    watched = len(watcher.queries) == len(exact.queries) == layers
    caveat = "" if watched else " (judged by the cache alone, so the attention before may be at fault)"
    pieces = _pieces_by_stage(runner.program, layers)
    if not layers:
        return Divergence(
            0, sorted(set(pieces[0])), "in a model with no cached attention at which to compare"
        )
    # Recurrent layers are not counted.
    noun = "layer" if case.chunks[0].text.snapshots is None else "attention layer"
    for layer in range(layers):
        wrong_query = watched and activations_differ("queries", layer)
        if wrong_query or cache_differs(layer):
            start = f"{noun} {layer - 1}'s attention" if layer else "the embedding"
            place = f"between {start} and {noun} {layer}'s attention{caveat if layer else ''}"
            return Divergence(layer, pieces[2 * layer], place)
        if watched and activations_differ("attended", layer):
            return Divergence(layer, pieces[2 * layer + 1], f"the attention of {noun} {layer}")
    last = layers - 1
    return Divergence(last, pieces[-1], f"between {noun} {last}'s attention and the logits{caveat}")


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.flatten(1).float(), expected.flatten(1)
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)).max().item()


def _pieces_by_stage(program: StoredProgram | None, layers: int) -> list[list[int]]:
    """The pieces before the first attention, that attention, those up to the next one, and so on."""
    stages: list[list[int]] = [[]]
    for call in program.calls if program else ():
        assert program is not None
        source = program.code[call.piece][0].code.source
        if call.piece in program.split_ops and ATTENTION_OP.replace("::", ".") in source:
            stages += [[call.piece], []]
        else:
            stages[-1].append(call.piece)
    # Unless the model is split at attention, any of its pieces may hold any stage.
    return stages if len(stages) > 1 else [sorted(set(stages[0]))] * (2 * layers + 1)
