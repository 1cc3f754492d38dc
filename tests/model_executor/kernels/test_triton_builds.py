"""Every Triton kernel builds for A100 and H100, exactly as its launcher asks for it. Needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

from compilation.ops.quantized import Coding

pytest.importorskip("triton")

# What a block may have on sm_86 and sm_89, the least of any supported GPU.
SHARED_MEMORY_LIMIT = 99 * 1024
# Attention alone takes more where there is more.
ATTENTION_SHARED_MEMORY_LIMITS = {80: 163 * 1024, 86: SHARED_MEMORY_LIMIT, 90: 227 * 1024}
# A few spilled registers stay in L1; more means a tile that is too large.
SPILL_LIMIT = 128
NEVER_SPILL = {"latent", "linear", "recurrent", "sampler"}
# Nor may any plain kernel at the sizes of most models.
USUAL = {"dtype": "bfloat16", "head_size": 128}
KERNELS = {
    "_add_rms_norm_kernel",
    "_expert_matmul_kernel",
    "_gated_activation_kernel",
    "_rms_norm_kernel",
    "_rope_and_cache_kernel",
    "_rotary_embedding_kernel",
    "_route_kernel",
    "_write_kv_cache_kernel",
    "attention_kernel",
    "merge_splits_kernel",
}
KERNELS_BY_KIND = {
    "plain": KERNELS,
    "linear": {"linear_kernel"},
    "latent": {"attention_kernel", "merge_splits_kernel"},
    "ahead": {"attention_kernel", "merge_splits_kernel"},
    "encoder": {"encoder_attention_kernel"},
    "recurrent": {"conv_kernel", "scan_kernel", "chunked_scan_kernel"},
    "sampler": {"count_tokens_kernel", "adjust_kernel", "draw_kernel"},
    "cache": {"_rope_and_cache_kernel", "_write_kv_cache_kernel", "attention_kernel", "merge_splits_kernel"},
    "imported_attention": {
        "_rope_and_cache_kernel",
        "_rotary_embedding_kernel",
        "_write_kv_cache_kernel",
        "attention_kernel",
        "merge_splits_kernel",
    },
    "imported_experts": {
        "_expert_matmul_kernel",
        "_gated_activation_kernel",
        "_list_choices_kernel",
        "quantized_expert_kernel",
    },
    "fp8": {"_round_to_fp8_kernel", "quantized_linear_kernel", "sum_splits_kernel"},
    "quantized": {
        "_quantize_activations_kernel",
        "_route_kernel",
        "quantized_expert_kernel",
        "quantized_linear_kernel",
        "quantized_rows_kernel",
        "sum_splits_kernel",
    },
}
MATMULS = {
    "chunked_scan_kernel",
    "encoder_attention_kernel",
    "_expert_matmul_kernel",
    "attention_kernel",
    "quantized_expert_kernel",
    "quantized_linear_kernel",
}
CAPPED_WINDOW = {"window": 4096, "softcap": 50.0}


@pytest.fixture
def build(tmp_path, pytestconfig):
    def build(configurations):
        # This process has the interpreter on, and Triton cannot switch it off again.
        process = subprocess.run(
            [sys.executable, "-m", "tests.support.triton_builds", json.dumps(configurations)],
            env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
            cwd=pytestconfig.rootpath,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    return build


@pytest.fixture
def check_builds(build):
    def check(configurations):
        for configuration, kernels in zip(configurations, build(configurations), strict=True):
            kind = configuration.get("kind", "plain")
            if kind == "linear":  # around cuBLAS it calls kernels that are checked by themselves
                kernels = [kernel for kernel in kernels if kernel["name"] not in KERNELS]
            assert {kernel["name"] for kernel in kernels} == KERNELS_BY_KIND[kind]
            for kernel in kernels:
                context = configuration, kernel
                assert kernel["arch"] == configuration["arch"], context
                limits = ATTENTION_SHARED_MEMORY_LIMITS if kernel["name"] == "attention_kernel" else {}
                assert kernel["shared_bytes"] <= limits.get(kernel["arch"], SHARED_MEMORY_LIMIT), context
                may_spill = kind not in NEVER_SPILL and configuration != {"arch": kernel["arch"], **USUAL}
                assert kernel["spilled_bytes"] <= SPILL_LIMIT * may_spill, context
                is_dependent = kind == "linear" and kernel["arch"] == 90
                assert kernel["starts_early"] == kernel["waits_for_the_last_kernel"] == is_dependent, context
                assert not kernel["after_warm_up"], context
                # Their weights are operands in registers, which the next step overwrites.
                if kernel["name"].startswith(("quantized_", "linear_")):
                    assert not kernel["leaves_matmuls_pending"], context
                assert kernel["multiplies_fp8"] == (kind == "fp8" and kernel["name"] in MATMULS), context
                # In fp32, tensor cores would mean tf32, which keeps only 10 bits.
                is_matmul = kernel["name"] in MATMULS or (
                    kind == "linear" and kernel["constants"]["ROWS"] > 1
                )
                is_16_bit_matmul = is_matmul and configuration["dtype"] != "float32"
                assert kernel["uses_tensor_cores"] == (is_16_bit_matmul or kernel["has_int8_input"]), context

    return check


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 86, 90])
def test_kernels_build_in_each_type(check_builds, arch):
    check_builds(
        [
            {"arch": arch, "dtype": "bfloat16", "head_size": 128},
            {"arch": arch, "dtype": "bfloat16", "head_size": 256, **CAPPED_WINDOW},
            {"arch": arch, "dtype": "float16", "head_size": 80},
            {"arch": arch, "dtype": "float32", "head_size": 64},
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_the_decode_matmul_builds(check_builds, arch):
    layers = [
        ("bfloat16", "rms", True),
        ("float16", "rms", True),
        ("bfloat16", "layer", False),
        ("float32", "rms", True),
    ]
    check_builds(
        [
            {"kind": "linear", "arch": arch, "dtype": dtype, "norm": norm, "gated": gated}
            for dtype, norm, gated in layers
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_the_sampler_builds(check_builds, arch):
    sizes = (50257, 128256, 262144)
    check_builds(
        [{"kind": "sampler", "arch": arch, "dtype": "float32", "vocab_size": size} for size in sizes]
    )


@pytest.mark.slow
def test_every_tile_that_tuning_tries_builds(build):
    (kernels,) = build([{"kind": "candidates", "arch": 90, "dtype": "bfloat16"}])
    names = [kernel["name"] for kernel in kernels]
    assert (names.count("linear_kernel"), names.count("attention_kernel")) == (12, 12)


def quantized(arch, dtype, bits, group=32, scale_dtype="float16"):
    shape = {"bits": bits, "group": group, "scale_dtype": scale_dtype}
    return {"kind": "quantized", "arch": arch, "dtype": dtype, **shape}


def cache(arch, dtype, cache_dtype, head_size=128):
    return {"kind": "cache", "arch": arch, "dtype": dtype, "cache_dtype": cache_dtype, "head_size": head_size}


@pytest.mark.compiles
def test_kernels_build_once_and_within_limits(check_builds):
    check_builds([{"arch": 80, "dtype": "bfloat16", "head_size": 128}])


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_quantized_kernels_build_in_each_type(check_builds, arch):
    check_builds(
        [
            quantized(arch, "bfloat16", 4),
            quantized(arch, "float16", 4, 128, "float32"),
            cache(arch, "bfloat16", "int8"),
            quantized(arch, "bfloat16", 8, 2048, "float32"),
            quantized(arch, "float32", 4),
            cache(arch, "float32", "int8", 64),
            cache(arch, "float16", "int8", 256),
            cache(arch, "float16", "bfloat16"),
            cache(arch, "bfloat16", "float32"),
            cache(arch, "bfloat16", "float32", 256),
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_kernels_of_imported_models_build(check_builds, arch):
    names = "dtype", "cache_dtype", "head_size", "value_size"
    shapes = [
        ("bfloat16", "bfloat16", 64, 64),
        ("bfloat16", "bfloat16", 128, 128),
        ("bfloat16", "bfloat16", 256, 256),
        ("bfloat16", "bfloat16", 192, 128),
        ("float16", "int8", 192, 128),
        ("bfloat16", "bfloat16", 512, 512),
        ("bfloat16", "int8", 512, 512),
        ("bfloat16", "float32", 512, 512),
        ("float32", "float32", 512, 512),
    ]
    check_builds(
        [
            {"kind": "imported_attention", "arch": arch, **dict(zip(names, shape, strict=True))}
            for shape in shapes
        ]
        + [{"kind": "imported_experts", "arch": arch, "dtype": dtype} for dtype in ("bfloat16", "float32")]
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("arch", [80, 90])
def test_kernels_build_at_every_head_size(check_builds, arch, dtype):
    sizes = (16, 24, 32, 64, 80, 96, 128, 256)
    check_builds([{"arch": arch, "dtype": dtype, "head_size": size, **CAPPED_WINDOW} for size in sizes])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["recurrent", "latent", "encoder", "ahead"])
def test_the_kernels_for_other_kinds_of_state_build(check_builds, kind):
    check_builds([{"arch": arch, "dtype": "bfloat16", "kind": kind} for arch in (80, 90)])


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_the_codings_of_checkpoints_build(check_builds, arch):
    codings = [
        (Coding(4, scaling="nested_minimum"), 32, "int16"),
        (Coding(5, scaling="nested"), 32, "int16"),
        (Coding(6, scaling="nested_halves"), 16, "int16"),
        (Coding(4, scaling="zero"), 128, "float16"),
        (Coding(4, "e2m1", "exponent"), 32, "uint8"),
        (Coding(8, "e4m3"), 128, "float32"),
    ]
    check_builds(
        [
            {"kind": "fp8", "arch": max(arch, 89), "dtype": "bfloat16"},
            cache(arch, "bfloat16", "uint8"),
            *(quantized(arch, "bfloat16", coding.number, *scales) for coding, *scales in codings),
        ]
    )
