"""A runner with no model. Its logits depend on all that it reads through the block table."""

import zlib
from array import array
from types import SimpleNamespace

import numpy as np
import torch

from compilation.profiling import label
from compilation.report import CompileReport
from kv.specs import PoolSize
from model_executor.control import LateStep
from model_executor.runner.profiler import Profiler
from model_executor.sampling import Sampler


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
        self.num_blocks, self.block_size = num_blocks, block_size
        self.pools = [PoolSize(num_blocks, block_size)]
        self.vocab_size, self.overlaps = vocab_size, overlaps
        # Replace it to script the model.
        self.logits_after = lambda context: logits_after(context, vocab_size)
        self.steps = []
        self.closed = False
        self.graphs = SimpleNamespace(report=CompileReport())
        self.profiler = Profiler(torch.device("cpu"))
        # Like real keys and values, a slot depends on every token up to its own.
        self.slots = {}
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
            assert all(0 <= block_id < self.num_blocks for block_id in item.block_tables[0])
            context = self._read(item)
            for token_id in token_ids:
                context = (*context, token_id)
                self.slots[self._slot(item, len(context) - 1)] = context
                contexts.append(context)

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

    def _read(self, item):
        context = ()
        for position in range(item.start):
            stored = self.slots[self._slot(item, position)]
            assert stored[:-1] == context, "the block table leads to another sequence's tokens"
            context = stored
        return context

    def _slot(self, item, position):
        return item.block_tables[0][position // self.block_size], position % self.block_size
