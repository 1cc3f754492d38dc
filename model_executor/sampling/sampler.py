"""The end of a step: picks each sequence's next token, and scores the tokens that were asked about."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from compilation.profiling import label
from model_executor.sampling.adjustments import adjust_logits
from model_executor.sampling.device_draw import draw_on_device, processed_logits
from model_executor.sampling.host_draw import draw_on_host
from model_executor.sampling.logprobs import PendingLogprobs, ScoredRow
from model_executor.sampling.transfer import mark_queue, start_download, upload
from model_executor.step import (
    NOT_FINITE,
    RULED_OUT,
    SamplingSpec,
    ScheduledSequence,
    Step,
    StepResult,
    TokenLogprobs,
)

if TYPE_CHECKING:
    from model_executor.sampling.fused_draw import FusedDraw, Plan

# Gives fp32 logits [len(rows), vocab] for token rows of the step. They may be overwritten, and are valid
# until the next call.
LogitsOf = Callable[[Sequence[int]], Tensor]

# Work that needs temporaries as wide as the vocabulary takes this many logits at a time.
_CHUNK_LOGITS = 1 << 23


class _Drawn(NamedTuple):
    # A token or the code of a failure, for each row.
    token_ids: Tensor | list[int]
    logprobs: list[PendingLogprobs]
    # The same with 0 for a failure, where that comes for free.
    valid_ids: Tensor | None = None


class _Staged(NamedTuple):
    sequences: list[ScheduledSequence]
    scored_rows: list[int]
    may_stage: bool


class Sampled:
    """The outcome of a step that may still be running."""

    def __init__(self, step: Step, drawn: _Drawn, prompt_logprobs: list[PendingLogprobs]) -> None:
        self._token_ids, self._logprobs, self._valid_ids = token_ids, _, _ = drawn
        self._step = step
        self._prompt_logprobs = prompt_logprobs
        self._download = (
            None if isinstance(token_ids, list) else (start_download(token_ids), mark_queue(token_ids))
        )

    @property
    def token_ids(self) -> Tensor:
        """On the device: one id for each sequence that samples, in order. One that has failed gets 0.

        It is valid until the next step samples.
        """
        if self._valid_ids is not None:
            return self._valid_ids
        return torch.as_tensor(self._token_ids, dtype=torch.int64).clamp(min=0)

    def result(self) -> StepResult:
        """Waits for this step, but not for a later one."""
        read = self._read_token_ids()
        token_ids = [[each] for each in read]
        if len(read) < len(self._step.sequences):
            sampled = iter(token_ids)
            token_ids = [next(sampled) if sequence.samples else [] for sequence in self._step.sequences]
        result = StepResult(token_ids, _by_sequence(self._logprobs), _by_sequence(self._prompt_logprobs))
        unscored = {sequence_id for rows in self._prompt_logprobs for sequence_id in rows.not_finite()}
        if not unscored and RULED_OUT not in read:
            return result
        for sequence, new in zip(self._step.sequences, result.token_ids, strict=True):
            if sequence.sequence_id in unscored or (
                new == [RULED_OUT] and not sequence.sampling.adjusts_logits
            ):
                new[:] = [NOT_FINITE]
                result.prompt_logprobs.pop(sequence.sequence_id, None)
        return result

    def by_sequence(self) -> dict[int, int]:
        """As `token_ids`, on the host and by sequence id. It waits for this step."""
        sampling = (sequence.sequence_id for sequence in self._step.sequences if sequence.samples)
        return {key: max(each, 0) for key, each in zip(sampling, self._read_token_ids(), strict=True)}

    def _read_token_ids(self) -> list[int]:
        if self._download is None:
            return cast(list[int], self._token_ids)
        token_ids, wait = self._download
        with label("wait"):
            wait()
        return token_ids.tolist()


class Sampler:
    def __init__(
        self, vocab_size: int, device: torch.device | str, seed: int, logprobs_mode: str, fused_rows: int = 0
    ) -> None:
        """With `fused_rows`, the most that a step samples, it uses the Triton kernels."""
        self._device = torch.device(device)
        self._on_host = self._device.type == "cpu"
        self._chunk_rows = max(_CHUNK_LOGITS // vocab_size, 1)
        self._rng = np.random.default_rng(seed % 2**64)
        self._viewed: tuple[Tensor, np.ndarray] | None = None
        self._reports_processed = logprobs_mode.startswith("processed_")
        self._reports_logits = logprobs_mode.endswith("_logits")
        self._last: Sampled | None = None
        self._fused: FusedDraw | None = None
        # The plan of a step that is about to replay a decode graph, and the rows that it scores.
        self._planned: tuple[Plan, list[int]] | None = None
        self._staged: _Staged | None = None
        if fused_rows:
            from model_executor.sampling import fused_draw  # which imports Triton

            self._fused = fused_draw.FusedDraw(vocab_size, fused_rows, self._device, self._rng)

    @property
    def gpu_state(self) -> list[Tensor]:
        """Large tensors whose contents no later request needs."""
        return [self._fused.counts] if self._fused and self._device.type == "cuda" else []

    def stage(self, step: Step | None) -> None:
        """Has the decode graph that is about to run sample this step, if it can. `run` must follow."""
        if self._fused is None:
            return
        last, self._staged, self._planned = self._staged, None, None
        if step and step.sequel and last and step.sequel.before is last.sequences:
            self._staged = _Staged(step.sequences, last.scored_rows, last.may_stage)
        elif step and not [each for each in step.sequences if each.prompt_logprobs or not each.samples]:
            scored = _scored_rows(step.sequences)
            # The graph would adjust the logits before their raw values had been copied.
            adjusts_scored = any(step.sequences[row].sampling.adjusts_logits for row in scored)
            self._staged = _Staged(step.sequences, scored, self._reports_processed or not adjusts_scored)
        if step and self._staged:
            with label("sample"):
                self._planned = self._fused.plan(*self._staged, step.sequel), self._staged.scored_rows
        if not (self._planned and self._planned[0].is_staged):
            self._fused.unstage()

    def run_staged(self, logits: Tensor) -> None:
        """The end of a decode graph."""
        if self._fused is not None:
            self._fused.draw_staged(logits)

    def run(self, step: Step, logits_of: LogitsOf) -> Sampled:
        """Queues all the work of sampling `step`, without waiting for the device."""
        if self._planned:
            return Sampled(step, self._sample(logits_of(range(len(step.sequences))), step.sequences), [])
        sampling, last_rows = [], []
        prompt_logprobs: list[PendingLogprobs] = []
        row = 0
        for sequence in step.sequences:
            if sequence.prompt_logprobs is not None:
                prompt_logprobs += self._score_prompt(sequence, row, logits_of)
            row += sequence.num_tokens
            if sequence.samples:
                sampling.append(sequence)
                last_rows.append(row - 1)
        if sampling:
            drawn = self._sample_in_chunks(logits_of(last_rows), sampling)
        else:
            drawn = _Drawn(torch.empty(0, dtype=torch.int64, device=self._device), [])
        self._last = Sampled(step, drawn, prompt_logprobs)
        return self._last

    def _sample_in_chunks(self, logits: Tensor, sequences: list[ScheduledSequence]) -> _Drawn:
        if self._fused or len(sequences) <= self._chunk_rows:
            return self._sample(logits, sequences)
        parts = [self._sample(logits[chunk], sequences[chunk]) for chunk in self._chunks(len(sequences))]
        token_ids = torch.cat([torch.as_tensor(part.token_ids) for part in parts])
        return _Drawn(token_ids, [rows for part in parts for rows in part.logprobs])

    def _sample(self, logits: Tensor, sequences: list[ScheduledSequence]) -> _Drawn:
        (plan, scored), self._planned = self._planned or (None, _scored_rows(sequences)), None
        if self._fused and plan is None:
            plan = self._fused.plan(sequences, scored, may_stage=False)
        if not scored:
            return self._adjust_and_choose(logits, sequences, plan)

        rows = plan.scored_rows if plan else upload(scored, np.int64, self._device)
        raw = None if self._reports_processed else logits.index_select(0, rows)
        drawn = self._adjust_and_choose(logits, sequences, plan)
        chosen = torch.as_tensor(drawn.token_ids).index_select(0, rows).clamp_(min=0)
        for chunk in self._chunks(len(scored)):
            asking = [sequences[row] for row in scored[chunk]]
            if raw is None:
                specs = [sequence.sampling for sequence in asking]
                reported = processed_logits(logits.index_select(0, rows[chunk]), specs)
            else:
                reported = raw[chunk]
            counts = [ScoredRow(each.sequence_id, each.sampling.num_logprobs or 0) for each in asking]
            drawn.logprobs.append(PendingLogprobs(self._scores(reported), chosen[chunk], counts))
        return drawn

    def _adjust_and_choose(
        self, logits: Tensor, sequences: list[ScheduledSequence], plan: "Plan | None"
    ) -> _Drawn:
        if self._fused and plan:
            results, valid_ids = self._fused.draw(plan, logits)
            return _Drawn(results, [], valid_ids)
        adjust_logits(logits, self._with_tokens_in_flight(sequences))
        return _Drawn(self._choose(logits, sequences), [])

    def _with_tokens_in_flight(self, sequences: list[ScheduledSequence]) -> list[SamplingSpec]:
        """The last step's tokens are waited for, while the device is busy with this one's forward pass."""
        specs, last = [sequence.sampling for sequence in sequences], None
        for row, sequence in enumerate(sequences):
            if (penalties := specs[row].penalties) and len(
                penalties.token_ids
            ) < sequence.start + sequence.num_tokens:
                assert self._last is not None
                last = last or self._last.by_sequence()
                history = [*penalties.token_ids, last[sequence.sequence_id]]
                specs[row] = dataclasses.replace(
                    specs[row], penalties=dataclasses.replace(penalties, token_ids=history)
                )
        return specs

    def _choose(self, logits: Tensor, sequences: list[ScheduledSequence]) -> Tensor | list[int]:
        """On the CPU no tensor is made: the model has just emptied the caches, so each torch call is slow."""
        if self._on_host:
            return [
                self._choose_on_host(row, sequence)
                for row, sequence in zip(self._array_of(logits), sequences, strict=True)
            ]

        best, chosen = logits.max(dim=1)
        drawing = {row: sequence for row, sequence in enumerate(sequences) if sequence.sampling.temperature}
        if drawing:
            rows = upload(list(drawing), np.int64, self._device)
            specs = [sequence.sampling for sequence in drawing.values()]
            uniforms = [self._rng_for(sequence).random() for sequence in drawing.values()]
            chosen[rows] = draw_on_device(logits[rows], specs, uniforms)
        return chosen.masked_fill_(best.isinf(), RULED_OUT).masked_fill_(best.isnan(), NOT_FINITE)

    def _choose_on_host(self, row: np.ndarray, sequence: ScheduledSequence) -> int:
        """NaN counts as the greatest value, so the chosen logit alone tells whether the row is sound."""
        spec = sequence.sampling
        token_id = draw_on_host(row, spec, self._rng_for(sequence)) if spec.temperature else int(row.argmax())
        if math.isfinite(logit := row[token_id]):
            return token_id
        return NOT_FINITE if math.isnan(logit) else RULED_OUT

    def _array_of(self, logits: Tensor) -> np.ndarray:
        """A decode graph returns the same tensor at every step."""
        if self._viewed is None or self._viewed[0] is not logits:
            self._viewed = logits, logits.numpy()
        return self._viewed[1]

    def _rng_for(self, sequence: ScheduledSequence) -> np.random.Generator:
        """A seeded draw depends on the seed and the position alone, whatever was batched or recomputed."""
        if sequence.sampling.seed is None:
            return self._rng
        return np.random.default_rng([sequence.start + sequence.num_tokens, sequence.sampling.seed % 2**64])

    def _score_prompt(
        self, sequence: ScheduledSequence, first_row: int, logits_of: LogitsOf
    ) -> Iterator[PendingLogprobs]:
        spec = sequence.prompt_logprobs
        assert spec is not None
        rows = range(first_row + spec.offset, first_row + spec.offset + len(spec.token_ids))
        for chunk in self._chunks(len(rows)):
            scores = self._scores(logits_of(list(rows[chunk])))
            token_ids = upload(spec.token_ids[chunk], np.int64, self._device)
            scored = [ScoredRow(sequence.sequence_id, spec.num_logprobs)] * len(token_ids)
            yield PendingLogprobs(scores, token_ids, scored)

    def _scores(self, logits: Tensor) -> Tensor:
        return logits if self._reports_logits else logits.log_softmax(dim=1)

    def _chunks(self, num_rows: int) -> list[slice]:
        return [slice(first, first + self._chunk_rows) for first in range(0, num_rows, self._chunk_rows)]


def _scored_rows(sequences: list[ScheduledSequence]) -> list[int]:
    return [row for row, sequence in enumerate(sequences) if sequence.sampling.num_logprobs is not None]


def _by_sequence(pending: list[PendingLogprobs]) -> dict[int, list[TokenLogprobs]]:
    entries: dict[int, list[TokenLogprobs]] = {}
    for rows in pending:
        for sequence_id, entry in rows.read():
            entries.setdefault(sequence_id, []).append(entry)
    return entries
