"""Ranks beside the engine's other features."""

import json

import pytest

from compiled_llm import SamplingParams, StructuredOutputsParams
from compiled_llm.cli.main import main
from compiled_llm.requests.lora_request import LoRARequest
from kv import host_share
from kv.sizing import host_memory_available
from model_executor.layers.context import state_layout
from model_executor.runner import threads
from tests.support import adapters
from tests.support.engines import runner_of
from tests.support.ranks import PROMPTS, answers, assert_same, start


@pytest.mark.slow
def test_adapters_and_speculation(tiny_llama, one_rank, tmp_path):
    lora = adapters.save_adapter(tiny_llama, tmp_path / "adapter", r=5)
    too_wide = adapters.save_adapter(tiny_llama, tmp_path / "wide", r=21)
    options = {"kernel_backend": "cpu", "attention_backend": "cpu", "speculative_config": {"method": "ngram"}}
    with start(tiny_llama, **adapters.LORA, **options) as llm:
        for refused in (too_wide, LoRARequest("absent", 10**6, str(tmp_path))):
            with pytest.raises(ValueError, match=r"max_lora_rank|adapter_config\.json"):
                llm.generate("Hi", lora_request=refused, use_tqdm=False)
        mix = [lora, None, lora]
        adapters.assert_promise(tiny_llama, adapters.generate(llm, PROMPTS, mix), mix)
        assert answers(llm)[0][1:] == one_rank[0][1:]


@pytest.mark.slow
def test_penalties_and_grammars_with_steps_in_flight(tiny_llama):
    rules = [
        {"frequency_penalty": -1.0},
        {"structured_outputs": StructuredOutputsParams(regex="([0-9][a-z]){9}")},
    ]
    params, replies = [SamplingParams(temperature=0, max_tokens=8, **rule) for rule in rules], []
    for options in {"ranks": 1}, {"async_scheduling": True}:
        with start(tiny_llama, **options) as llm:
            replies.append([output.outputs[0].token_ids for output in llm.generate(["a", "b"], params)])
    assert replies[0] == replies[1]


def test_the_ranks_of_all_replicas_on_a_machine_divide_its_memory(tiny_llama, monkeypatch):
    # So many that memory is the limit, and not what the requests could use.
    replicas = host_memory_available() // (8 << 20)
    monkeypatch.setattr(host_share, "_pools", replicas)
    options = {"num_gpu_blocks_override": None, "max_num_seqs": 256, "max_num_batched_tokens": 256}
    with start(tiny_llama, ranks=1, **options) as llm:
        blocks, block_bytes = (
            runner_of(llm).pools[0].num_blocks,
            state_layout(runner_of(llm).model).block_bytes[0],
        )
    # Wide, since the free memory changes meanwhile. A share that is left out would double these.
    assert blocks * block_bytes == pytest.approx(4 << 20, rel=0.4)
    with start(tiny_llama, **options) as llm:
        # A rank has half of a replica's bytes, for blocks of half the size.
        assert runner_of(llm).pools[0].num_blocks == pytest.approx(blocks, rel=0.4)


@pytest.mark.slow
def test_one_rank_in_a_process_of_its_own(tiny_llama, one_rank):
    with start(tiny_llama, ranks=1, distributed_executor_backend="mp") as llm:
        assert_same(answers(llm), one_rank)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("executor", "sizes"),
    [
        ("mp", "-tp 2 -dp 2"),
        ("ray", "-tp 2 -dp 2"),
        ("mp", "-pp 2 -dp 4 --data-parallel-hybrid-lb --nnodes 2 --node-rank 1"),
    ],
)
def test_replicas_of_two_ranks(tiny_llama, tmp_path, monkeypatch, executor, sizes):
    body = {"prompt": "Hi", "temperature": 0, "max_tokens": 6, "ignore_eos": True}
    with start(tiny_llama, ranks=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
        expected = llm.generate("Hi", params, use_tqdm=False)[0].outputs[0].text
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows = [{"custom_id": str(number), "url": "/v1/completions", "body": body} for number in range(4)]
    source.write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(threads, "usable_cores", lambda *_: 4)  # what the local Ray offers
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = f"-O0 --device cpu --dtype float32 {sizes} --distributed-executor-backend {executor}"
    assert main(["run-batch", tiny_llama, *flags.split(), "-i", str(source), "-o", str(target)]) == 0
    replies = [json.loads(line)["response"]["body"] for line in target.read_text().splitlines()]
    assert [reply["choices"][0]["text"] for reply in replies] == [expected] * 4
