"""What -O3 chooses for bf16 matrices. The speeds are scripted, and the engines run on what was chosen."""

import pytest
import torch

from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compilation.ops.bfloat import BFloatCoding, unpack_bfloat
from model_executor.formats.bfloats import BFloatMatrix
from model_executor.kernels import cpu
from model_executor.kernels.cpu import bfloat_tuning, processor
from model_executor.loader import bfloat_choice
from model_executor.loader.memory import HugePageAllocator
from tests.support import oracle
from tests.support.checkpoints import TINY
from tests.support.engines import runner_of, start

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
            return {codings[0]: [1.0]} | {each: speeds_of(features, depth, each) for each in codings[1:]}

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
            return [0.8, 1.6]  # It loses too much in one bucket.
        return [0.95, 1.3] if depth == TINY["intermediate_size"] else [1.01, 1.02]

    with start(tiny_llama, **KERNELS) as llm:
        defaults, expected = codings_of(llm), logprobs(llm)
    for is_warm in (False, True):
        timed = script(speeds_of)
        with start(tiny_llama, TUNED, max_num_seqs=5, **KERNELS) as llm:
            assert codings_of(llm) == defaults | {"down_proj": (16, 1)} != defaults
            assert torch.equal(logprobs(llm), expected)
        assert timed == ([] if is_warm else [([(12, 1), (16, 1)], [1, 2, 4, 384])] * 5)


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
    timed = script(
        lambda _, depth, coding: [1.5 if (coding.group == 3) == (depth == TINY["hidden_size"]) else 1]
    )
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
    assert speeds[codings[0]] == [1, 1] and len(speeds[codings[1]]) == 2
    for narrow, wide in zip(runs[12], runs[16], strict=True):
        unpacked = [unpack_bfloat(each.weight, each.scales, features, depth) for each in (narrow, wide)]
        assert torch.equal(*unpacked) and unpacked[0].float().std() == pytest.approx(0.02, rel=0.1)
    addresses = [each.weight.data_ptr() for each in runs[12]]
    assert len(set(addresses[:6])) == 6 and addresses[6:] == addresses[:-6]
