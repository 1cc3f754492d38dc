"""Runs steps on an engine, and measures how far its log-probabilities are from the reference's."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from compilation.ops.cache import to_cache
from compilation.passes.matmuls import DropUnsampledRows
from compiled_llm.verify.cases import Case, Text
from compiled_llm.verify.reference import run_reference
from compiled_llm.verify.report import StepCheck
from model_executor.control import GetCompileReport
from model_executor.formats.base import Matrix
from model_executor.layers.context import state_layout
from model_executor.runner.runner import ModelRunner

# What the engine promises in fp32, and with a 16-bit cache.
LOGPROB_LIMIT = 2e-3
KL_LIMIT = 1e-4
# In 16 bits, a right engine rounds about as much as eager PyTorch does, but at other places. KL is a square,
# so these allow twice eager's error on average, and one token with four times that of its worst.
_MEAN_MARGIN, _WORST_MARGIN = 4, 16
_FP32_MARGIN = 4
# Bounds the temporaries, which are as wide as the vocabulary.
_ROWS_AT_ONCE = 32


class Comparison:
    def __init__(self, runner: ModelRunner, texts: Sequence[Text]) -> None:
        self.runner, self._layout = runner, state_layout(runner.model)
        self._drops_rows = bool(runner.control(GetCompileReport()).pass_matches.get(DropUnsampledRows.name))
        for adapter in {text.adapter for text in texts if text.adapter}:
            assert runner.adapters is not None
            runner.adapters.invent(adapter)
        self.exact = run_reference(runner, texts, exact=True)
        context, layers = runner.context, runner.model.modules()
        self._rounds_activations = any(isinstance(part, Matrix) and part.rounds_inputs for part in layers)
        is_cache_exact = context.kv_format.dtype == "float32" or not self._layout.layers
        wide = is_cache_exact and context.activation_dtype == torch.float32
        in_fp32 = wide and not self._rounds_activations
        self.rounded = run_reference(runner, texts, exact=False)
        self._rounding_kl = None if in_fp32 else _kl(self.exact.logprobs, self.rounded.logprobs)
        # Some models, such as small Pythias, magnify fp32's own rounding past the promise.
        self._sensitivity = _largest_difference(self.exact.logprobs, self.rounded.logprobs).max().item()
        self._limit = max(LOGPROB_LIMIT, _FP32_MARGIN * self._sensitivity)

    @property
    def measure(self) -> str:
        states = ", of a softmax over each hidden state" if self.runner.model.spec.pooling else ""
        return self._measure + states

    @property
    def _measure(self) -> str:
        if self._rounding_kl is None:
            why = f", as fp32's rounding alone moves this model by {self._sensitivity:.0e}"
            limit = f"{self._limit:.0e}{why if self._limit > LOGPROB_LIMIT else ''}"
            return f"the largest difference in any log-probability; the limit is {limit}"
        also = " and rounded activations" if self._rounds_activations else ""
        dtype = self.runner.context.kv_format.dtype
        return (
            f"mean KL divergence from fp32; eager PyTorch with a {dtype} cache{also} has "
            f"{self._rounding_kl.mean():.1e}"
        )

    def check(self, case: Case, graphs: bool = True) -> StepCheck:
        step, rows = case.step(), case.rows
        bucket = self.runner.bucket_for(step) if graphs else None
        measure = _largest_difference if self._rounding_kl is None else _kl

        def errors_of(case: Case) -> Tensor:
            logits_of = self.runner.forward(
                case.step(), self.runner.bucket_for(case.step()) if graphs else None
            )
            rows, parts = case.rows, []
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                part = rows[first : first + _ROWS_AT_ONCE]
                actual = logits_of(range(first, first + len(part))).log_softmax(-1)
                parts.append(measure(self.exact.logprobs[part], actual))
            return torch.cat(parts)

        with self.cache_before(case):
            errors = errors_of(case)
            for sequel in case.sequels():
                errors, rows = torch.cat([errors, errors_of(sequel)]), rows + sequel.rows
        if self._drops_rows and len(case.rows) > len(case.chunks):
            # The step as it is served, which computes only one token of each sequence to the end.
            starts = list(itertools.accumulate((chunk.length for chunk in case.chunks), initial=0))
            with self.cache_before(case):
                logits_of = self.runner.forward(step, bucket, all_rows=False)
            reads_first = self.runner.graphs.inputs.rows_read == "first"
            read = starts[:-1] if reads_first else [start - 1 for start in starts[1:]]
            served = measure(self.exact.logprobs[[rows[n] for n in read]], logits_of(read).log_softmax(-1))
            errors[read] = errors[read].maximum(served)
        graph = f"{bucket.kind} {bucket.size}" if bucket else None
        if (rounding := self._rounding_kl) is None:
            return StepCheck(case.kind, len(case.rows), graph, errors.max().item(), self._limit)
        allowance = _MEAN_MARGIN * rounding[rows].mean() + _WORST_MARGIN * rounding.max() / len(set(rows))
        return StepCheck(
            case.kind, len(case.rows), graph, errors.mean().item(), max(KL_LIMIT, allowance.item())
        )

    @contextlib.contextmanager
    def cache_before(self, case: Case) -> Iterator[None]:
        """Gives the step the reference's state, so that no step inherits another's fault.

        The slots that it must write hold NaN. Afterwards the blocks hold what they did before.
        """
        expected, layout = self.exact.state, self._layout
        state = [tensor[: len(like)] for tensor, like in zip(self.runner.caches, expected, strict=True)]
        saved = [tensor.clone() for tensor in state]
        try:
            for layer, (_, own) in zip(layout.layers, layout.places, strict=True):
                contents: Sequence[Tensor] = [expected[number] for number in own]
                if layer.block_size:
                    contents = to_cache(contents[0], contents[1], state[own[0]])
                for number, values in zip(own, contents, strict=True):
                    state[number].copy_(values)
                    if not layer.block_size:
                        state[number][case.chunks[0].text.scratch.start :] = torch.nan
            for pair, slots in self.written_by(case):
                for cache in pair:
                    cache[slots] = torch.nan if cache.is_floating_point() else -1  # the bytes of a NaN scale
            yield
        finally:
            for tensor, values in zip(state, saved, strict=True):
                tensor.copy_(values)

    def written_by(self, case: Case) -> list[tuple[list[Tensor], tuple[Tensor, Tensor]]]:
        """For each attention, the engine's keys and values, and their index for the step's tokens."""
        layout, size, rows = self._layout, self.runner.context.kv_format.block_size, case.rows
        places = [
            place for place, layer in zip(layout.places, layout.layers, strict=True) if layer.block_size
        ]
        slots = [cache.slots[rows] for cache in self.exact.caches]
        return [
            ([self.runner.caches[number] for number in place.tensors], (own // size, own % size))
            for place, own in zip(places, slots, strict=True)
        ]


def _largest_difference(expected: Tensor, actual: Tensor) -> Tensor:
    return (expected - actual).abs().amax(-1)


def _kl(expected: Tensor, actual: Tensor) -> Tensor:
    """Written as terms that are each positive, since the usual sum drowns in fp32 rounding."""
    difference = actual - expected
    return (actual.exp() - expected.exp() * (1 + difference)).sum(-1).abs()
