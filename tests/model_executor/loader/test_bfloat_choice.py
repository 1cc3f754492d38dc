"""What -O3 chooses for bf16 matrices. The speeds are scripted, and the engines run on what was chosen."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compilation.ops.bfloat import BFloatCoding, unpack_bfloat
from model_executor.formats.bfloats import BFloatMatrix
from model_executor.kernels import cpu
from model_executor.kernels.cpu import bfloat_tuning, processor
from model_executor.kernels.cpu.bfloat_tuning import Speed
from model_executor.loader import bfloat_choice
from model_executor.loader.memory import HugePageAllocator
from tests.support import oracle
from tests.support.checkpoints import TINY, save_tiny
from tests.support.engines import runner_of, start
from tests.support.vision import save_vision

pytestmark = pytest.mark.compiles

KERNELS = {"optimization_level": 0, "kernel_backend": "cpu", "attention_backend": "cpu"}
TUNED = {"pass_config": {"tune_kernels": True}}
PROMPTS = oracle.random_prompts([40, 3])


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Takes speeds_of(features, depth, coding), and returns the list of what has been timed."""
    monkeypatch.setattr(processor, "gains_from_12_bits", lambda: True)
    monkeypatch.setattr(processor, "has_tiles_and_dots", lambda: False)
    monkeypatch.setattr(bfloat_choice, "package_checksum", lambda _: str(tmp_path))  # an entry of its own

    def use(speeds_of):
        timed = []

        def relative_speeds(features, depth, codings, row_counts, memory):
            timed.append((codings, row_counts))
            return {each: Speed(*speeds_of(features, depth, each)) for each in codings[1:]}

        monkeypatch.setattr(bfloat_choice, "relative_speeds", relative_speeds)
        return timed

    return use


def codings_of(llm):
    parts = runner_of(llm).model.named_modules()
    return {name.split(".")[-2]: (x.bits, x.group) for name, x in parts if isinstance(x, BFloatMatrix)}


def logprobs(llm, prompts=PROMPTS):
    return torch.cat([each.logprobs for each in oracle.generate(llm, prompts)])


def test_each_matrix_gets_the_layout_that_is_clearly_faster_and_a_later_start_times_nothing(
    tiny_llama, script
):
    def speeds_of(features, depth, _):
        if features == TINY["vocab_size"]:
            return 1.2, 0.8, True  # It loses too much in one bucket.
        if features == depth:
            return 1.2, 1.0, False
        return (1.1, 0.95, True) if depth == TINY["intermediate_size"] else (1.02, 1.01, True)

    with start(tiny_llama, **KERNELS) as llm:
        defaults, expected = codings_of(llm), logprobs(llm)
    for is_warm in (False, True):
        timed = script(speeds_of)
        with start(tiny_llama, TUNED, max_num_seqs=2 if is_warm else 16, **KERNELS) as llm:
            assert codings_of(llm) == defaults | {"down_proj": (16, 1)} != defaults
            assert torch.equal(logprobs(llm), expected)
        assert timed == ([] if is_warm else [([(12, 1), (16, 1)], [1, 2, 4, 8, 16, 32, 384])] * 5)


@pytest.mark.parametrize(
    ("options", "candidates"),
    [
        ({"dtype": "auto", "compress_weights": True}, [(12, 2), (12, 3), (12, 1)]),
        ({"dtype": "float32", "compress_weights": True}, None),
    ],
    ids=str,
)
def test_a_matrix_gets_one_arithmetic_for_every_batch_and_options_are_obeyed(
    tiny_llama, script, monkeypatch, options, candidates
):
    monkeypatch.setattr(processor, "has_bfloat_dots", lambda: True)
    timed = script(lambda _, depth, coding: (1.5, 1, (coding.group == 3) == (depth == TINY["hidden_size"])))
    monkeypatch.setattr(processor, "has_tiles_and_dots", lambda: True)
    with start(tiny_llama, TUNED, **KERNELS, **options) as llm:
        groups = {name: group for name, (_, group) in codings_of(llm).items()}
        together = logprobs(llm)
        llm.reset_prefix_cache()
        alone = torch.cat([logprobs(llm, [prompt]) for prompt in PROMPTS])
        assert llm.verify()
    torch.testing.assert_close(together, alone, rtol=0, atol=0)
    assert [codings for codings, _ in timed] == ([candidates] * 4 if candidates else [])
    assert [groups[name] for name in ("gate_up_proj", "down_proj", "lm_head")] == [
        3 if candidates else 1,
        1,
        1,
    ]


def test_the_two_matrices_of_experts_may_differ(tmp_path, script):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "num_hidden_layers": 1}
    model = save_tiny(tmp_path / "model", "qwen3_moe", **sizes)
    script(lambda _, depth, coding: (1.5, 1, depth == 40))
    with start(model, TUNED, **KERNELS) as llm:
        stacks = [x for x in runner_of(llm).model.modules() if isinstance(x, BFloatMatrix) and x.stack]
        assert [each.bits for each in stacks] == [12, 16]
        oracle.assert_float32_promise(model, oracle.generate(llm, PROMPTS))


def test_engines_that_share_blocks_keep_the_defaults(tiny_llama, tmp_path, script, caplog):
    timed = script(lambda *_: (1.5, 1, True))
    with caplog.at_level("INFO"), start(tiny_llama, TUNED, kv_offloading_dir=str(tmp_path), **KERNELS) as llm:
        assert set(codings_of(llm).values()) == {(12, 1)}
    assert not timed and "keep their default codings" in caplog.text


def test_ranks_choose_only_what_changes_no_result():
    config = SimpleNamespace(kernel=SimpleNamespace(compress_weights=None), shard=SimpleNamespace(size=2))
    assert bfloat_choice._candidates(BFloatCoding(12, 2), config) == [(12, 2), (16, 2)]


@pytest.mark.slow
def test_a_tower_keeps_the_defaults_whatever_its_shapes(tmp_path, monkeypatch):
    class ForEveryKind(dict):
        def get(self, kind, default):
            return BFloatCoding(16, 1)

    monkeypatch.setattr("model_executor.loader.build.choose_bfloat_codings", lambda *_: ForEveryKind())
    with start(save_vision(tmp_path, "idefics3"), TUNED, compress_weights=True, **KERNELS) as llm:
        parts = runner_of(llm).model.named_modules()
        found = {
            (name.startswith("image_encoder"), x.bits) for name, x in parts if isinstance(x, BFloatMatrix)
        }
    assert found == {(True, 12), (False, 16)}


def test_one_lucky_round_is_no_steady_gain():
    assert bfloat_tuning._speed(np.array([[4, 4, 0.5], [1, 1, 1]])) == (pytest.approx(2), 1, True)
    assert not bfloat_tuning._speed(np.array([[4, 0.9, 0.9], [1, 1, 1]])).is_steady


def test_only_the_code_for_it_keeps_off_amx(monkeypatch):
    monkeypatch.setattr(processor, "cpu_features", lambda: "avx512f avx512_bf16 amx_bf16")
    monkeypatch.setattr(processor, "vector_lanes", lambda: 16)
    monkeypatch.setattr(processor, "_may_use_tiles", lambda: True)
    monkeypatch.setattr(cpu.library, "_best_library", lambda *given: given[-1][0].name)
    bound = []
    monkeypatch.setattr(cpu.library, "_bind", lambda _, library, *rest: bound.append(library))
    for group in (1, 2, 3):
        cpu.load_bfloat(None, 12, group)
    assert processor.has_tiles_and_dots() and bound == ["vector", "AMX", "bf16"]


def test_the_timed_matrices_have_the_same_weights_in_each_layout_and_come_round_in_turn(monkeypatch):
    cache, codings = CompileCache(CompilationConfig()), [BFloatCoding(12, 1), BFloatCoding(16, 1)]
    cpu.load_bfloat_packing(cache)
    for coding in codings:
        cpu.load_bfloat(cache, *coding)
    runs, record = {12: [], 16: []}, bfloat_tuning.recorded
    monkeypatch.setattr(
        bfloat_tuning, "recorded", lambda *given: runs[given[1][0].bits].extend(given[1]) or record(*given)
    )
    features, depth, allocator = 16 * cpu.panel_width(), 64, HugePageAllocator()
    monkeypatch.setattr(bfloat_tuning, "weights_per_run", lambda _: 2 * features * depth)
    memory = bfloat_tuning.Memory(allocator, allocator.reserve, 12 * features * depth)
    speeds = bfloat_tuning.relative_speeds(features, depth, codings, [1, 5], memory)
    assert list(speeds) == codings[1:]
    for narrow, wide in zip(runs[12], runs[16], strict=True):
        unpacked = [unpack_bfloat(each.weight, each.scales, features, depth) for each in (narrow, wide)]
        assert torch.equal(*unpacked) and unpacked[0].float().std() == pytest.approx(0.02, rel=0.1)
    addresses = [each.weight.data_ptr() for each in runs[12]]
    assert len(set(addresses[:6])) == 6 and addresses[6:] == addresses[:-6]
