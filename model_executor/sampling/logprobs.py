"""Scores of chosen tokens, reduced on the device so that only a few numbers a row reach the host."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from model_executor.sampling.transfer import start_download
from model_executor.step import TokenLogprobs


class ScoredRow(NamedTuple):
    sequence_id: int
    num_logprobs: int


class PendingLogprobs:
    """Rows of scores [rows, vocab], each with one chosen token, on their way to the host."""

    def __init__(self, scores: Tensor, token_ids: Tensor, rows: list[ScoredRow]) -> None:
        self._rows = rows
        chosen = scores.gather(1, token_ids.unsqueeze(1))
        ranks = (scores > chosen).sum(dim=1) + 1
        top = scores.topk(max(row.num_logprobs or 1 for row in rows), dim=1)
        columns = (token_ids, chosen.squeeze(1), ranks, top.indices, top.values)
        self._columns = [start_download(column) for column in columns]

    def not_finite(self) -> set[int]:
        """The ids of the sequences that have a row whose best score is not finite. NaN sorts as the best."""
        best = self._columns[-1][:, 0].tolist()
        return {
            row.sequence_id for row, each in zip(self._rows, best, strict=True) if not math.isfinite(each)
        }

    def read(self) -> Iterator[tuple[int, TokenLogprobs]]:
        """Each row's sequence id and scores. The downloads must have ended."""
        columns = [column.tolist() for column in self._columns]
        for (sequence_id, count), token_id, score, rank, top_ids, top_scores in zip(
            self._rows, *columns, strict=True
        ):
            yield sequence_id, TokenLogprobs(token_id, score, rank, top_ids[:count], top_scores[:count])
