"""Buckets, padding and launch lists, in whole engines on CPU."""

import pytest
import torch

from compilation.graphs.dispatcher import Bucket
from compiled_llm import SamplingParams
from model_executor.step import ScheduledSequence, Step
from tests.support import oracle
from tests.support.engines import GRAPH_MODES, replayed, runner_of, start

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_batches_on_between_and_above_the_buckets(tiny_llama, mode, overlap):
    with start(tiny_llama, {"cudagraph_mode": mode}, async_scheduling=overlap) as llm:
        for lengths in ([1], [2], [1, 2], [3, 1, 1], [2] * 4, [20] * 5, [9] * 8, [4] * 11):
            results = oracle.generate(llm, oracle.random_prompts(lengths, seed=len(lengths)), 4)
            oracle.assert_float32_promise(tiny_llama, results)
        resolved = llm.config.compilation_config.cudagraph_mode
        decode = {"FULL": "full_decode", "PIECEWISE": "piecewise"}.get(resolved.decode_mode.name)
        mixed = {"FULL": "full", "PIECEWISE": "piecewise"}.get(resolved.mixed_mode.name)
        expected = {(decode, size) for size in (1, 2, 4, 8)} | {(mixed, size) for size in (2, 4, 8)}
        assert resolved.name == mode
        assert replayed(llm) == {(kind, size) for kind, size in expected if kind}
        assert llm.compile_report().ungraphed_steps > 0


def test_report_counts_replays_and_padding(tiny_llama):
    with start(tiny_llama) as llm:
        oracle.generate(llm, oracle.random_prompts([2, 2, 1]), 5)
        used = [
            (b.kind, b.size, b.replays, b.padded_tokens) for b in llm.compile_report().buckets if b.replays
        ]
    assert used == [("full_decode", 4, 4, 4), ("piecewise", 8, 1, 3)]


def test_a_full_graph_is_one_native_call(tiny_llama):
    with start(tiny_llama) as llm:
        assert llm.compile_report().unrecorded_ops == []
        assert len(runner_of(llm).graphs.dispatcher._graphs[Bucket("full_decode", 1)]._graph.steps) == 1


def test_a_launch_list_is_recorded_when_its_bucket_is_first_used(tiny_llama):
    with start(tiny_llama) as llm:
        graphs = runner_of(llm).graphs.dispatcher._graphs
        assert set(graphs) == {("full_decode", 1), ("piecewise", 1)}
        with torch.inference_mode():
            first = oracle.generate(llm, oracle.random_prompts([2, 2, 1]))
        assert set(graphs) == {("full_decode", 1), ("piecewise", 1), *replayed(llm)}
        again = oracle.generate(llm, oracle.random_prompts([2, 2, 1]))
        assert all(torch.equal(a.logprobs, b.logprobs) for a, b in zip(first, again, strict=True))


def test_ops_that_cannot_be_recorded_split_the_list_and_are_reported(tiny_llama):
    with start(tiny_llama, {"mode": 0}) as llm:
        oracle.assert_float32_promise(tiny_llama, oracle.generate(llm, oracle.random_prompts([3, 4, 5])))
        assert "aten.add.Tensor" in llm.compile_report().unrecorded_ops
        assert replayed(llm) == {("full_decode", 4)}


def test_a_decode_bucket_may_exceed_max_num_seqs(tiny_llama):
    with start(tiny_llama, max_num_seqs=3) as llm:
        oracle.assert_float32_promise(tiny_llama, oracle.generate(llm, oracle.random_prompts([9, 9, 9, 9])))
        assert ("full_decode", 4) in replayed(llm)


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_start_up_and_padding_write_no_slot(tiny_llama, mode):
    with start(
        tiny_llama, {"cudagraph_mode": mode, "cudagraph_num_of_warmups": 1}, num_gpu_blocks_override=5
    ) as llm:
        runner = runner_of(llm)
        assert not any(cache.any() for cache in runner.caches)
        for cache in runner.caches:
            cache.fill_(7)
        runner.submit(Step([ScheduledSequence(n, 2, [n], [[n + 1]], True) for n in range(3)])).result()
        for cache in runner.caches:
            assert (cache != 7).flatten(2).any(2).nonzero().tolist() == [[1, 2], [2, 2], [3, 2]]


@pytest.mark.parametrize("mode", GRAPH_MODES[1:])
def test_nan_in_unused_slots_and_graph_memory_does_not_spread(tiny_llama, mode):
    prompts = [[11, 12], [13], [14, 15]]
    with start(tiny_llama, {"cudagraph_mode": mode}, num_gpu_blocks_override=8) as llm:
        clean = oracle.generate(llm, prompts)
        runner = runner_of(llm)
        for cache in runner.caches:
            cache.fill_(torch.nan)
        for block in runner.graphs.dispatcher._backend.pool._blocks:
            block.memory.fill_(255)
        # Padding rows carry the token 0.
        assert all(0 not in result.prompt + result.tokens for result in clean)
        runner.model.embed_tokens.weight[0] = torch.nan
        for poisoned, expected in zip(oracle.generate(llm, prompts), clean, strict=True):
            assert torch.equal(poisoned.logprobs, expected.logprobs)


def test_a_sequence_ends_at_the_edge_of_the_captured_block_table(tiny_llama):
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    with start(tiny_llama, {"mode": 0}, max_model_len=64) as llm:
        (output,) = llm.generate({"prompt_token_ids": [5] * 60}, params, use_tqdm=False)
        assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (4, "length")
        assert ("full_decode", 1) in replayed(llm)
        for length in (64, 65):
            with pytest.raises(ValueError, match="max_model_len"):
                llm.generate({"prompt_token_ids": [5] * length}, params, use_tqdm=False)
