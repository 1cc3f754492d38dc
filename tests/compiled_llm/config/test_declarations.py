import argparse
import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import torch

from compilation.config import CompilationConfig, CUDAGraphMode, PassConfig, code_shaping_values
from compilation.options import config, option
from compiled_llm.config import docs
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.schema import Schema, leaves
from compiled_llm.config.server import FrontendConfig
from compiled_llm.config.vllm_options import UNSUPPORTED
from model_executor.config import CacheConfig, ModelConfig, RunnerConfig


def all_fields(config_class):
    for field in dataclasses.fields(config_class):
        yield field
        if dataclasses.is_dataclass(field.type):
            yield from all_fields(field.type)


@pytest.mark.parametrize("root", [EngineConfig, RunnerConfig, FrontendConfig])
def test_every_field_is_inside_or_outside_the_cache_key(root):
    assert [f.name for f in all_fields(root) if not isinstance(f.metadata.get("shapes_code"), bool)] == []


def test_an_option_is_in_the_cache_key_unless_it_says_otherwise():
    @config
    class New:
        unmarked: int = option(1, "Help.")
        marked: int = option(2, "Help.", shapes_code=False)

    assert code_shaping_values(New()) == {"unmarked": 1}


def test_names_are_unique_have_help_and_are_not_listed_as_unsupported():
    fields = [field for _, field in leaves(EngineConfig)]
    assert len({field.name for field in fields}) == len(fields)
    assert all(field.metadata["help"] for field in fields)
    assert not UNSUPPORTED & {field.name for field in fields}


@pytest.mark.parametrize(
    ("options", "same_key"),
    [
        ({"dtype": "float32"}, False),
        ({"block_size": 32}, False),
        ({"max_model_len": 64}, False),
        ({"max_num_batched_tokens": 400}, False),
        ({"max_num_seqs": 4}, True),
        ({"kernel_backend": "reference"}, False),
        ({"compilation_config": {"pass_config": {"fuse_silu_mul": False}}}, False),
        ({"compilation_config": {"compile_sizes": [1]}}, False),
        ({"compilation_config": {"inductor_compile_config": {"cpp.threads": 1}}}, False),
        ({"seed": 5, "hf_token": "secret", "download_dir": "elsewhere", "load_format": "dummy"}, True),
        ({"num_gpu_blocks_override": 9, "enable_prefix_caching": False}, True),
        ({"compilation_config": {"cudagraph_mode": "NONE", "cache_dir": "elsewhere"}}, True),
    ],
)
def test_cache_key_values(resolve, options, same_key):
    def key(**options):
        return json.dumps(code_shaping_values(resolve(**options).runner_config()))

    assert (key(**options) == key()) is same_key


def test_a_new_option_takes_one_declaration(yaml_file):
    @config
    class Extra:
        """More."""

        queue_limit: int = option(10, "Longest queue.", shapes_code=False, minimum=1)

    class Args(EngineArgs):
        extra_configs = (Extra,)

    parser = Args.add_cli_args(argparse.ArgumentParser())
    by_flag = Args.from_cli_args(parser.parse_args(["--queue-limit", "2k"]))
    by_file = Args(config=yaml_file("queue-limit: 2000"))
    assert by_flag.build(Extra) == by_file.build(Extra) == Args(queue_limit=2000).build(Extra) == Extra(2000)
    assert "Longest queue. Default: 10." in parser.format_help()
    with pytest.raises(ValueError, match="queue_limit must be at least 1"):
        Args(queue_limit=0)


def test_an_extra_config_cannot_shadow_an_option():
    @config
    class Clash:
        seed: int = option(1, "Another seed.", shapes_code=False)

    with pytest.raises(ValueError, match="Clash declares seed"):
        Schema([Clash])


def test_configs_are_frozen_picklable_and_own_their_lists(resolve):
    sizes = [1, 2]
    compilation = CompilationConfig(cudagraph_capture_sizes=sizes)
    sizes.append(3)
    assert compilation.cudagraph_capture_sizes == [1, 2]
    resolved = resolve(compilation_config=compilation)
    assert pickle.loads(pickle.dumps(resolved)) == resolved
    with pytest.raises(dataclasses.FrozenInstanceError):
        resolved.cache_config.block_size = 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CompilationConfig(cudagraph_mod="FULL"), "did you mean 'cudagraph_mode'"),
        (lambda: CompilationConfig(level=3), "unknown CompilationConfig option 'level'"),
        (lambda: CompilationConfig(mode=True), "mode must be one of NONE"),
        (lambda: CompilationConfig(cudagraph_capture_sizes=[]), "needs at least one size"),
        (lambda: PassConfig(fuse_silu_mul="maybe"), "must be true or false"),
        (lambda: CacheConfig(block_size=0), "block_size must be at least 1"),
        (lambda: CacheConfig(gpu_memory_utilization=0), "above 0 and at most 1"),
    ],
)
def test_a_config_built_directly_is_checked(make, message):
    with pytest.raises(ValueError, match=message) as error:
        make()
    assert "\n" not in str(error.value)


def test_other_spellings():
    assert ModelConfig("m", dtype="half").dtype == "float16"
    assert ModelConfig("m", dtype=torch.bfloat16).dtype == "bfloat16"
    assert PassConfig(enable_qk_norm_rope_fusion=True).fuse_qk_norm_rope_kvcache
    vllm_ops = [
        "vllm::unified_attention",
        "vllm::unified_attention_with_output",
        "vllm::unified_kv_cache_update",
    ]
    assert CompilationConfig(splitting_ops=vllm_ops).splitting_ops == [
        "compiled_llm::paged_attention",
        "compiled_llm::write_kv_cache",
    ]


def test_graph_mode_by_kind_of_step():
    assert {mode.name: (mode.decode_mode.name, mode.mixed_mode.name) for mode in CUDAGraphMode} == {
        "NONE": ("NONE", "NONE"),
        "PIECEWISE": ("PIECEWISE", "PIECEWISE"),
        "FULL": ("FULL", "FULL"),
        "FULL_DECODE_ONLY": ("FULL", "NONE"),
        "FULL_AND_PIECEWISE": ("FULL", "PIECEWISE"),
    }


def test_the_docs_are_current():
    page = (Path(__file__).parents[3] / "docs/configuration.md").read_text(encoding="utf-8")
    assert page == docs.updated(page), "run: python -m compiled_llm.config.docs docs/configuration.md"
