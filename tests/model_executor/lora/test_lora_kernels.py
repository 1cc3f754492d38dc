import importlib
import json
import os
import subprocess
import sys

import pytest
import torch

from compilation.ops import lora as ops
from compilation.ops import reference
from compilation.ops.packing import packed_shape
from model_executor.kernels import cpu
from tests.support import engines, oracle
from tests.support.adapters import LORA, assert_promise, generate, save_each_kind
from tests.support.cpu_builds import BUILDS, in_use
from tests.support.kernel_cases import Target, assert_matches, pack_weight
from tests.support.lora_cases import CASES, Case


@pytest.fixture(scope="module", params=BUILDS)
def on_cpu(request, cache_root):
    with in_use(request.param, cache_root) as load:
        load(cpu.load)
        load(cpu.load_lora)
        yield Target("cpu")


@pytest.fixture
def interpreter():
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("with a GPU, make test-gpu runs the real thing")
    importlib.import_module("model_executor.kernels.triton.lora")


@pytest.mark.compiles
@pytest.mark.parametrize("case", CASES, ids=str)
def test_cpu_kernel(on_cpu, case):
    case.check(on_cpu)


@pytest.mark.compiles
@pytest.mark.parametrize("case", CASES, ids=str)
def test_cpu_kernel_widens_fp16_adapters(on_cpu, case):
    (*inputs, down, up, widths), _ = case.inputs(on_cpu)
    arguments = (*inputs, down.half(), up.half(), widths)
    assert_matches(cpu.lora.add_lora(*arguments), ops.add_lora(*arguments))


@pytest.mark.compiles
@pytest.mark.parametrize("case", CASES[1:3], ids=str)
def test_cpu_adapters_read_the_layer_norm_and_feed_the_activation(on_cpu, case):
    (_, x, *adapters), _ = case.inputs(on_cpu)
    features = sum(case.widths)
    weight = torch.empty(packed_shape(1, features, case.depth, cpu.panel_width()))
    pack_weight(torch.randn(features, case.depth) * case.depth**-0.5, weight)
    inputs = x.nan_to_num(1.0) + 1, weight, features
    options = dict(zip(("slots", "ranks", "down", "up", "widths"), adapters, strict=True))
    options |= {"centered": True, "norm_bias": torch.randn(case.depth), "eps": 0.1, "activation": "gelu"}
    assert_matches(
        on_cpu.kernel("fused_linear")(*inputs, **options), reference.fused_linear(*inputs, **options)
    )


@pytest.mark.compiles
@pytest.mark.parametrize("case", CASES[1:3], ids=str)
def test_cpu_row_depends_on_neither_batch_nor_threads(on_cpu, case, monkeypatch):
    (base, x, slots, *weights), _ = case.inputs(on_cpu)
    alone = [cpu.lora.add_lora(base[n : n + 1], x[n : n + 1], slots[n:], *weights) for n in range(len(x))]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(cpu.lora.add_lora(base, x, slots, *weights), torch.cat(alone))


@pytest.mark.compiles
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "norm_bias_residual_needed"])
@pytest.mark.parametrize(
    ("case", "activation"),
    [*((case, "") for case in CASES), (Case(230, 40, (75, 75), ((16, 3), (0, 20))), "silu")],
    ids=str,
)
def test_cpu_matmul_adds_adapters_to_the_bit_as_the_ops_apart_do(on_cpu, case, activation, extras):
    (_, x, *adapters), _ = case.inputs(on_cpu)
    x, kernel, total, parts = x.nan_to_num(1.0), on_cpu.kernel, sum(case.widths), 1 + bool(activation)
    features = total // parts
    weight = torch.empty(packed_shape(parts, features, case.depth, cpu.panel_width()))
    pack_weight(torch.randn(total, case.depth) * case.depth**-0.5, weight)
    options = dict(zip(("slots", "ranks", "down", "up", "widths"), adapters, strict=True))
    if extras:
        options |= {"norm": torch.rand(case.depth), "eps": 0.1, "bias": torch.randn(total)}
        options |= {"residual": torch.randn(len(x), features), "needed": torch.arange(len(x)) % 5 != 1}

    rows = kernel("rms_norm")(x, options["norm"], 0.1) if extras else x
    apart = kernel("add_lora")(
        kernel("fused_linear")(rows, weight, features, options.get("bias")), rows, *adapters
    )
    apart = kernel("gated_activation")(apart, activation) if activation else apart
    apart = (apart + options["residual"]) * options["needed"][:, None] if extras else apart
    fused = kernel("fused_linear")(x, weight, features, activation=activation, **options)
    assert torch.equal(fused, apart)
    assert_matches(fused, reference.fused_linear(x, weight, features, activation=activation, **options))


def test_kernels_refuse_another_layout():
    (base, x, *rest), _ = CASES[1].inputs(Target("reference"))
    with pytest.raises(ValueError, match="not laid out"):
        ops.require_layout(x[:, 1:], base.shape[1], *rest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_triton_kernel(interpreter, case, dtype):
    case.check(Target("triton", dtype=dtype))


@pytest.mark.slow
def test_triton_engine_replays_one_graph_for_changing_adapters(
    interpreter, tiny_llama, tmp_path, monkeypatch
):
    from tests.support.stand_ins import cuda_graph

    cuda_graph.install(monkeypatch)
    loras, prompts = save_each_kind(tiny_llama, tmp_path), oracle.random_prompts([2, 3])
    graphs = {"backend": "eager", "cudagraph_capture_sizes": [2], "cudagraph_check_addresses": True}
    options = {"kernel_backend": "triton", "attention_backend": "triton", "async_scheduling": True}
    with engines.start(tiny_llama, graphs, max_logprobs=-1, **options, **LORA | {"max_loras": 2}) as llm:
        for mix in (loras[:2], [None, loras[2]]):
            assert_promise(tiny_llama, generate(llm, prompts, mix, 2), mix)
        assert ("full_decode", 2) in engines.replayed(llm)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_triton_kernels_build_once_for_all_batches(arch, tmp_path, pytestconfig):
    pytest.importorskip("triton")
    process = subprocess.run(
        [sys.executable, "-m", "tests.support.lora_cases", str(arch)],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    # For bf16, with tensor cores, and for fp32, without.
    assert sorted((kernel["name"], kernel["uses_tensor_cores"]) for kernel in kernels) == [
        (f"_lora_{name}_kernel", tensor_cores)
        for name in ("expand", "shrink")
        for tensor_cores in (False, True)
    ]
    assert all(kernel["shared_bytes"] <= 99 * 1024 and kernel["spilled_bytes"] <= 128 for kernel in kernels)
