"""SmolLM2-135M against Transformers. The weights are downloaded on first use."""

import subprocess
import sys

import pytest

from compiled_llm import CompiledLLM, SamplingParams
from tests.support import oracle
from tests.support.engines import FUSIONS, metric

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Water boils at 100 degrees at sea level, but on a high mountain it boils at a lower temperature. "
    "The reason is that the pressure falls with height, and a liquid boils when the pressure of its "
    "vapour equals the pressure around it. For a cook, this means that",
    "Es war einmal ein kleines Dorf am Rande eines dunklen Waldes, in dem",
]
PROMISES = {"float32": oracle.assert_float32_promise, "auto": oracle.assert_auto_promise}


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("level", "dtype"),
    [
        pytest.param(level, dtype, marks=[] if (level, dtype) == (2, "auto") else pytest.mark.slow)
        for level in (0, 1, 2)
        for dtype in PROMISES
    ],
)
def test_numerics_alone_batched_chunked_preempted_and_on_a_prefix_hit(level, dtype):
    small = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "num_gpu_blocks_override": 8}
    with CompiledLLM(MODEL, optimization_level=level, dtype=dtype, device="cpu", **small) as llm:
        prompts = [llm.get_tokenizer().encode(text) for text in TEXTS]
        assert len(prompts[2]) > 2 * 24
        for prompt in (prompts[0], prompts[2]):
            PROMISES[dtype](MODEL, oracle.generate(llm, [prompt], 12))
        again = oracle.generate(llm, [prompts[2]], 12)
        assert again[0].cached_tokens >= 48
        PROMISES[dtype](MODEL, again)
        llm.reset_prefix_cache()
        PROMISES[dtype](MODEL, oracle.generate(llm, prompts, 24))
        assert metric(llm, "num_preemptions") > 0
        if level == 2:
            assert [llm.compile_report().pass_matches[name] for name in FUSIONS] == [60, 30, 30]
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (reply,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=60), use_tqdm=False)
        assert "Paris" in reply.outputs[0].text and reply.outputs[0].finish_reason == "stop"


@pytest.mark.slow
@pytest.mark.parametrize("example", ["generate.py", "inspect_compilation.py"])
def test_example(example, pytestconfig, tmp_path):
    script = pytestconfig.rootpath / "examples" / example
    assert "Paris" in subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_pythia_which_magnifies_rounding_gives_the_greedy_tokens_and_passes_verify(dtype):
    model = "EleutherAI/pythia-70m"
    with CompiledLLM(model, dtype=dtype, device="cpu", max_num_seqs=4) as llm:
        results = oracle.generate(llm, [llm.get_tokenizer().encode(text) for text in TEXTS], 32)
        oracle.assert_auto_promise(model, results)
        for result in results:
            assert result.tokens == oracle.expected_logprobs(model, result).argmax(-1).tolist()
        report = llm.verify()
    assert report, report
