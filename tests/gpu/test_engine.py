"""Whole engines on a real GPU, against Transformers on the CPU."""

import pytest
import torch

from compilation.torch_internals import clear_cublas_workspaces
from compiled_llm import SamplingParams, StructuredOutputsParams
from model_executor.attention.backends import is_installed
from tests.gpu.device import TRITON
from tests.support import oracle, stages
from tests.support.checkpoints import save_tiny
from tests.support.engines import GRAPH_MODES, metric, replayed, runner_of, start

pytestmark = pytest.mark.gpu

GPU = {**TRITON, "num_gpu_blocks_override": 64}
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
    plain = {"attention_backend": "reference", "kernel_backend": "reference"}
    with start(model, **{**GPU, **plain}, optimization_level=0) as llm:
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


def test_graphs_outlive_the_clearing_of_cublas_workspaces(model):
    with start(model, **GPU, dtype="bfloat16", enable_prefix_caching=False) as llm:
        expected = run_batches(llm)
        clear_cublas_workspaces()  # as a trainer's reduce-overhead compile does
        torch.cuda.empty_cache()
        squatters = [torch.ones(32 << 20, dtype=torch.uint8, device="cuda") for _ in range(4)]
        assert all(
            torch.equal(a.logprobs, b.logprobs) for a, b in zip(run_batches(llm), expected, strict=True)
        )
        assert all(each.min() == each.max() == 1 for each in squatters)


@pytest.mark.parametrize("logprobs", [None, 1], ids=["in_the_graph", "after_it"])
def test_rules_of_sampling_follow_an_engine_on_the_cpu(model, logprobs):
    pattern = StructuredOutputsParams(regex="([0-9][a-z]){9}")
    rules = [{"repetition_penalty": 0.5, "frequency_penalty": 0.9}, {"logit_bias": {7: 3.0}}, {}]

    def replies(llm):
        for batch in rules, [*rules, {"structured_outputs": pattern}]:
            params = [
                SamplingParams(temperature=0, max_tokens=12, logprobs=logprobs, **rule) for rule in batch
            ]
            yield [output.outputs[0].token_ids for output in llm.generate([[5, 6]] * len(batch), params)]

    with start(model, {"cudagraph_mode": "NONE"}, optimization_level=0) as plain, start(model, **GPU) as llm:
        assert list(replies(llm)) == list(replies(plain))


def test_two_stages_on_one_card(model):
    """NCCL takes no two ranks on one GPU, so a copy stands in for it. The pools are sized by profiling."""
    options = {**TRITON, "async_scheduling": None, "gpu_memory_utilization": 0.1, "pipeline_parallel_size": 2}
    with stages.in_this_process(), start(model, **options) as llm:
        oracle.assert_float32_promise(model, run_batches(llm))
        for stage in runner_of(llm).stages:
            assert any(each.replays for each in stage.graphs.report.buckets if each.kind == "full_decode")
