"""A weight format in one file: each row is float16, divided by its largest magnitude."""

import torch
import torch.nn.functional as F

from model_executor.formats.base import Matrix


def normalised(rows):
    largest = rows.float().abs().amax(1, keepdim=True)
    return (rows / largest).half(), largest


class RowScaled(Matrix):
    def __init__(self, shape, storage):
        super().__init__(shape, storage)
        self.codes = storage.parameter((self.features, self.depth), torch.float16)
        self.largest = storage.parameter((self.features, 1), torch.float32)

    def write(self, rows, first, expert):
        kept = slice(first, first + len(rows))
        self.codes[kept], self.largest[kept] = normalised(rows)

    def forward(self, x, bias):
        return F.linear(x, self.codes * self.largest, bias)

    def rows(self, ids):
        return F.embedding(ids, self.codes) * F.embedding(ids, self.largest)
