"""Takes a FakeRunner's steps the way that they go to a rank with a GPU, and checks what arrives there."""

import pickle
from collections import Counter

import numpy as np
import torch

from compiled_llm.executor.step_changes import StepReceiver, StepSender
from kv.layout import StateLayout
from kv.specs import StateSpec, TensorSpec
from model_executor.kernels.triton import sampling_kernels as layout
from model_executor.runner.device_inputs import DeviceInputs
from model_executor.runner.host_inputs import HostInputs
from model_executor.runner.input_memory import InFlight, Shape
from model_executor.runner.signature import Signature
from model_executor.sampling import fused_draw
from tests.support.fake_runner import FakeRunner

_CPU, _submit = torch.device("cpu"), FakeRunner.submit


def install(monkeypatch, has_ranks):
    """Returns counts of what has been checked."""
    checked = Counter()

    def submit(runner, step):
        if not hasattr(runner, "shadow"):
            runner.shadow = _Shadow(runner, checked)
        step = runner.shadow.carried(step) if has_ranks else step
        runner.shadow.check_inputs(step)
        return _submit(runner, step)

    monkeypatch.setattr(FakeRunner, "submit", submit)
    monkeypatch.setattr(fused_draw, "sample", lambda *_: None)
    return checked


class _Shadow:
    def __init__(self, runner, checked):
        limits = runner.config.runner_config()
        rows, tokens = limits.max_num_seqs, limits.max_num_batched_tokens
        self._runner, self._checked, self._in_flight, self._rows = runner, checked, None, rows
        self._sender, self._receiver = StepSender(), StepReceiver()
        layers = [
            StateSpec((TensorSpec((number + 1,)),), pool.block_size, reach)
            for number, pool in enumerate(runner.pools)
            for reach in pool.reaches
        ]
        self._signature = Signature(StateLayout(tuple(layers)), limits.model.max_model_len)
        self._inputs = [kind(self._signature, tokens, rows, _CPU) for kind in (DeviceInputs, HostInputs)]
        self._draw = fused_draw.FusedDraw(runner.vocab_size, rows, _CPU, np.random.default_rng(0))
        # By slot, the tokens of the prompt and of the output that the kernels would have counted.
        self._counted = {}
        self._sample, runner._sampler.run = runner._sampler.run, self._run_sampler

    def carried(self, step):
        arrived = self._sender.send(step, lambda x: self._receiver.receive(pickle.loads(pickle.dumps(x))))
        assert arrived == step
        return arrived

    def check_inputs(self, step):
        sequences, (device, host), rows = step.sequences, self._inputs, self._rows
        shape = Shape(sum(each.num_tokens for each in sequences), len(sequences))
        shape = Shape(rows, rows, is_decode=True) if shape.num_tokens == shape.num_seqs else shape
        host.write(sequences, shape, None, self._in_flight)
        if step.sequel and device.move_on(sequences, shape, step.sequel, self._in_flight):
            self._checked.update(sequels=1, new_blocks=len(step.sequel.new_blocks))
        else:
            device.write(sequences, shape, None, self._in_flight)
        paged = [table.blocks for table in self._signature.tables if table.block_size]
        for each in self._signature.inputs:
            length = each.length(*shape[:2])
            actual, expected = (memory.buffers[each.name][:length].tolist() for memory in self._inputs)
            if each.name in paged:
                expected = [list(item.block_tables[paged.index(each.name)]) for item in sequences]
                actual = [row[: len(blocks)] for row, blocks in zip(actual, expected, strict=False)]
            assert actual == expected, each.name
        self._checked["steps"] += 1

    def _run_sampler(self, step, logits_of):
        runner, contexts = self._runner, []
        model, runner.logits_after = runner.logits_after, lambda seen: contexts.append(seen) or model(seen)
        try:
            sampled = self._sample(step, logits_of)
        finally:
            runner.logits_after = model
        if rows := [each for each in step.sequences if each.samples]:
            plan = self._draw.plan(rows, [], may_stage=False, sequel=step.sequel)
            self._check_histories(plan.words.tolist(), rows, contexts[-len(rows) :])
            self._draw.draw(plan, None)
        self._in_flight = InFlight(sampled.token_ids, [each.sequence_id for each in rows])
        return sampled

    def _check_histories(self, plan, rows, contexts):
        for number, (row, context) in enumerate(zip(rows, contexts, strict=True)):
            first = layout.HEADER_WORDS.value + number * layout.ROW_WORDS.value
            fields = plan[first + layout.SLOT.value : first + layout.ROW_WORDS.value]
            slot, is_new, in_flight, start, prompt_end, settled_end, end = fields
            assert (slot >= 0) == bool(row.sampling.penalties)
            if slot < 0:
                continue
            if is_new:
                self._counted[slot] = [], []
            prompt, output = self._counted[slot]
            for place in range(start, settled_end):
                (prompt if place < prompt_end else output).append(plan[place])
            last = [int(self._in_flight.token_ids[in_flight])] if in_flight >= 0 else []
            assert len(prompt) == row.sampling.penalties.num_prompt_tokens
            assert (*prompt, *output, *plan[settled_end:end], *last) == context
            self._checked.update(histories=1, in_flight=len(last), drafted=end - settled_end)
