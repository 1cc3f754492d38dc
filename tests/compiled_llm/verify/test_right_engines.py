"""An engine with no fault passes, at every size that matters, and goes on as before."""

import pytest
import torch

from compiled_llm import SamplingParams
from tests.support import oracle
from tests.support.engines import replayed, runner_of, start

pytestmark = pytest.mark.compiles

EAGER = {"mode": 0}


def sizes(report, kind):
    return [step.tokens for step in report.steps if step.kind == kind]


def test_both_sides_of_every_bucket_edge_in_every_kind_of_step(tiny_llama):
    with start(tiny_llama) as llm:
        report = llm.verify()
        captured = {(bucket.kind, bucket.size) for bucket in llm.compile_report().buckets}
        assert replayed(llm) == captured - {("piecewise", 1)}, "a step of one token always decodes"
    assert report, str(report)
    assert sizes(report, "decode") == [1, 2, 3, 4, 5, 8, 9, 16]
    assert sizes(report, "prefill") == [2, 3, 4, 5, 8, 9, 16, 17, 96]
    assert sizes(report, "mixed") == [3, 4, 5, 8, 9, 16, 17, 96]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "auto"},
        {"dtype": "bfloat16"},
        {"optimization_level": 0},
        {"kv_cache_dtype": "int8"},
        {"quantization": "int8", "quantize_activations": False},
        {"quantization": "int4", "quantize_activations": True},
        {"load_format": "dummy"},
        {"num_gpu_blocks_override": 1},
        {"num_gpu_blocks_override": 3, "dtype": "auto"},
        {"max_model_len": 3},
        {"max_num_seqs": 1},
        {"max_num_seqs": 1, "max_num_batched_tokens": 1},
    ],
    ids=str,
)
def test_other_types_and_small_limits(tiny_llama, options):
    with start(tiny_llama, EAGER, **options) as llm:
        report = llm.verify()
    assert report, str(report)
    assert sizes(report, "decode")[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "compilation",
    [
        {"mode": 1},
        {"mode": 2},
        {"cudagraph_mode": "FULL"},
        {"compile_sizes": [2]},
        {"compile_ranges_endpoints": [30]},
    ],
    ids=str,
)
def test_other_ways_to_compile(tiny_llama, compilation):
    with start(tiny_llama, compilation) as llm:
        report = llm.verify()
    assert report, str(report)
    assert ({30, 31} <= set(sizes(report, "prefill"))) == ("compile_ranges_endpoints" in compilation)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_triton_kernels_with_16_bit_activations(tiny_llama):
    pytest.importorskip("triton")
    options = {"kernel_backend": "triton", "attention_backend": "triton", "dtype": "float16"}
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 20, "max_model_len": 40}
    with start(tiny_llama, EAGER | {"cudagraph_mode": "NONE"}, **options, **limits) as llm:
        report = llm.verify()
    assert report, str(report)


def test_weights_that_were_changed_in_place(tiny_llama):
    with start(tiny_llama, EAGER) as llm:
        runner_of(llm).model.norm.weight.mul_(2)
        assert llm.verify()


@pytest.mark.parametrize("overlap", [False, True])
def test_cached_prefixes_and_an_unfinished_stream_go_on(tiny_llama, overlap):
    cached, streamed = oracle.random_prompts([40, 20])
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    with start(tiny_llama, async_scheduling=overlap, num_gpu_blocks_override=8) as llm:
        _, expected = oracle.generate(llm, [cached, streamed])
        stream = llm.stream({"prompt_token_ids": streamed}, params)
        outputs = [next(stream)]
        assert llm.verify()
        outputs += stream
        (again,) = oracle.generate(llm, [cached])
    assert [token for output in outputs for token in output.outputs[0].token_ids] == expected.tokens
    assert again.cached_tokens == 32
    oracle.assert_float32_promise(tiny_llama, [again])
    with pytest.raises(ValueError, match="closed"):
        llm.verify()
