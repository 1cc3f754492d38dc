import argparse
import dataclasses
import json
import os

import pytest

from compilation.config import CompilationConfig, CompilationMode, PassConfig
from compiled_llm.config.engine_args import AsyncEngineArgs, EngineArgs
from compiled_llm.config.server import FrontendConfig

YAML = """\
# tuned for chat
optimization-level: 3
max-model-len: 0.2k
kv_cache_memory_bytes: 8M
enable-prefix-caching: no
dtype: half
gpu-memory-utilization: "0.5"
hf-overrides:
  rope_theta: 1e6
  attention_bias: False

compilation-config:
  cudagraph_capture_sizes: [4, 1, 2]
  custom_ops:
    - +rms_norm
  pass_config:
    fuse_silu_mul: off  # to compare
"""
KEYWORDS = {
    "optimization_level": 3,
    "max_model_len": 200,
    "kv_cache_memory_bytes": 8 << 20,
    "enable_prefix_caching": False,
    "dtype": "float16",
    "gpu_memory_utilization": 0.5,
    "hf_overrides": {"rope_theta": 1e6, "attention_bias": False},
    "compilation_config": CompilationConfig(
        cudagraph_capture_sizes=[1, 2, 4],
        custom_ops=["+rms_norm"],
        pass_config=PassConfig(fuse_silu_mul=False),
    ),
}
FLAGS = """
    -O3 --max_model_len 200 --kv-cache-memory-bytes=8M --disable-prefix-caching --dtype half
    --gpu-memory-utilization 0.5 --hf-overrides.rope_theta 1e6 --hf_overrides.attention_bias=False
    --cudagraph-capture-sizes 1 2 4 -cc.custom_ops+ +rms_norm -cc.pass_config.fuse-silu-mul=false
"""


def test_keyword_flag_and_yaml_agree(resolve, from_flags, yaml_file):
    expected = resolve(**KEYWORDS)
    assert expected != resolve()
    assert from_flags(*FLAGS.split()) == expected
    assert from_flags("--config", yaml_file(YAML)) == expected
    assert resolve(config=yaml_file(YAML)) == expected


@pytest.mark.parametrize(
    "content",
    [
        YAML.encode("utf-8-sig"),
        YAML.replace("\n", "\r\n").encode("utf-16"),
        YAML.encode("utf-16-le"),
        YAML.encode("utf-16-be"),
        YAML.encode("utf-32"),
        YAML.replace("\n", "\r"),
        "---\n" + YAML.replace("\n", "  \n\n") + "...\n",
        YAML.replace(": 3", ': "3"').replace(": no", ': "False"').replace("1e6", "'1e6'"),
        YAML.replace("0.2k", "0200"),
        YAML.replace("enable-prefix-caching: no", "no-enable-prefix-caching: yes\nrevision:"),
    ],
    ids=[
        "bom",
        "windows",
        "utf-16-le",
        "utf-16-be",
        "utf-32",
        "cr",
        "spaced",
        "quoted",
        "leading-zero",
        "negated",
    ],
)
def test_yaml_as_people_save_it(resolve, yaml_file, content):
    assert resolve(config=yaml_file(content)) == resolve(**KEYWORDS)


def test_yaml_keeps_a_string_that_looks_like_a_number(resolve, yaml_file):
    assert resolve(config=yaml_file("revision: 1.10")).model_config.revision == "1.10"


def test_an_empty_file_sets_nothing(resolve, yaml_file):
    assert resolve(config=yaml_file("# nothing yet\n")) == resolve()


def test_the_file_may_be_a_pipe(resolve):
    reader, writer = os.pipe()
    os.write(writer, b"seed: 7\n")
    os.close(writer)
    assert resolve(config=f"/dev/fd/{reader}").model_config.seed == 7
    os.close(reader)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nmax-modle-len: 9", r":2: unknown option 'max-modle-len'; did you mean 'max-model-len'"),
        ("\nblock-size: many", r":2: block_size must be an integer"),
        ("\nblock-size: 0", r":2: block_size must be at least 1"),
        ("max-model-len: 8.000", r":1: max_model_len must be an integer"),
        ("cc:\n  pass_config:\n    fuse_silu: true", r":3: unknown pass_config key .* 'fuse_silu_mul'"),
        ("\ncc: '{\"mod\": 3}'", r":2: unknown compilation_config key 'mod'"),
        ("seed: 1\nseed: 2", r":2: seed is set twice"),
        ("block-size: 8\nblock_size: 16", r":1 and .*:2"),
        ("seed: 1\nblock-size:\xa08", r":2: a no-break space"),
        ("cc:\n\tmode: 3", r":2: not valid YAML: a tab"),
        ("seed: 1\ncc: [1, 2\n", r":3: not valid YAML"),
        ("# flags\n--seed 1", r":2: expected lines of the form"),
        ("seed: 1\n---\nseed: 2", r": holds 2 YAML documents"),
        ("seed: !!python/name:os.sep", r":1: the YAML tag"),
        ("seed: 1\n# café\n".encode("cp1252"), r":2: this is not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_line(yaml_file, content, message):
    with pytest.raises(ValueError, match=r"engine\.yaml" + message):
        EngineArgs(config=yaml_file(content))


def test_flag_beats_file_beats_level(from_flags, yaml_file):
    path = yaml_file(
        "seed: 1\nblock-size: 8\nmax-model-len: 32\ncc.pass_config.fuse_silu_mul: false\ncc.mode: 0"
    )
    config = from_flags("--seed", "2", "--max-model-len", "auto", "-cc", '{"mode": 3}', "--config", path)
    assert (config.model_config.seed, config.cache_config.block_size) == (2, 8)
    assert config.model_config.max_model_len == 384
    assert config.compilation_config.mode is CompilationMode.VLLM_COMPILE
    passes = config.compilation_config.pass_config
    assert (passes.fuse_silu_mul, passes.fuse_add_rms_norm) == (False, True)


@pytest.mark.parametrize("flags", ["-O3", "-O 3", "-O=3", "--optimization-level 3", "--optimization_level=3"])
def test_level_spellings(resolve, from_flags, flags):
    assert from_flags(*flags.split()) == resolve(optimization_level=3)


@pytest.mark.parametrize(
    "flags",
    [
        "-cc.mode=2",
        "-cc.mode dynamo_trace_once",
        '-cc {"mode":2}',
        '-cc={"mode":"DYNAMO_TRACE_ONCE"}',
        "-cc 2",
    ],
)
def test_mode_spellings(resolve, from_flags, flags):
    config = from_flags(*flags.split())
    assert config == resolve(compilation_config=2)
    assert (config.compilation_config.mode, config.optimization_level) == (
        CompilationMode.DYNAMO_TRACE_ONCE,
        2,
    )


@pytest.mark.parametrize("step", [1, -1])
def test_an_explicit_pass_beats_the_level_in_either_order(from_flags, step):
    passes = from_flags(
        *["-O2", "-cc.pass_config.fuse_silu_mul=false"][::step]
    ).compilation_config.pass_config
    assert (passes.fuse_silu_mul, passes.fuse_add_rms_norm) == (False, True)


@pytest.mark.parametrize("step", [1, -1])
def test_dotted_keys_merge_into_json_in_either_order(from_flags, step):
    whole = {"backend": "inductor", "custom_ops": ["all"], "pass_config": {"fuse_gelu_mul": False}}
    flags = [
        f"-cc={json.dumps(whole)}",
        "-cc.backend=eager",
        "-cc.custom_ops+=-rms_norm,-gelu_and_mul",
        "-cc.pass_config.fuse_silu_mul=false",
    ]
    compilation = from_flags(*flags[::step]).compilation_config
    assert compilation.backend == "eager"
    assert compilation.enabled_custom_ops() == {"silu_and_mul", "rotary_embedding"}
    assert (compilation.pass_config.fuse_gelu_mul, compilation.pass_config.fuse_silu_mul) == (False, False)


def test_a_dotted_inductor_option_keeps_its_dots(from_flags):
    config = from_flags("-cc.inductor_compile_config.cpp.threads=1")
    assert config.compilation_config.inductor_compile_config == {"cpp.threads": 1}


@pytest.mark.parametrize(("text", "value"), [("8k", 8000), ("8K", 8192), ("25.6k", 25600), ("1G", 1 << 30)])
def test_size_suffixes(from_flags, text, value):
    assert from_flags("--kv-cache-memory-bytes", text).cache_config.kv_cache_memory_bytes == value


def test_the_ways_that_vllm_scripts_pass_arguments_on(resolve, tiny_llama):
    expected = resolve(**KEYWORDS)
    args = EngineArgs(tiny_llama, device="cpu", **KEYWORDS)
    assert EngineArgs(**dataclasses.asdict(args)).create_engine_config() == expected
    assert EngineArgs(**vars(args)).create_engine_config() == expected
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model=tiny_llama, device="cpu")
    assert EngineArgs(**vars(parser.parse_args(FLAGS.split()))).create_engine_config() == expected
    args.seed = 3
    assert args.create_engine_config().model_config.seed == 3


def test_a_whole_sub_config_can_be_given(resolve):
    assert resolve(attention_config={"backend": "reference"}) == resolve(attention_backend="reference")


@pytest.mark.parametrize("options", [{}, KEYWORDS, {"optimization_level": 0}])
def test_a_resolved_config_resolves_to_itself(resolve, options):
    config = resolve(**options)
    assert EngineArgs(**config.to_dict()).create_engine_config() == config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_length": 9}, "did you mean 'max_model_len'"),
        ({"cpu_offload_gb": 4}, "cpu_offload_gb is an option of vLLM that this engine does not have"),
        ({"compilation_config": {"use_inductor_graph_partition": True}}, "is an option of vLLM"),
        ({"compilation_config": {"level": 3}}, "use optimization_level"),
        ({"compilation_config": {"enforce_eager": True}}, "an option of its own"),
        ({"cudagraph_mode": "FULL"}, "belongs in compilation_config"),
        ({"enable_log_requests": True}, "is an option of `compiled-llm serve`"),
        ({"pipeline_layer_partition": [1, 2]}, "has 2 stages, but pipeline_parallel_size is 1"),
        ({"dtype": "int8"}, "one of auto, float32, float16, bfloat16"),
        ({"max_num_seqs": True}, "max_num_seqs must be an integer"),
        ({"max_num_seqs": 1.5}, "max_num_seqs must be an integer"),
        ({"max_num_seqs": 0}, "max_num_seqs must be at least 1"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization must be from 0 to 1"),
        ({"gpu_memory_utilization": float("nan")}, "gpu_memory_utilization must be a number"),
        ({"optimization_level": 4}, "optimization_level must be from 0 to 3"),
        ({"max_model_len": 385}, "at most 384, the model's limit"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, r"at least max_model_len \(384\)"),
        ({"compilation_config": '{"mode": 3,}'}, "not valid JSON at character"),
        ({"compilation_config": {"backend": "aot_eager"}}, "inductor or eager in mode 3"),
        ({"compilation_config": {"custom_ops": ["all", "none"]}}, "both all and none"),
        ({"compilation_config": {"custom_ops": ["+rms_norm", "-rms_norm"]}}, "enables and disables rms_norm"),
        ({"compilation_config": {"custom_ops": ["rms_norm"]}}, r"\+name and -name"),
        ({"compilation_config": {"splitting_ops": ["attention"]}}, "such as compiled_llm::paged_attention"),
        ({"compilation_config": {"splitting_ops": ["vllm::mamba_mixer"]}}, "has no counterpart"),
        ({"cudagraph_capture_sizes": []}, "set cudagraph_mode to NONE"),
        ({"cudagraph_capture_sizes": [2, -1]}, "cudagraph_capture_sizes must be at least 1; got -1"),
        ({"cudagraph_capture_sizes": [4096]}, r"at most max_num_batched_tokens \(2048\)"),
        ({"cudagraph_capture_sizes": [1, 4], "max_cudagraph_capture_size": 8}, "set only one of them"),
        ({"cudagraph_capture_sizes": [1], "cc": {"cudagraph_capture_sizes": [2]}}, "is set twice"),
        ({"compilation_config": {"compile_sizes": [17]}}, "padded to 18"),
        ({"compilation_config": {"compile_sizes": [4096]}}, "at most max_num_batched_tokens"),
        ({"config": "missing.yaml"}, "cannot read missing.yaml"),
    ],
)
def test_bad_options(resolve, options, message):
    with pytest.raises(ValueError, match=message):
        resolve(**options)


def test_no_model():
    with pytest.raises(ValueError, match="no model is given"):
        EngineArgs(device="cpu").create_engine_config()


def test_the_token_is_masked(resolve, tiny_llama):
    config = resolve(hf_token="hunter2")
    assert config.model_config.hf_token == "hunter2"
    with pytest.raises(ValueError, match="hf_token must be a string") as error:
        EngineArgs(hf_token=["hunter2"])
    shown = [config, config.runner_config(), config.to_dict(), EngineArgs(hf_token="hunter2"), error.value]
    assert "hunter2" not in repr(shown)


def test_async_args_take_the_front_end_options():
    assert AsyncEngineArgs(enable_log_requests=True).build(FrontendConfig).enable_log_requests


@pytest.mark.parametrize("options", [{}, {"enforce_eager": True}, {"attention_backend": "reference"}])
def test_eager_fallback_keeps_the_other_arguments(resolve, tiny_llama, options):
    args = EngineArgs(tiny_llama, device="cpu", seed=4, **options)
    assert args.eager_fallback().create_engine_config() == resolve(seed=4, optimization_level=0, **options)
    assert args.create_engine_config().optimization_level == 2


@pytest.mark.parametrize(
    "options",
    [
        {"optimization_level": 2},
        {"compilation_config": 1},
        {"kernel_backend": "cpu"},
        {"attention_backend": "cpu"},
        {"compilation_config": {"custom_ops": ["+rms_norm"]}},
    ],
)
def test_no_eager_fallback_from_an_explicit_choice(options, yaml_file):
    assert EngineArgs("model", **options).eager_fallback() is None
    assert EngineArgs("model", config=yaml_file(json.dumps(options))).eager_fallback() is None
