"""Every level, mode and pass gives Transformers' numbers."""

import re

import pytest
import torch

from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import FUSIONS, MATMUL_FUSIONS, MIXED, metric, replayed, start
from tests.support.marks import slow

pytestmark = pytest.mark.compiles

NO_FUSIONS = dict.fromkeys([*FUSIONS, "fuse_rms_norm", "fuse_embedding", *MATMUL_FUSIONS], False)
SIZES = oracle.random_prompts([1, 2, 7, 33])


def check_each_size(model, llm):
    for prompt in SIZES:
        oracle.assert_float32_promise(model, oracle.generate(llm, [prompt], 3))


@pytest.mark.parametrize("level", [0, slow(1), 2])
def test_level_alone_batched_chunked_preempted_and_on_a_prefix_hit(tiny_llama, level):
    with start(tiny_llama, optimization_level=level, num_gpu_blocks_override=14) as llm:
        check_each_size(tiny_llama, llm)
        long = oracle.random_prompts([200], seed=1)  # three chunks
        oracle.assert_float32_promise(tiny_llama, oracle.generate(llm, long))
        again = oracle.generate(llm, long)
        assert again[0].cached_tokens == 192
        oracle.assert_float32_promise(tiny_llama, again)
        crowd = oracle.generate(llm, oracle.random_prompts([30, 15, 16, 17, 31, 5, 47], seed=2), 24)
        assert metric(llm, "num_preemptions") > 0
        oracle.assert_float32_promise(tiny_llama, crowd)


def test_automatic_dtype_uses_a_16_bit_cache_within_its_promise(tiny_llama):
    with start(tiny_llama, dtype="auto", quantize_activations=False) as llm:
        assert llm._engine.runner.caches[0].dtype == torch.float16
        oracle.assert_auto_promise(tiny_llama, oracle.generate(llm, oracle.random_prompts([120, 3, 40])))


@pytest.mark.parametrize(
    "saved",
    [
        {"dtype": torch.float16, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        {"dtype": torch.float32, "shard_size": "100KB", "rms_norm_eps": 0.03},
    ],
    ids=["fp16-tied-biases", "fp32-sharded-odd-epsilon"],
)
@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
def test_other_checkpoints(tmp_path, saved, backend):
    model = save_tiny(tmp_path, num_hidden_layers=2, **saved)
    with start(model, {"backend": backend, "custom_ops": ["none"]}) as llm:
        check_each_size(model, llm)
        matches = llm.compile_report().pass_matches
        assert [matches[name] for name in FUSIONS] == [4, 2, 2]
        assert llm._engine.runner.model.lm_head.matrix.weight.dtype == saved["dtype"]


def test_each_pass_matches_in_every_layer_and_identical_layers_compile_once(tiny_llama):
    with start(tiny_llama) as llm:
        report = llm.compile_report()
    assert [report.pass_matches[name] for name in (*FUSIONS, "eliminate_noops")] == [6, 3, 3, 9]
    assert [report.pass_matches[name] for name in MATMUL_FUSIONS] == [6, 6]
    assert report.pass_matches["drop_unsampled_rows"] == 3
    assert (report.pieces, report.distinct_pieces) == (4, 3)


def generated_code(llm):
    variants = llm._engine.runner.program.code
    return "\n".join(variant.code.source for piece in variants for variant in piece)


@pytest.mark.parametrize("tied", [slow(True), False])
def test_a_llama_leaves_inductor_nothing_to_do(tmp_path, monkeypatch, tied):
    for name in ("import_inductor", "compile_with_inductor"):
        monkeypatch.delattr(f"compilation.torch_internals.{name}")
    model = save_tiny(tmp_path, num_hidden_layers=1, tie_word_embeddings=tied)
    with start(model) as llm:
        check_each_size(model, llm)
        codes = [variant.code for piece in llm._engine.runner.program.code for variant in piece]
    assert all(code.is_native() and not code.kernels for code in codes)


@pytest.mark.parametrize(
    "options", [slow({}), slow({"quantization": "int8"}), slow({"enable_lora": True})], ids=str
)
def test_code_written_directly_gives_the_bits_of_inductors(tiny_llama, options):
    forced = {"inductor_compile_config": {"size_asserts": True}}
    with start(tiny_llama, **options) as direct, start(tiny_llama, forced, **options) as inductor:
        assert "Runner" in generated_code(inductor) and generated_code(direct) != generated_code(inductor)
        for ours, theirs in zip(
            oracle.generate(direct, SIZES), oracle.generate(inductor, SIZES), strict=True
        ):
            assert torch.equal(ours.logprobs, theirs.logprobs)


@pytest.mark.parametrize(
    ("name", "fused_op"),
    [
        slow("fuse_add_rms_norm", "rms_norm.cpu"),
        slow("fuse_silu_mul", "'silu'"),
        ("fuse_rope_kvcache", "rope_and_cache"),
        slow("fuse_rms_norm", None),
        slow("eliminate_noops", None),
    ],
)
def test_turning_a_pass_off_changes_the_code_but_not_the_tokens(tiny_llama, name, fused_op):
    # Inductor drops identity views by itself, so their removal shows only in the eager backend's code.
    base = {"backend": "eager", "custom_ops": ["none"]} if name == "eliminate_noops" else {}
    with start(tiny_llama, base) as on, start(tiny_llama, {**base, "pass_config": {name: False}}) as off:
        assert generated_code(on) != generated_code(off)
        if fused_op:
            assert fused_op in generated_code(on) and fused_op not in generated_code(off)
        others = {key: count for key, count in on.compile_report().pass_matches.items() if key != name}
        if name == "fuse_add_rms_norm":  # it leaves every norm to the later pass
            others["fuse_rms_norm"] = 6
        if name == "fuse_rms_norm":
            others |= {"fuse_norm_matmul": 5, "fuse_embedding": 0}
        if name == "fuse_silu_mul":  # the search for unread rows stops at the gate's slices
            others["drop_unsampled_rows"] = 1
        assert off.compile_report().pass_matches == others
        check_each_size(tiny_llama, off)


@pytest.mark.parametrize("name", [MATMUL_FUSIONS[0], *map(slow, MATMUL_FUSIONS[1:])])
def test_turning_a_matmul_fusion_off_changes_the_code_and_no_bit(tiny_llama, name):
    eager = {"backend": "eager"}
    with start(tiny_llama, eager) as on, start(tiny_llama, {**eager, "pass_config": {name: False}}) as off:
        assert generated_code(on) != generated_code(off)
        for fused, apart in zip(oracle.generate(on, SIZES), oracle.generate(off, SIZES), strict=True):
            assert torch.equal(fused.logprobs, apart.logprobs)


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
@pytest.mark.parametrize("name", [FUSIONS[0], *map(slow, FUSIONS[1:])])
def test_each_pass_alone(tiny_llama, name, backend):
    passes = {**NO_FUSIONS, "eliminate_noops": False, name: True}
    with start(tiny_llama, {"pass_config": passes, "backend": backend, "custom_ops": ["none"]}) as llm:
        assert llm.compile_report().pass_matches[name] >= 3
        check_each_size(tiny_llama, llm)


def test_level_1_has_graphs_and_no_fusions(tiny_llama):
    with start(tiny_llama, {"backend": "eager"}, optimization_level=1) as llm:
        check_each_size(tiny_llama, llm)
        assert {kind for kind, _ in replayed(llm)} == {"piecewise"}
        assert set(llm.compile_report().pass_matches) == {"eliminate_noops"}


@pytest.mark.parametrize(
    "compilation",
    [
        {"mode": 0},
        {"mode": 1, "backend": "eager"},
        {"mode": 2, "backend": "eager"},
        {"backend": "eager"},
        {"backend": "eager", "splitting_ops": ["vllm::unified_attention", "compiled_llm::fused_linear"]},
        {"splitting_ops": [], **MIXED},
        slow({"splitting_ops": []}),
        slow({"mode": 1}),
        slow({"mode": 2}),
        slow({"custom_ops": ["all"], "pass_config": NO_FUSIONS}),
        slow(
            {
                "splitting_ops": ["vllm::unified_attention", "aten::rsqrt"],
                "pass_config": {"fuse_rms_norm": False},
            }
        ),
    ],
    ids=str,
)
def test_modes_and_splits(tiny_llama, compilation):
    with start(tiny_llama, compilation) as llm:
        compilations = llm.compile_report().compilations
        check_each_size(tiny_llama, llm)
        oracle.assert_float32_promise(
            tiny_llama, oracle.generate(llm, oracle.random_prompts([3, 1, 2], seed=5))
        )
        assert llm.compile_report().compilations == compilations


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"optimization_level": 3}, {"kernel_backend": "reference"}], ids=str)
def test_specialised_sizes_and_reference_kernels(tiny_llama, options):
    with start(tiny_llama, MIXED, **options) as llm:
        check_each_size(tiny_llama, llm)


def test_the_tuning_of_level_3_is_stored_and_changes_no_bit(tiny_llama, caplog):
    with start(tiny_llama, {"backend": "eager"}) as plain:
        expected = oracle.generate(plain, SIZES)
    codes = []
    for warm in (False, True):
        caplog.clear()
        with caplog.at_level("INFO"), start(tiny_llama, {"backend": "eager"}, optimization_level=3) as llm:
            assert ("Tuned the matmuls" in caplog.text) != warm
            assert llm.compile_report().pass_matches["tune_kernels"] == 12
            codes.append(generated_code(llm))
            for tuned, untuned in zip(oracle.generate(llm, SIZES), expected, strict=True):
                assert torch.equal(tuned.logprobs, untuned.logprobs)
    assert codes[0] == codes[1] and "tuning = [" in codes[0]


def test_nothing_compiles_after_start_up(tiny_llama):
    from torch._dynamo.utils import counters
    from torch._inductor import metrics

    def activity():
        return (
            llm.compile_report().compilations,
            counters["stats"]["unique_graphs"],
            metrics.generated_kernel_count,
        )

    with start(tiny_llama, MIXED) as llm:
        before = activity()
        for length in range(1, 71):
            results = oracle.generate(llm, oracle.random_prompts([length] * (length % 9 + 1), seed=length), 2)
        oracle.assert_float32_promise(tiny_llama, results)
        assert activity() == before


@pytest.mark.parametrize(
    "compilation",
    [{}, {"splitting_ops": [], **MIXED}, {"pass_config": {"fuse_rope_kvcache": False}}],
    ids=str,
)
def test_generated_code_allocates_nothing_of_the_pools_size(tiny_llama, compilation):
    with start(tiny_llama, compilation, num_gpu_blocks_override=4096) as llm:
        runner = llm._engine.runner
        shapes = re.findall(r"empty_strided_cpu\(\((.*?)\)", generated_code(llm))
        assert shapes and not any(re.search(r"16, 2, 24", shape) for shape in shapes)
        with torch.profiler.profile(profile_memory=True) as profile:
            oracle.generate(llm, SIZES[-1:], 1)
        largest = max(event.cpu_memory_usage for event in profile.events())
        assert 0 < largest < runner.caches[0].nbytes / 20


def test_fp32_log_probabilities_are_bit_equal_in_any_batch(tiny_llama):
    prompt, *others = oracle.random_prompts([150, *range(1, 48)])
    with start(tiny_llama, enable_prefix_caching=False) as llm:
        (alone,) = oracle.generate(llm, [prompt])
        for company in (1, 7, 47):
            assert torch.equal(oracle.generate(llm, [*others[:company], prompt])[-1].logprobs, alone.logprobs)


def test_fp32_log_probabilities_are_bit_equal_chunked_preempted_and_on_a_prefix_hit(tiny_llama):
    prompt, *others = oracle.random_prompts([70, 60, 45, 31])
    with start(tiny_llama, num_gpu_blocks_override=15) as llm:
        (alone,) = oracle.generate(llm, [prompt], 30)
        (hit,) = oracle.generate(llm, [prompt], 30)
        llm.reset_prefix_cache()
        # The last to arrive gets what is left of a step's budget, and is the first to be preempted.
        crowded = oracle.generate(llm, [*others, prompt], 30)[-1]
        assert hit.cached_tokens == 64 and metric(llm, "num_preemptions") > 0
    assert torch.equal(hit.logprobs, alone.logprobs) and torch.equal(crowded.logprobs, alone.logprobs)


def test_two_engines_with_different_kernels_share_a_process(tiny_llama):
    with start(tiny_llama) as compiled, start(tiny_llama, optimization_level=0) as eager:
        for llm in (compiled, eager, compiled):
            oracle.assert_float32_promise(tiny_llama, oracle.generate(llm, SIZES))


def test_an_engine_started_in_inference_mode_works_outside_it_and_back(tiny_llama):
    with torch.inference_mode():
        llm = start(tiny_llama)
        inside = oracle.generate(llm, SIZES)
    oracle.assert_float32_promise(tiny_llama, inside + oracle.generate(llm, SIZES))
