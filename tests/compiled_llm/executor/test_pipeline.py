"""Stages in real processes give what one rank gives."""

import contextlib
import random
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

from compiled_llm import SamplingParams, StructuredOutputsParams
from compiled_llm.executor import actors
from compiled_llm.executor.interface import SILENCE_SECONDS, RankFailedError
from model_executor.control import GetWeightBytes
from model_executor.platforms import CpuPlatform
from tests.support import adapters, zoo
from tests.support.checkpoints import save_tiny
from tests.support.engines import metric
from tests.support.marks import slow
from tests.support.ranks import (
    PROMPTS,
    Imported,
    answers,
    assert_gone,
    assert_same,
    descendants,
    one_rank_answers,
    rank_processes,
    start,
)

TWO_STAGES = {"ranks": 1, "pipeline_parallel_size": 2}
RULES = [
    {"temperature": 0, "frequency_penalty": -1.0, "prompt_logprobs": 1},
    {"temperature": 0, "structured_outputs": StructuredOutputsParams(regex="([0-9][a-z]){9}")},
    {"seed": 5, "n": 3, "top_p": 0.9},
]


def replies(llm):
    params = [SamplingParams(max_tokens=8, **rule) for rule in RULES]
    outputs = llm.generate(["a" * 150, "b", "c" * 40], params, use_tqdm=False)
    ranked = [next(iter(entry.values())).rank for entry in outputs[0].prompt_logprobs[1:]]
    return [each.token_ids for output in outputs for each in output.outputs], ranked


@pytest.mark.parametrize(
    ("backend", "level", "victim"), [("mp", 0, 0), slow("mp", 2, 1), slow("ray", 0, 1)], indirect=["backend"]
)
def test_two_stages_hold_half_each_and_a_dead_one_fails_the_request(tmp_path, backend, level, victim):
    model, other = (save_tiny(tmp_path / str(seed), seed=seed, num_hidden_layers=4) for seed in (0, 1))
    with start(model, level, ranks=1) as llm:
        expected, (whole,) = (answers(llm), replies(llm)), llm.control(GetWeightBytes())
    with start(model, level, distributed_executor_backend=backend, **TWO_STAGES) as llm:
        assert_same(answers(llm), expected[0])
        assert replies(llm) == expected[1]
        assert llm.control(GetWeightBytes()) == pytest.approx([whole / 2] * 2, rel=0.05)

        weights = load_file(Path(other, "model.safetensors"))
        with pytest.raises(ValueError, match=r"norm\.weight"):
            llm.update_weights(weights | {"model.norm.weight": weights["model.norm.weight"][:-1]})
        llm.update_weights(weights)
        llm.sleep(1)
        llm.wake_up()
        assert_same(answers(llm), one_rank_answers(other))

        ranks = rank_processes(descendants())
        stream = llm.stream("Hi", SamplingParams(n=4, max_tokens=300, ignore_eos=True))
        next(stream)
        ranks[victim].kill()
        killed = time.monotonic()
        with pytest.raises(RankFailedError, match=r"rank \d.* died"):
            list(stream)
        assert time.monotonic() - killed < 10
        assert_gone(ranks)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "stages", "level"), [(2, 2, 0), (2, 2, 2), (1, 3, 0)])
def test_more_processes(tiny_llama, one_rank, monkeypatch, ranks, stages, level):
    monkeypatch.setattr(CpuPlatform, "device_count", lambda _: 4)
    compilation = {"backend": "eager"} if level else {}
    with start(tiny_llama, level, ranks, pipeline_parallel_size=stages, compilation=compilation) as llm:
        assert_same(answers(llm), one_rank)


@pytest.mark.slow
def test_an_imported_model_in_stages_of_two_ranks(tiny_llama, one_rank, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "device_count", lambda _: 4)
    with start(tiny_llama, pipeline_parallel_size=2, model_impl="transformers") as llm:
        assert_same(answers(llm), one_rank)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_adapters_and_speculation(tiny_llama, one_rank, tmp_path, method):
    lora = adapters.save_adapter(tiny_llama, tmp_path / "adapter", r=5)
    too_wide = adapters.save_adapter(tiny_llama, tmp_path / "wide", r=21)
    speculation = {"method": "ngram"} if method == "ngram" else {"model": tiny_llama}
    with start(tiny_llama, **adapters.LORA, **TWO_STAGES, speculative_config=speculation) as llm:
        with pytest.raises(ValueError, match="max_lora_rank"):
            llm.generate("Hi", lora_request=too_wide, use_tqdm=False)
        mix = [lora, None, lora]
        adapters.assert_promise(tiny_llama, adapters.generate(llm, PROMPTS, mix), mix)
        assert answers(llm)[0] == one_rank[0]
        with pytest.raises(ValueError, match=r"verify looks inside the model.*pipeline_parallel_size"):
            llm.verify()


@pytest.mark.slow
def test_a_ray_node_that_falls_silent_fails_the_request(tiny_llama, one_rank, local_ray, monkeypatch):
    """The ranks' node passes for another machine, and its pulse is stopped."""
    monkeypatch.setattr(actors, "_own_node", lambda: "elsewhere")
    with start(tiny_llama, distributed_executor_backend="ray", **TWO_STAGES) as llm:
        time.sleep(SILENCE_SECONDS + 1)
        assert_same(answers(llm), one_rank)
        (pulse,) = (each for each in descendants() if each.name().startswith("ray::PulseActor"))
        ranks, stopped = rank_processes(descendants()), time.monotonic()
        pulse.suspend()
        with pytest.raises(RankFailedError, match="has been silent"):
            while time.monotonic() - stopped < 10:
                answers(llm)
        pulse.resume()
        assert_gone([*ranks, pulse])


def crowd(llm, seed):
    """Requests that share prefixes and outgrow the pool, after as many whose caller has left."""
    rng, stems = random.Random(seed), [random.Random(stem).choices(range(200), k=90) for stem in range(4)]

    def requests():
        prompts = [[*rng.choice(stems)[: rng.randint(20, 90)], rng.randrange(200)] for _ in range(10)]
        rules = {"frequency_penalty": 0.5, "stop_token_ids": list(range(4)), "detokenize": False}
        params = [
            SamplingParams(seed=rng.randrange(99), max_tokens=40, n=1 + n % 2, **rules) for n in range(10)
        ]
        return [{"prompt_token_ids": each} for each in prompts], params

    with contextlib.closing(llm.stream(*requests())) as stream:
        for _ in range(5):
            next(stream)
    outputs = llm.generate(*requests(), use_tqdm=False)
    return [each.token_ids for output in outputs for each in output.outputs]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["lfm2", "gemma3_text"])
def test_preemption_aborts_and_a_tier_with_steps_in_flight(tmp_path_factory, tmp_path, model_type):
    model = zoo.checkpoints(tmp_path_factory)(model_type)
    with zoo.start(model, enable_prefix_caching=False) as llm:
        expected = [crowd(llm, seed) for seed in range(3)]
    options = {"num_gpu_blocks_override": 12, "block_size": 16, "kv_offloading_dir": tmp_path}
    with zoo.start(model, pipeline_parallel_size=2, **options) as llm:
        assert [crowd(llm, seed) for seed in range(3)] == expected
        assert metric(llm, "num_preemptions") and metric(llm, "external_prefix_cache_hits")


@pytest.mark.slow
def test_a_warm_stage_imports_no_compiler(tiny_llama):
    with start(tiny_llama, 2, **TWO_STAGES):
        pass
    with start(tiny_llama, 2, **TWO_STAGES) as llm:
        answers(llm)
        assert llm.control(Imported(("transformers", "torch._dynamo", "torch._inductor"))) == []
