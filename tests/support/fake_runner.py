"""A runner with no model. Its logits depend on all that it reads through the block tables and slots."""

import math
import zlib
from array import array
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import torch

from compilation.profiling import label
from compilation.report import CompileReport
from kv.specs import FROM_ROW_BEFORE, FROM_ZERO, PoolSize
from model_executor.control import LateStep
from model_executor.runner.profiler import Profiler
from model_executor.sampling import Sampler

_Table = namedtuple("_Table", "number blocks")


def logits_after(context, vocab_size):
    rng = np.random.default_rng(zlib.crc32(array("i", context).tobytes()))
    return 2 * rng.standard_normal(vocab_size, dtype=np.float32)


def greedy_continuation(prompt, count, vocab_size, stop_ids=()):
    """What any correct engine generates, computed with no cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens, vocab_size).argmax()))
        if tokens[-1] in stop_ids:
            break
    return tokens[len(prompt) :]


class FakeRunner:
    failure = None
    label = staticmethod(label)

    def __init__(self, num_blocks, block_size, vocab_size, overlaps=False, logprobs_mode="raw_logprobs"):
        self.block_size = block_size
        # Replace it for windows or recurrent state.
        self.pools = [PoolSize(num_blocks, block_size)]
        self.vocab_size, self.overlaps = vocab_size, overlaps
        # Replace it to script the model.
        self.logits_after = lambda context: logits_after(context, vocab_size)
        self.steps = []
        self.closed = False
        self.graphs = SimpleNamespace(report=CompileReport())
        self.profiler = Profiler(torch.device("cpu"))
        # By pool, block and offset. Like real state, each entry depends on every token up to its own.
        self.memory = {}
        self._sampler = Sampler(vocab_size, "cpu", 0, logprobs_mode)
        self._last_sampled = {}

    def submit(self, step):
        assert step.sequences
        self.steps.append(step)
        contexts = []
        for item in step.sequences:
            assert self.overlaps or item.token_ids is not None
            token_ids = [self._last_sampled[item.sequence_id]] if item.token_ids is None else item.token_ids
            assert token_ids and all(0 <= token_id < self.vocab_size for token_id in token_ids)
            context = self._read(item, contexts)
            snapshots = dict(item.slots.snapshots) if item.slots else {}
            for token_id in token_ids:
                context = (*context, token_id)
                for pool, table, _ in self._tables(item):
                    self.memory[self._place(pool, table, len(context) - 1)] = table.number, context
                if len(context) in snapshots:
                    self.memory[len(self.pools) - 1, snapshots.pop(len(context)), 0] = context
                contexts.append(context)
            if item.slots:
                assert not snapshots and 0 <= item.slots.write < self.pools[-1].num_blocks
                self.memory[len(self.pools) - 1, item.slots.write, 0] = context

        def logits_of(rows):
            return torch.from_numpy(np.stack([self.logits_after(contexts[row]) for row in rows]))

        def sample(step):
            sampled = self._sampler.run(step, logits_of)
            self._last_sampled = sampled.by_sequence()
            return sampled

        self.late_step = LateStep(step, sample) if step.samples_late else None
        return self.late_step or sample(step)

    def control(self, command):
        return command.run(self)

    def close(self):
        self.closed = True

    def spoil(self, pool, block_id):
        for offset in range(self.block_size):
            self.memory[pool, block_id, offset] = math.nan

    def _tables(self, item):
        kinds = [(n, reach) for n, pool in enumerate(self.pools) if pool.block_size for reach in pool.reaches]
        for number, ((pool, reach), blocks) in enumerate(zip(kinds, item.block_tables, strict=True)):
            yield pool, _Table(number, blocks), reach

    def _read(self, item, rows_before):
        found = set()
        for pool, table, reach in self._tables(item):
            context = None
            for position in range(reach.first_visible(item.start), item.start):
                number, stored = self.memory[self._place(pool, table, position)]
                assert number == table.number and len(stored) == position + 1
                assert context in (None, stored[:-1]), "the block table leads to another sequence's tokens"
                context = stored
            found |= {context} - {None}
        if self.pools[-1].block_size is None:
            read = item.slots.read
            special = {FROM_ZERO: [()], FROM_ROW_BEFORE: rows_before}.get(read)
            found.add(special[-1] if special else self.memory[len(self.pools) - 1, read, 0])
        (context,) = found or [()]
        assert len(context) == item.start
        return context

    def _place(self, pool, table, position):
        block_id = table.blocks[position // self.block_size]
        assert 0 <= block_id < self.pools[pool].num_blocks
        return pool, block_id, position % self.block_size
