import dataclasses
import logging

import pytest

from compilation.config import CUSTOM_OPS, CUDAGraphMode
from compiled_llm.config.engine_args import AsyncEngineArgs
from model_executor.platforms import CudaPlatform
from tests.support.checkpoints import save_tiny


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("level", "mode", "kernels", "fused", "graphs", "compile_sizes"),
    [
        (0, 0, "reference", False, "NONE", []),
        (1, 3, "cpu", False, "PIECEWISE", []),
        (2, 3, "cpu", True, "FULL_AND_PIECEWISE", []),
        (3, 3, "cpu", True, "FULL_AND_PIECEWISE", [1, 2, 4, 8]),
    ],
)
def test_levels(resolve, caplog, level, mode, kernels, fused, graphs, compile_sizes):
    runner = resolve(optimization_level=level).runner_config()
    compilation = runner.compilation
    assert (compilation.mode, compilation.cudagraph_mode.name) == (mode, graphs)
    assert runner.kernel.kernel_backend == runner.attention.attention_backend == kernels
    passes = dataclasses.asdict(compilation.pass_config)
    assert passes.pop("eliminate_noops")
    assert passes.pop("tune_kernels") == (level == 3)
    assert set(passes.values()) == {fused}
    assert compilation.compile_sizes == compile_sizes
    assert [name for name, value in vars(compilation).items() if value is None] == ["debug_dump_path"]
    assert not caplog.records


def test_defaults_from_model_and_device(resolve, tiny_llama):
    runner = resolve().runner_config()
    assert (runner.model.tokenizer, runner.model.max_model_len, runner.model.dtype) == (
        tiny_llama,
        384,
        "auto",
    )
    assert (runner.max_num_seqs, runner.max_num_batched_tokens, runner.async_scheduling) == (128, 2048, False)
    assert runner.cache.block_size == 16


def test_overrides_extend_the_model_and_an_unchunked_prompt_fits_a_step(resolve):
    runner = resolve(
        hf_overrides={"max_position_embeddings": 5000}, enable_chunked_prefill=False
    ).runner_config()
    assert runner.model.max_model_len == runner.max_num_batched_tokens == 5000


@pytest.mark.parametrize(
    ("options", "enabled", "kernels"),
    [
        ({}, (), "cpu"),
        ({"cc": {"backend": "eager"}}, CUSTOM_OPS, "cpu"),
        ({"enforce_eager": True}, CUSTOM_OPS, "cpu"),
        ({"enforce_eager": True, "kernel_backend": "reference"}, (), "reference"),
        ({"optimization_level": 0, "kernel_backend": "cpu"}, (), "cpu"),
        ({"optimization_level": 0, "cc": {"custom_ops": ["+rms_norm"]}}, ("rms_norm",), "cpu"),
    ],
)
def test_custom_ops(resolve, options, enabled, kernels):
    config = resolve(**options)
    assert config.compilation_config.enabled_custom_ops() == set(enabled)
    assert config.kernel_config.kernel_backend == kernels


def test_enforce_eager_beats_explicit_values_with_a_warning(resolve, caplog):
    compilation = resolve(enforce_eager=True, cc={"mode": 3, "cudagraph_mode": "FULL"}).compilation_config
    assert (compilation.mode, compilation.cudagraph_mode) == (0, CUDAGraphMode.NONE)
    assert [message.endswith("enforce_eager is set") for message in warnings(caplog)] == [True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"O": 0, "cc": {"pass_config": {"fuse_silu_mul": True}}}, "fuse_silu_mul has no effect"),
        (
            {"cc": {"backend": "eager", "inductor_compile_config": {"dce": 1}}},
            "inductor_compile_config has no",
        ),
        ({"O": 0, "cudagraph_capture_sizes": [1]}, "cudagraph_mode is NONE"),
        ({"cc": {"custom_ops": ["+rmsnorm"]}}, "did you mean 'rms_norm'"),
        (
            {"kv_cache_memory_bytes": "1G", "num_gpu_blocks_override": 8},
            "kv_cache_memory_bytes has no effect on the blocks",
        ),
    ],
)
def test_an_option_without_effect_warns(resolve, caplog, options, message):
    resolve(**options)
    (warning,) = warnings(caplog)
    assert message in warning


@pytest.mark.parametrize(
    ("asked", "compilation", "options", "result"),
    [
        ("FULL", {}, {}, "FULL"),
        ("FULL", {"mode": 0}, {}, "FULL"),
        ("PIECEWISE", {"mode": 0}, {}, "NONE"),
        ("FULL_AND_PIECEWISE", {"mode": 0}, {}, "FULL_DECODE_ONLY"),
        ("FULL", {"mode": 1}, {}, "NONE"),
        ("FULL_DECODE_ONLY", {"mode": 2}, {}, "NONE"),
        ("PIECEWISE", {"splitting_ops": []}, {}, "NONE"),
        ("FULL_AND_PIECEWISE", {"splitting_ops": []}, {}, "FULL"),
        ("FULL", {}, {"attention_backend": "reference"}, "PIECEWISE"),
        ("FULL", {"mode": 0}, {"attention_backend": "reference"}, "NONE"),
    ],
)
def test_graph_downgrades_on_cpu(resolve, caplog, asked, compilation, options, result):
    config = resolve(compilation_config={"cudagraph_mode": asked, **compilation}, **options)
    assert config.compilation_config.cudagraph_mode.name == result
    assert len(warnings(caplog)) == (asked != result)


def test_downgrading_the_levels_choice_is_logged_but_no_warning(resolve, caplog):
    resolve(compilation_config=0)
    assert "cudagraph_mode is FULL_DECODE_ONLY instead of FULL_AND_PIECEWISE" in caplog.text
    assert not warnings(caplog)


def test_graph_downgrades_on_cuda(on_gpu, flash_attn):
    def graph_mode(compilation, **options):
        options = {"attention_backend": "flash_attn", **options}
        return on_gpu(compilation_config=compilation, **options).compilation_config.cudagraph_mode.name

    assert graph_mode({"cudagraph_mode": "FULL"}, attention_backend="triton") == "FULL"
    assert graph_mode({"cudagraph_mode": "FULL"}) == "FULL_AND_PIECEWISE"
    assert graph_mode({"splitting_ops": []}) == "FULL_DECODE_ONLY"
    assert graph_mode({"mode": 2}) == "FULL_DECODE_ONLY"
    assert graph_mode({}, kernel_backend="reference") == "NONE"


@pytest.mark.parametrize(
    ("options", "buckets"),
    [
        (
            {"max_num_seqs": 170},
            [*range(1, 17), *range(18, 33, 2), *range(36, 65, 4), *range(72, 129, 8), 144, 160, 170],
        ),
        ({"max_num_seqs": 3}, [1, 2, 3]),
        ({"max_num_batched_tokens": 19}, [*range(1, 17), 18, 19]),
        ({"max_cudagraph_capture_size": 17}, [*range(1, 18)]),
        ({"max_num_seqs": 36, "performance_mode": "interactivity"}, [*range(1, 33), 36]),
        ({"cudagraph_capture_sizes": [8, 1, 8, 99], "max_num_batched_tokens": 64}, [1, 8]),
    ],
)
def test_cpu_buckets(resolve, options, buckets):
    compilation = resolve(**options).compilation_config
    assert (compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size) == (
        buckets,
        buckets[-1],
    )


def test_cuda_buckets_cover_every_decode_batch(on_gpu):
    def buckets(**options):
        return on_gpu(**options).compilation_config.cudagraph_capture_sizes

    assert (len(buckets()), buckets()[-1]) == (51, 512)
    assert buckets(max_num_seqs=10) == [1, 2, 4, 8, 10, 16]
    assert buckets(max_num_seqs=1000)[-2:] == [992, 1000]


def test_compile_sizes_and_ranges(resolve):
    given = {"compile_sizes": [40, "cudagraph_capture_sizes"], "compile_ranges_endpoints": [64, 8, 2048]}
    compilation = resolve(cudagraph_capture_sizes=[2, 3], compilation_config=given).compilation_config
    assert (compilation.compile_sizes, compilation.compile_ranges_endpoints) == ([2, 3, 40], [8, 64])
    assert resolve(O=3, cudagraph_capture_sizes=[2, 3]).compilation_config.compile_sizes == [2]


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({}, (256, 8192)),
        ({"args_class": AsyncEngineArgs}, (256, 2048)),
        ({"performance_mode": "throughput"}, (512, 16384)),
        ({"performance_mode": "throughput", "max_num_seqs": 8}, (8, 16384)),
        ({"gpu": "NVIDIA H100", "gib": 79}, (1024, 16384)),
        ({"gpu": "NVIDIA A100", "gib": 79}, (256, 8192)),
    ],
)
def test_cuda_defaults(on_gpu, options, limits):
    runner = on_gpu(**options).runner_config()
    assert (runner.max_num_seqs, runner.max_num_batched_tokens) == limits
    assert (runner.device.device, runner.kernel.kernel_backend, runner.async_scheduling) == (
        "cuda",
        "triton",
        True,
    )
    assert runner.compilation.cudagraph_num_of_warmups == 1


def test_cuda_without_a_gpu(resolve, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert resolve(device="auto").device_config.device == "cpu"
    with pytest.raises(ValueError, match=r"device is cuda, but .* or set device to cpu"):
        resolve(device="cuda")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"rms_norm_epss": 0.1},
            "'rms_norm_epss' is not in config.json and changes nothing; did you mean 'rms_norm_eps'?",
        ),
        ({"rope_parameters": {"rope_type": "default", "rope_teta": 5.0}}, "did you mean 'rope_theta'?"),
        ({"rope_theta": 5.0, "rms_norm_eps": 0.1, "use_cache": False, "eos_token_id": 3}, None),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, None),
    ],
)
def test_a_misspelt_override_gets_a_warning(resolve, caplog, overrides, message):
    resolve(hf_overrides=overrides)
    assert [text.endswith(message) for text in warnings(caplog)] == ([True] if message else [])


@pytest.mark.parametrize(
    ("capability", "stored", "expected"),
    [
        ((8, 0), "float32", "bfloat16"),
        ((9, 0), "bfloat16", "bfloat16"),
        ((9, 0), "float16", "float16"),
        ((7, 5), "float32", "float16"),
        ((7, 5), "bfloat16", "float16"),
    ],
)
def test_a_gpu_keeps_the_range_of_float32_where_it_can(capability, stored, expected):
    assert CudaPlatform("a GPU", 16 << 30, capability).auto_dtype(stored) == expected


def test_float16_is_refused_for_a_model_that_overflows_in_it(on_gpu, tmp_path):
    model = save_tiny(tmp_path, "gemma2")
    for options in ({"dtype": "half"}, {"capability": (7, 5)}):
        with pytest.raises(ValueError, match="Gemma2ForCausalLM overflow in float16"):
            on_gpu(model, **options)
    assert on_gpu(model, capability=(7, 5), dtype="float32").model_config.dtype == "float32"
    assert on_gpu(model).model_config.dtype == "auto"
