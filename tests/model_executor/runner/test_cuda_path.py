"""The CUDA path, as far as it can be checked with no GPU."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

from compilation.builder import ProgramBuilder
from compilation.dump import Dump
from compilation.errors import CompilationError
from compilation.ops import OpSet, find_kernel, register_kernel
from compilation.passes import PassContext
from compilation.passes.selection import select_passes
from compilation.program import StoredProgram
from compilation.report import CompileReport
from compiled_llm import EngineArgs, SamplingParams, StructuredOutputsParams
from kv.specs import KeyValueFormat
from model_executor.attention.backends import AttentionBackend, register_attention_backend
from model_executor.checkpoint import Checkpoint
from model_executor.layers.context import BuildContext, state_layout
from model_executor.loader.build import build_model
from model_executor.models.registry import model_class, read_spec
from model_executor.runner import memory, startup
from model_executor.runner.compiled_model import traceable
from model_executor.runner.device_inputs import DeviceInputs
from model_executor.runner.inputs import InputBuffers
from model_executor.runner.signature import FlatModel, Signature
from model_executor.runner.sleep import DeviceMemory
from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import GRAPH_MODES, SMALL, replayed, runner_of, start
from tests.support.marks import slow

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="with a GPU, make test-gpu runs the real thing"
)

from tests.support.stand_ins import cuda_graph, flash_attn  # noqa: E402

TRITON = {"kernel_backend": "triton", "attention_backend": "triton", "async_scheduling": True}
# A step of 11 tokens is above every bucket, then 3 decodes are padded to 4; one prompt of 3 is a mixed graph.
BATCHES = [oracle.random_prompts([5, 2, 4]), oracle.random_prompts([3], seed=1)]
KINDS = {
    "NONE": set(),
    "PIECEWISE": {"piecewise"},
    "FULL": {"full", "full_decode"},
    "FULL_DECODE_ONLY": {"full_decode"},
    "FULL_AND_PIECEWISE": {"piecewise", "full_decode"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("two-layers"), num_hidden_layers=2, dtype=torch.float16)


@pytest.fixture(autouse=True)
def strict_graphs(monkeypatch):
    cuda_graph.install(monkeypatch)


def graphs(mode, /, **more):
    return {
        "cudagraph_mode": mode,
        "cudagraph_capture_sizes": [1, 4],
        "cudagraph_check_addresses": True,
        **more,
    }


def run_batches(llm):
    return [result for prompts in BATCHES for result in oracle.generate(llm, prompts, max_tokens=3)]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("mode", "backend"), [("FULL_AND_PIECEWISE", "eager"), *(slow(mode, "inductor") for mode in GRAPH_MODES)]
)
def test_triton_engine_gives_the_reference_tokens(model, mode, backend):
    with start(model, graphs(mode, backend=backend), **TRITON) as llm:
        oracle.assert_float32_promise(model, run_batches(llm))
        assert {kind for kind, _ in replayed(llm)} == KINDS[mode]


def matmul_passes(llm):
    matches = llm.compile_report().pass_matches
    names = ("fuse_norm_matmul", "fuse_residual_matmul", "fuse_activation_matmul", "fuse_silu_mul")
    return [matches[name] for name in names]


SMALL_MLP = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 40, "head_dim": 8}
NEOX = {"num_key_value_heads": 6, "rotary_pct": 0.5}


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("model_type", "backend", "sizes", "matches"),
    [
        ("llama", "eager", {}, [4, 4, 0, 2]),
        ("gpt2", "eager", {"n_inner": 40}, [4, 4, 2, 0]),
        slow("llama", "inductor", {}, [3, 4, 0, 2]),
        slow("gpt_neox", "inductor", NEOX, [4, 4, 2, 0]),
    ],
)
def test_the_passes_fuse_into_the_triton_matmul(tmp_path, model_type, backend, sizes, matches):
    model = save_tiny(tmp_path, model_type, **SMALL_MLP, **sizes)
    compilation = graphs("FULL_DECODE_ONLY", backend=backend)
    with start(model, compilation, **TRITON, fuse_decode_matmuls=True) as llm:
        assert matmul_passes(llm) == matches
        # Seventeen tokens go through torch's matmul, then two and one through each form of the kernel.
        batches = oracle.random_prompts([15, 2]), oracle.random_prompts([1])
        oracle.assert_float32_promise(
            model, [each for batch in batches for each in oracle.generate(llm, batch, 2)]
        )


def test_the_sampler_in_and_after_the_graph_follows_the_reference(tmp_path):
    model = save_tiny(tmp_path, **{**SMALL_MLP, "num_hidden_layers": 1, "vocab_size": 260})
    penalties = {"repetition_penalty": 0.5, "frequency_penalty": 0.9, "presence_penalty": -1.0}
    pattern = StructuredOutputsParams(regex="([0-9][a-z]){9}")
    # The graph samples the first batch. The others are sampled after it, for the raw scores and the mask.
    batches = [
        [penalties, {"logprobs": 2}, {"logit_bias": {7: 3.0}, "min_tokens": 3}],
        [{**penalties, "logprobs": 1}],
        [{"structured_outputs": pattern}, penalties],
    ]

    def replies(llm):
        for rules in batches:
            params = [SamplingParams(temperature=0, max_tokens=5, **rule) for rule in rules]
            for output in llm.generate([[5, 6]] * len(rules), params, use_tqdm=False):
                yield (
                    output.outputs[0].token_ids,
                    pytest.approx(output.outputs[0].cumulative_logprob, abs=1e-4),
                )

    with start(model, {"cudagraph_mode": "NONE"}, optimization_level=0) as llm:
        expected = [(token_ids, score.expected) for token_ids, score in replies(llm)]
    with start(model, graphs("FULL_DECODE_ONLY", mode=0), **TRITON) as llm:
        assert list(replies(llm)) == expected


@pytest.mark.slow
def test_full_graphs_work_with_compilation_off(model):
    with start(model, graphs("FULL", mode=0, cudagraph_num_of_warmups=1), **TRITON) as llm:
        oracle.assert_float32_promise(model, run_batches(llm))
        assert {kind for kind, _ in replayed(llm)} == KINDS["FULL"]
        assert llm.compile_report().compilations == 0


@pytest.mark.compiles
def test_flash_attn_engine_is_as_close_to_fp32_as_transformers(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", flash_attn)
    options = {**TRITON, "attention_backend": "flash_attn", "dtype": "float16"}
    with start(model, graphs("FULL_AND_PIECEWISE", backend="eager"), **options) as llm:
        assert llm.config.cache_config.block_size == 256
        oracle.assert_half_precision_promise(model, run_batches(llm), torch.float16)
        assert {kind for kind, _ in replayed(llm)} == KINDS["FULL_AND_PIECEWISE"]


@pytest.fixture(scope="module")
def host():
    """Registers two attention backends that work only outside a graph."""
    importlib.import_module("model_executor.kernels.triton")
    attend, state = find_kernel("paged_attention", "triton"), SimpleNamespace(length=0)
    faults = {
        "frozen_length": lambda lengths: torch.full_like(lengths, state.length),
        "host_sync": lambda lengths: torch.full_like(lengths, lengths.max().item()),
    }
    for name, lengths_of in faults.items():

        def kernel(*args, lengths_of=lengths_of):
            attend(*args[:5], lengths_of(args[5]), *args[6:])

        register_kernel("paged_attention", name)(kernel)
        register_attention_backend(AttentionBackend(name, None, graph_support="all"))
    return state


def test_stand_in_catches_a_frozen_length(model, host, monkeypatch):
    fill = InputBuffers.fill

    def fill_and_tell(self, sequences, *rest):
        host.length = sum(sequence.start + sequence.num_tokens for sequence in sequences) or 1
        return fill(self, sequences, *rest)

    monkeypatch.setattr(InputBuffers, "fill", fill_and_tell)
    options = {**TRITON, "attention_backend": "frozen_length"}
    with start(model, graphs("NONE", mode=0), **options) as llm:
        oracle.assert_float32_promise(model, oracle.generate(llm, BATCHES[1], 2))
    with start(model, graphs("FULL_DECODE_ONLY", mode=0), **options) as llm:
        results = oracle.generate(llm, BATCHES[1], 2)
    with pytest.raises(AssertionError, match="not close"):
        oracle.assert_float32_promise(model, results)


def test_stand_in_catches_a_host_sync_and_the_error_names_the_remedy(model, host):
    with pytest.raises(
        CompilationError, match=r"(?s)full_decode graph for 4 tokens.*host sync.*cudagraph_mode"
    ):
        start(model, graphs("FULL_DECODE_ONLY", mode=0), **{**TRITON, "attention_backend": "host_sync"})


@pytest.mark.parametrize(
    ("check", "message"), [(False, "moved or been freed"), (True, "input 6 .* has moved")]
)
def test_a_moved_buffer_is_caught(model, check, message):
    with start(model, graphs("FULL", mode=0, cudagraph_check_addresses=check), **TRITON) as llm:
        runner = runner_of(llm)
        runner.graphs.state = [cache.clone() for cache in runner.caches]
        runner.memory = DeviceMemory([], [])  # the last that holds the old ones
        with pytest.raises(RuntimeError, match=message):
            oracle.generate(llm, BATCHES[1], 2)


def test_no_stream_keeps_cached_blocks_across_the_capture(model, monkeypatch):
    events, begin = [], cuda_graph.StrictGraph.capture_begin
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))
    monkeypatch.setattr(
        cuda_graph.StrictGraph, "capture_begin", lambda *a, **k: events.append("captured") or begin(*a, **k)
    )
    with start(model, graphs("FULL_DECODE_ONLY", mode=0), **TRITON):
        assert events == ["emptied", "captured", "captured", "emptied"]


def test_staged_copies_fill_the_buffers_as_direct_writes_do(model, monkeypatch):
    monkeypatch.setattr("model_executor.runner.inputs.HostInputs", DeviceInputs)
    with start(model, {"cudagraph_mode": "NONE"}, optimization_level=0, async_scheduling=True) as llm:
        oracle.assert_float32_promise(model, oracle.generate(llm, oracle.random_prompts([40, 3, 17])))


def test_profiling_run_sizes_the_pool_and_touches_no_slot(model, monkeypatch):
    gib = 1 << 30
    free = iter([70 * gib, 50 * gib])  # other programs hold 10 GiB, and the weights take 20
    peaks = iter([24 * gib, 21 * gib])  # the largest step takes 4 GiB more, and the largest graph 1
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (next(free), 80 * gib))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 20 * gib)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: next(peaks))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    with start(model, graphs("FULL", mode=0), max_num_batched_tokens=6, max_num_seqs=4, **TRITON) as llm:
        runner = runner_of(llm)
        states, allocate = [], startup.allocate_state
        monkeypatch.setattr(
            startup, "allocate_state", lambda *args: states.append(allocate(*args)) or states[-1]
        )
        parts = (runner.graphs, runner.head, state_layout(runner.model), llm.config.runner_config())
        budget = startup.profile_memory(memory.GpuBudget(0.75), *parts)
        assert not any(cache.any() for cache in states[0])
    assert 34.5 * gib < budget < 35 * gib  # 60 - 20 - 4 - 1, less the headroom


@pytest.mark.parametrize("custom_ops", [[], ["all"]])
def test_model_is_traced_fused_and_split_on_fake_cuda_tensors(tiny_llama, tmp_path, custom_ops):
    from torch._subclasses import FakeTensorMode

    importlib.import_module("model_executor.kernels.triton")
    compilation = {"backend": "eager", "custom_ops": custom_ops or ["none"]}
    config = EngineArgs(model=tiny_llama, compilation_config=compilation, **SMALL).create_engine_config()
    runner_config, cuda, dtype = config.runner_config(), torch.device("cuda", 0), torch.bfloat16
    ops = OpSet("triton", "triton", config.compilation_config.enabled_custom_ops())
    spec = read_spec(Checkpoint(tiny_llama))
    with FakeTensorMode():
        context = BuildContext(
            ops=ops,
            device=cuda,
            activation_dtype=dtype,
            weight_dtype=dtype,
            max_model_len=384,
            kv_format=KeyValueFormat(16, "bfloat16", heads_first=False),
            allocate=lambda shape, dtype: torch.empty(shape, dtype=dtype, device=cuda),
        )
        model = build_model(model_class(spec), spec, context)
        flat = FlatModel(model, Signature(state_layout(model), 384), None)
        target = traceable(flat, runner_config.max_num_batched_tokens, cuda)
    passes = select_passes(config.compilation_config)
    ProgramBuilder(
        target,
        config.compilation_config,
        passes,
        PassContext(ops, cuda, dtype),
        Dump(None),
        CompileReport(),
        ["torch"],
    ).build(tmp_path)

    stored, _ = StoredProgram.read(tmp_path)
    assert stored.pass_matches["fuse_add_rms_norm"] == 6
    assert stored.pass_matches["fuse_rope_kvcache"] == 3
    assert [call.piece for call in stored.calls] == [0, 1, 2, 1, 2, 1, 3]
    middle = stored.code[2][0].code.source
    assert all(f"{op}.triton" in middle for op in ("add_rms_norm", "gated_activation", "rope_and_cache"))
    assert "paged_attention.triton" in stored.code[1][0].code.source
