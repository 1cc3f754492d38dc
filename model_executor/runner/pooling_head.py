"""Pools the hidden states of a step into a vector for each text that it completes."""

from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor, nn

from model_executor.checkpoint import Checkpoint
from model_executor.config import RunnerConfig
from model_executor.control import SubmittedStep
from model_executor.models.base import CausalLM
from model_executor.models.pooling.dense import DenseLayer, Normalize
from model_executor.models.recipe.model import ImportedPoolingModel
from model_executor.runner.heads import RowsOf
from model_executor.runner.inputs import InputBuffers
from model_executor.sampling.transfer import mark_queue, start_download
from model_executor.step import NOT_FINITE, ScheduledSequence, Step, StepResult


class _Pooled:
    def __init__(self, step: Step, vectors: Tensor) -> None:
        self._step, self._vectors, self._wait = step, start_download(vectors), mark_queue(vectors)

    def result(self) -> StepResult:
        """A text that is done gets one token, which ends it."""
        self._wait()
        result, vectors = StepResult([]), iter(self._vectors.numpy())
        for sequence in self._step.sequences:
            if not sequence.samples:
                result.token_ids.append([])
            elif np.isfinite(vector := next(vectors)).all():
                result.token_ids.append([0])
                result.pooled[sequence.sequence_id] = vector
            else:
                result.token_ids.append([NOT_FINITE])
        return result


class PoolingHead:
    def __init__(self, model: CausalLM, config: RunnerConfig, device: torch.device) -> None:
        pooling = model.spec.pooling
        assert pooling is not None and isinstance(model, ImportedPoolingModel)
        options = config.model
        checkpoint = Checkpoint(options.model, options.revision, config.load.download_dir, options.hf_token)
        layers = [DenseLayer(layer, checkpoint) if layer else Normalize() for layer in pooling.layers]
        self._model, self._modes, self._layers = model, pooling.modes, nn.Sequential(*layers).to(device)
        self._reads_first = pooling.modes == ("cls",) and pooling.pools_prompt
        # What the chunks so far of a decoder's text give in each mode. An aborted text leaves its own.
        self._partial: OrderedDict[int, list[Tensor]] = OrderedDict()
        self._most_partial = 2 * config.max_num_seqs

    def project(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)

    end_decode = project

    def stage(self, step: Step | None) -> None:
        """Pooling is no part of a graph."""

    def feed(self, step: Step, inputs: InputBuffers) -> None:
        inputs.rows_read = (
            "first" if self._reads_first else "last" if self._modes == ("lasttoken",) else "all"
        )

    def run(self, step: Step, rows_of: RowsOf) -> SubmittedStep:
        counts = [sequence.num_tokens for sequence in step.sequences]
        hidden = rows_of(range(sum(counts)))
        pooled = [self._pool(*each) for each in zip(step.sequences, hidden.split(counts), strict=True)]
        if not (vectors := [vector for vector in pooled if vector is not None]):
            return _Pooled(step, hidden[:0])
        return _Pooled(step, self._layers(self._model.classify(torch.stack(vectors))))

    def _pool(self, sequence: ScheduledSequence, rows: Tensor) -> Tensor | None:
        if self._modes == ("lasttoken",):
            return rows[-1] if sequence.samples else None
        end = sequence.start + len(rows)
        first = sequence.sampling.first_pooled
        if end <= first:
            return None
        start = max(sequence.start, first)
        parts = [_reduce(mode, rows[start - sequence.start :], start) for mode in self._modes]
        # A preempted text starts again, and must not keep its old place among those to forget.
        earlier = self._partial.pop(sequence.sequence_id, [])
        if start > first:
            parts = [_join(*each) for each in zip(self._modes, earlier, parts, strict=True)]
        if not sequence.samples:
            self._partial[sequence.sequence_id] = parts
            if len(self._partial) > self._most_partial:
                self._partial.popitem(last=False)
            return None
        count = end - first
        divisors = {
            "mean": count,
            "mean_sqrt_len_tokens": count**0.5,
            "weightedmean": count * (first + end + 1) / 2,
        }
        parts = [
            part / divisors[mode] if mode in divisors else part
            for mode, part in zip(self._modes, parts, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _reduce(mode: str, rows: Tensor, start: int) -> Tensor:
    if mode == "weightedmean":
        return torch.arange(start + 1.0, start + len(rows) + 1, device=rows.device) @ rows
    if mode in ("cls", "lasttoken"):
        return rows[0 if mode == "cls" else -1]
    return rows.amax(0) if mode == "max" else rows.sum(0)


def _join(mode: str, earlier: Tensor, later: Tensor) -> Tensor:
    return later if mode == "lasttoken" else earlier.maximum(later) if mode == "max" else earlier + later
