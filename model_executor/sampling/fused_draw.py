"""Samples with the Triton kernels. The host writes one plan a step, which does not grow with the context."""

import math
import operator
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_executor.kernels.triton import sampling_kernels as layout
from model_executor.kernels.triton.sampling import sample
from model_executor.sampling.histories import Histories
from model_executor.sampling.transfer import upload, upload_into
from model_executor.step import SamplingSpec, ScheduledSequence, Sequel

_WORD = 4
_HEADER = struct.Struct("<iQ4x")
# A row's fields from TEMPERATURE to SEED, from POSITION to MASK_START, and from SLOT on.
_FIXED, _ADJUSTMENTS, _HISTORY = struct.Struct("<6fiQ"), struct.Struct("<4i"), struct.Struct("<7i")
_ROW_BYTES = layout.ROW_WORDS.value * _WORD
_NOTHING_VARIES = _ADJUSTMENTS.pack(-1, 0, 0, -1) + _HISTORY.pack(-1, 0, -1, 0, 0, 0, 0)
# Beside a mask, the words of lists that each row may have before a plan outgrows the graphs' buffer.
_LIST_WORDS = 1024
_LARGEST = layout.NO_CUT.value


class Plan(NamedTuple):
    words: Tensor
    num_rows: int
    num_scored: int
    # Whether a decode graph will carry it out.
    is_staged: bool

    @property
    def scored_rows(self) -> Tensor:
        """Those whose log-probabilities are reported."""
        return self.words[len(self.words) - self.num_scored :]


class _Row(NamedTuple):
    """A sampling spec as the kernels read it. Most sequences have the same one at every step."""

    fields: bytes
    # Whether it has a seed, biases or a mask, whose fields differ from plan to plan.
    varies: bool
    # Token ids, and then as many amounts. A ban is an amount of -inf.
    biases: bytes
    mask: bytes


class FusedDraw:
    def __init__(
        self, vocab_size: int, max_rows: int, device: torch.device, rng: np.random.Generator
    ) -> None:
        self._vocab_size, self._device, self._rng = vocab_size, device, rng
        self._mask_bytes = -(-vocab_size // 32) * _WORD
        capacity = _HEADER.size + max_rows * (_ROW_BYTES + self._mask_bytes + _LIST_WORDS * _WORD)
        self._staged = torch.zeros(capacity // _WORD, dtype=torch.int32, device=device)
        self._has_staged_rows = False
        self._results, self._tokens = (torch.zeros(max_rows, dtype=torch.int64, device=device) for _ in "rt")
        # The last draw's views of them, with their length.
        self._drawn = max_rows, (self._results, self._tokens)
        self.counts = torch.empty(max_rows, vocab_size, dtype=torch.int32, device=device)
        self._histories = Histories(max_rows)
        self._is_unfinished = False
        # Of the last plan.
        self._sequences: Sequence[ScheduledSequence] = ()
        self._specs: list[SamplingSpec] = []
        self._rows: list[_Row] = []
        self._fields = b""
        self._varying: list[int] = []
        self._penalized: list[int] = []

    def plan(
        self,
        sequences: Sequence[ScheduledSequence],
        scored_rows: list[int],
        may_stage: bool,
        sequel: Sequel | None = None,
    ) -> Plan:
        """Makes one upload. `draw` must follow."""
        if self._is_unfinished:  # An exception came between, so the device may lack tokens that count here.
            self._histories, self._specs, self._rows = Histories(len(self.counts)), [], []
            sequel = None
        self._is_unfinished = True
        if not (sequel and sequel.before is self._sequences):
            self._encode([sequence.sampling for sequence in sequences])
        plan = bytearray(_HEADER.pack(len(sequences), self._rng.bit_generator.random_raw()) + self._fields)
        self._add_what_varies(plan, sequences)
        if self._penalized:
            self._add_histories(plan, sequences)
        self._sequences = sequences
        _append(plan, scored_rows)
        words = np.frombuffer(plan, np.int32)
        if is_staged := may_stage and len(words) <= len(self._staged):
            self._has_staged_rows = True
            on_device = upload_into(self._staged, words)
        else:
            on_device = upload(words, np.int32, self._device)
        return Plan(on_device, len(sequences), len(scored_rows), is_staged)

    def unstage(self) -> None:
        """Decode graphs then sample nothing."""
        if self._has_staged_rows:
            self._staged[:1].zero_()
            self._has_staged_rows = False

    def draw_staged(self, logits: Tensor) -> None:
        """The end of a decode graph."""
        sample(logits, self._staged, self.counts, self._results, self._tokens)

    def draw(self, plan: Plan, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token or failure, and the same with 0 for a failure. Valid until the next draw."""
        if not plan.is_staged:
            sample(logits, plan.words, self.counts, self._results, self._tokens)
        self._is_unfinished = False
        if self._drawn[0] != plan.num_rows:
            self._drawn = plan.num_rows, (self._results[: plan.num_rows], self._tokens[: plan.num_rows])
        return self._drawn[1]

    def _encode(self, specs: list[SamplingSpec]) -> None:
        if len(specs) == len(self._specs) and all(map(operator.is_, specs, self._specs)):
            return
        known = dict(zip(map(id, self._specs), self._rows, strict=True))
        rows = [known.get(id(spec)) or self._row_of(spec) for spec in specs]
        varying = [index for index, row in enumerate(rows) if row.varies]
        penalized = [index for index, spec in enumerate(specs) if spec.penalties]
        if penalized:
            self._histories.follow([spec.penalties for spec in specs if spec.penalties])
        fields = b"".join([row.fields for row in rows])
        self._specs, self._rows, self._fields = specs, rows, fields
        self._varying, self._penalized = varying, penalized

    def _row_of(self, spec: SamplingSpec) -> _Row:
        temperature = spec.temperature and min(max(spec.temperature, 1e-30), 1e30)
        cut = -temperature * math.log(spec.min_p) if spec.min_p else _LARGEST
        given = spec.penalties
        penalties = (min(given.repetition, _LARGEST), given.frequency, given.presence) if given else (1, 0, 0)
        top_k = spec.top_k if spec.top_k < self._vocab_size else 0
        fixed = _FIXED.pack(temperature, spec.top_p, cut, *penalties, top_k, (spec.seed or 0) % 2**64)
        biases = {**(spec.logit_bias or {}), **dict.fromkeys(spec.banned_token_ids or (), -math.inf)}
        listed = struct.pack(f"<{len(biases)}i{len(biases)}f", *biases, *biases.values())
        mask = self._mask_of(spec)
        return _Row(fixed + _NOTHING_VARIES, bool(spec.seed is not None or listed or mask), listed, mask)

    def _mask_of(self, spec: SamplingSpec) -> bytes:
        mask = spec.token_mask[: self._mask_bytes].ljust(self._mask_bytes, b"\0") if spec.token_mask else b""
        if not spec.allowed_token_ids:
            return mask
        allowed = np.zeros(8 * self._mask_bytes, np.bool_)
        allowed[spec.allowed_token_ids] = True
        packed = np.packbits(allowed, bitorder="little")
        return (packed & np.frombuffer(mask, np.uint8) if mask else packed).tobytes()

    def _add_what_varies(self, plan: bytearray, sequences: Sequence[ScheduledSequence]) -> None:
        for index in self._varying:
            sequence, row = sequences[index], self._rows[index]
            position = -1 if sequence.sampling.seed is None else sequence.start + sequence.num_tokens
            bias_start, bias_count = len(plan) // _WORD, len(row.biases) // (2 * _WORD)
            mask_start = bias_start + 2 * bias_count if row.mask else -1
            plan += row.biases + row.mask
            offset = _HEADER.size + index * _ROW_BYTES + _FIXED.size
            _ADJUSTMENTS.pack_into(plan, offset, position, bias_start, bias_count, mask_start)

    def _add_histories(self, plan: bytearray, sequences: Sequence[ScheduledSequence]) -> None:
        is_all = len(self._penalized) == len(sequences)
        rows = sequences if is_all else [sequences[index] for index in self._penalized]
        last_ids = [each.sequence_id for each in self._sequences]
        fields, listed = self._histories.describe(rows, last_ids, len(plan) // _WORD)
        _append(plan, listed)
        table = np.ndarray((len(sequences), _ROW_BYTES // _WORD), np.int32, plan, _HEADER.size)
        table[slice(None) if is_all else self._penalized, layout.SLOT.value :] = fields


def _append(plan: bytearray, values: list[int]) -> None:
    plan += struct.pack(f"<{len(values)}i", *values)
