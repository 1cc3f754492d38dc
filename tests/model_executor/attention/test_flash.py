"""The flash-attn adapter against a stand-in for the library, and the stand-in's own strictness."""

import importlib
import sys
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from model_executor.attention.backends import (
    AttentionNeeds,
    get_attention_backend,
    require_attention_backend,
)
from tests.support.kernel_cases import (
    ATTENTION_CASES,
    DECODE,
    IMPORTED_ATTENTION_CASES,
    MIXED,
    Target,
    attention_inputs,
    check_paged_attention,
    decode,
    run_attention,
)
from tests.support.stand_ins import flash_attn

TARGET = Target("flash_attn", dtype=torch.float16, block_size=256)
SLOPE_CASES = [case for case in IMPORTED_ATTENTION_CASES if case.name.startswith("slopes")]


@pytest.fixture
def adapter(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", flash_attn)
    return importlib.import_module("model_executor.attention.flash")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", ATTENTION_CASES + SLOPE_CASES, ids=str)
def test_adapter_equals_reference(adapter, case, dtype):
    case.check(replace(TARGET, dtype=dtype))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"chunk": 8}, "chunked"), ({"sinks": True}, "sinks"), ({"value_size": 16}, "value size")],
)
def test_what_the_library_cannot_do_is_refused(adapter, options, message):
    with pytest.raises(ValueError, match=f"does not support .*{message}.* triton"):
        check_paged_attention(TARGET, DECODE, **options)


@pytest.mark.parametrize("cache_dtype", ["int8", "float32", "bfloat16"])
def test_a_cache_of_another_type_is_refused(adapter, cache_dtype):
    needs = AttentionNeeds("cuda", (9, 0), "float16", 64, None, False)
    assert get_attention_backend("flash_attn").obstacle(replace(needs, kv_cache_dtype="float16")) is None
    needs = replace(needs, kv_cache_dtype=cache_dtype)
    with pytest.raises(ValueError, match=f"kv_cache_dtype .*{cache_dtype}"):
        require_attention_backend("flash_attn", needs)
    target = replace(TARGET, dtype=torch.float16, cache_dtype=getattr(torch, cache_dtype))
    with pytest.raises(ValueError, match="kv_cache_dtype"):
        run_attention(adapter.paged_attention, attention_inputs(target, DECODE))


@pytest.mark.parametrize("sequences", [DECODE, MIXED], ids=["decode", "mixed"])
def test_adapter_reads_no_tensor_on_the_host(adapter, sequences):
    inputs = attention_inputs(TARGET, sequences)
    with FakeTensorMode() as mode:  # a fake tensor has no values, so reading one raises
        fakes = [mode.from_tensor(tensor) for tensor in inputs]
        assert run_attention(adapter.paged_attention, fakes).shape == inputs[0].shape


@pytest.mark.parametrize("sequences", [DECODE, MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize(
    ("target", "shape", "message"),
    [
        (replace(TARGET, block_size=16), {}, "multiple of 256"),
        (replace(TARGET, dtype=torch.float32), {}, "fp16 or bf16"),
        (replace(TARGET, heads_first=True), {}, "last stride"),
        (TARGET, {"head_size": 264}, "at most 256"),
        (TARGET, {"head_size": 20}, "copies the whole cache"),
        (TARGET, {"heads": 3}, "must divide"),
    ],
)
def test_stand_in_enforces_the_limits(adapter, sequences, target, shape, message):
    with pytest.raises(RuntimeError, match=message):
        run_attention(adapter.paged_attention, attention_inputs(target, sequences, **shape))


def test_a_cache_of_another_type_is_refused_with_the_remedy(adapter):
    inputs = attention_inputs(replace(TARGET, cache_dtype=torch.bfloat16), DECODE)
    with pytest.raises(ValueError, match="leave kv_cache_dtype at auto"):
        run_attention(adapter.paged_attention, inputs)


def call_varlen(sequence, padding_rows=0, **changes):
    query, keys, values, tables, starts, _ = attention_inputs(TARGET, [sequence], padding_rows=padding_rows)
    arguments = {
        "cu_seqlens_q": starts,
        "cu_seqlens_k": TARGET.tensor([0, sequence[1]], torch.int32),
        "max_seqlen_q": sequence[0],
        "max_seqlen_k": sequence[1],
    }
    query.nan_to_num_()
    return flash_attn.flash_attn_varlen_func(query, keys, values, block_table=tables, **arguments | changes)


def test_stand_in_refuses_int64_lengths():
    with pytest.raises(RuntimeError, match="cu_seqlens_k must be int32"):
        call_varlen((2, 9), cu_seqlens_k=torch.tensor([0, 9]))


def test_stand_in_refuses_padded_rows_at_query_length_one():
    with pytest.raises(RuntimeError, match="invalid for a batch of 1"):
        call_varlen(*decode(9), padding_rows=1)


def test_stand_in_spoils_what_the_library_would_not_compute():
    def spoiled_rows(out):
        return out.isnan().flatten(1).any(1).tolist()

    assert spoiled_rows(call_varlen((2, 9), padding_rows=1)) == [False, False, True]
    assert spoiled_rows(call_varlen((3, 9), max_seqlen_q=2)) == [False, False, True]
    assert spoiled_rows(call_varlen((2, 9), max_seqlen_k=8)) == [True, True]
    assert not call_varlen((2, 9), max_seqlen_k=0).any()
