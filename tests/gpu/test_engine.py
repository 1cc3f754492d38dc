"""Whole engines on a real GPU, against Transformers on the CPU."""

import pytest
import torch

from compiled_llm import SamplingParams
from model_executor.attention.backends import is_installed
from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import GRAPH_MODES, metric, replayed, runner_of, start

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "attention_backend": "triton", "num_gpu_blocks_override": 64}
# On, between and above the buckets; the last is chunked.
BATCHES = ([1], [1, 2], [3, 1, 1], [20] * 5, [4] * 11, [200, 5])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("gpu"), head_dim=64)


def run_batches(llm):
    return [
        result for lengths in BATCHES for result in oracle.generate(llm, oracle.random_prompts(lengths), 5)
    ]


def test_eager_equals_transformers(model):
    with start(model, **{**GPU, "attention_backend": "reference"}, optimization_level=0) as llm:
        oracle.assert_float32_promise(model, run_batches(llm))


@pytest.mark.parametrize("compilation_mode", [0, 3])
@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_every_graph_mode(model, mode, compilation_mode):
    compilation = {"cudagraph_mode": mode, "mode": compilation_mode, "cudagraph_check_addresses": True}
    with start(model, compilation, **GPU) as llm:
        assert not any(cache.any() for cache in runner_of(llm).caches)
        for cache in runner_of(llm).caches:
            cache.fill_(torch.nan)
        oracle.assert_float32_promise(model, run_batches(llm))
        assert bool(replayed(llm)) == (llm.config.compilation_config.cudagraph_mode.name != "NONE")


@pytest.mark.parametrize("backend", ["triton", *(["flash_attn"] if is_installed("flash_attn") else [])])
def test_the_checkpoints_own_type(model, backend):
    with start(model, **{**GPU, "attention_backend": backend}, dtype="auto") as llm:
        oracle.assert_half_precision_promise(model, run_batches(llm), torch.bfloat16)


@pytest.mark.parametrize("level", [1, 3])
def test_the_other_levels(model, level):
    with start(model, {"cudagraph_capture_sizes": [2]}, **GPU, optimization_level=level) as llm:
        oracle.assert_float32_promise(model, run_batches(llm))


def test_preemption_with_steps_in_flight(model):
    with start(model, **{**GPU, "num_gpu_blocks_override": 12}) as llm:
        oracle.assert_float32_promise(model, oracle.generate(llm, oracle.random_prompts([30] * 6), 24))
        assert metric(llm, "num_preemptions") > 0


def test_a_step_is_queued_without_a_host_sync(model, monkeypatch):
    params = SamplingParams(temperature=0.8, top_p=0.9, top_k=20, logprobs=2, max_tokens=8, ignore_eos=True)
    with start(model, **GPU) as llm:
        submit = runner_of(llm).submit

        def strictly(step):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return submit(step)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        monkeypatch.setattr(runner_of(llm), "submit", strictly)
        outputs = llm.generate(["one", "two and three"], params, use_tqdm=False)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [8, 8]


def test_the_pool_stays_within_the_share_of_memory(model):
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    share = min(4 << 30, free // 2) / total
    many = {"max_num_seqs": 4096, "max_num_batched_tokens": 4096, "num_gpu_blocks_override": None}
    with start(model, {"mode": 0}, **{**GPU, **many}, gpu_memory_utilization=share) as llm:
        run_batches(llm)
        assert 0.4 * share * total < free - torch.cuda.mem_get_info()[0] < share * total


def test_too_little_memory_names_the_setting(model):
    with pytest.raises(ValueError, match="gpu_memory_utilization"):
        start(model, {"mode": 0}, **{**GPU, "num_gpu_blocks_override": None}, gpu_memory_utilization=1e-4)
    with pytest.raises(ValueError, match="kv_cache_memory_bytes"):
        start(model, {"mode": 0}, **{**GPU, "num_gpu_blocks_override": None}, kv_cache_memory_bytes=1 << 44)
