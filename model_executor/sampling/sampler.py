"""The end of a step: picks each sequence's next token, and scores the tokens that were asked about."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from compilation.profiling import label
from model_executor.sampling.adjustments import adjust_logits
from model_executor.sampling.device_draw import draw_on_device, processed_logits
from model_executor.sampling.host_draw import draw_on_host
from model_executor.sampling.logprobs import PendingLogprobs, ScoredRow
from model_executor.sampling.transfer import mark_queue, start_download, upload
from model_executor.step import NOT_FINITE, RULED_OUT, ScheduledSequence, Step, StepResult, TokenLogprobs

# Gives fp32 logits [len(rows), vocab] for token rows of the step. They may be overwritten, and are valid
# until the next call.
LogitsOf = Callable[[Sequence[int]], Tensor]

# Work that needs temporaries as wide as the vocabulary takes this many logits at a time.
_CHUNK_LOGITS = 1 << 23


class Sampled:
    """The outcome of a step that may still be running."""

    def __init__(
        self,
        step: Step,
        token_ids: Tensor | list[int],
        logprobs: list[PendingLogprobs],
        prompt_logprobs: list[PendingLogprobs],
    ) -> None:
        self._token_ids = token_ids
        self._step = step
        self._logprobs = logprobs
        self._prompt_logprobs = prompt_logprobs
        self._download = (
            None if isinstance(token_ids, list) else (start_download(token_ids), mark_queue(token_ids))
        )

    @property
    def token_ids(self) -> Tensor:
        """On the device: one id for each sequence that samples, in order. One that has failed gets 0."""
        return torch.as_tensor(self._token_ids, dtype=torch.int64).clamp(min=0)

    def result(self) -> StepResult:
        """Waits for this step, but not for a later one."""
        token_ids = iter(self._read_token_ids())
        result = StepResult(
            [[next(token_ids)] if sequence.samples else [] for sequence in self._step.sequences],
            _by_sequence(self._logprobs),
            _by_sequence(self._prompt_logprobs),
        )
        unscored = {sequence_id for rows in self._prompt_logprobs for sequence_id in rows.not_finite()}
        for sequence, new in zip(self._step.sequences, result.token_ids, strict=True):
            if sequence.sequence_id in unscored or (
                new == [RULED_OUT] and not sequence.sampling.adjusts_logits
            ):
                new[:] = [NOT_FINITE]
                result.prompt_logprobs.pop(sequence.sequence_id, None)
        return result

    def _read_token_ids(self) -> list[int]:
        if self._download is None:
            return cast(list[int], self._token_ids)
        token_ids, wait = self._download
        with label("wait"):
            wait()
        return token_ids.tolist()


class Sampler:
    def __init__(self, vocab_size: int, device: torch.device | str, seed: int, logprobs_mode: str) -> None:
        self._device = torch.device(device)
        self._on_host = self._device.type == "cpu"
        self._chunk_rows = max(_CHUNK_LOGITS // vocab_size, 1)
        self._rng = np.random.default_rng(seed % 2**64)
        self._viewed: tuple[Tensor, np.ndarray] | None = None
        self._reports_processed = logprobs_mode.startswith("processed_")
        self._reports_logits = logprobs_mode.endswith("_logits")

    def run(self, step: Step, logits_of: LogitsOf) -> Sampled:
        """Queues all the work of sampling `step`, without waiting for the device."""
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
        if not sampling:
            return Sampled(step, torch.empty(0, dtype=torch.int64, device=self._device), [], prompt_logprobs)

        logits = logits_of(last_rows)
        if len(sampling) <= self._chunk_rows:
            return Sampled(step, *self._sample(logits, sampling), prompt_logprobs)
        token_ids = []
        logprobs: list[PendingLogprobs] = []
        for chunk in self._chunks(len(sampling)):
            chunk_token_ids, chunk_logprobs = self._sample(logits[chunk], sampling[chunk])
            token_ids.append(torch.as_tensor(chunk_token_ids))
            logprobs += chunk_logprobs
        return Sampled(step, torch.cat(token_ids), logprobs, prompt_logprobs)

    def _sample(
        self, logits: Tensor, sequences: list[ScheduledSequence]
    ) -> tuple[Tensor | list[int], list[PendingLogprobs]]:
        specs = [sequence.sampling for sequence in sequences]
        scored = {
            row: ScoredRow(sequence.sequence_id, sequence.sampling.num_logprobs)
            for row, sequence in enumerate(sequences)
            if sequence.sampling.num_logprobs is not None
        }
        if not scored:
            adjust_logits(logits, specs)
            return self._choose(logits, sequences), []

        rows = upload(list(scored), np.int64, self._device)
        if self._reports_processed:
            adjust_logits(logits, specs)
            reported = processed_logits(logits[rows], [specs[row] for row in scored])
        else:
            reported = logits[rows]
            adjust_logits(logits, specs)
        token_ids = self._choose(logits, sequences)
        chosen = torch.as_tensor(token_ids)[rows].clamp_(min=0)
        return token_ids, [PendingLogprobs(self._scores(reported), chosen, list(scored.values()))]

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


def _by_sequence(pending: list[PendingLogprobs]) -> dict[int, list[TokenLogprobs]]:
    entries: dict[int, list[TokenLogprobs]] = {}
    for rows in pending:
        for sequence_id, entry in rows.read():
            entries.setdefault(sequence_id, []).append(entry)
    return entries
