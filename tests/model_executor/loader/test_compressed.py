"""Checkpoints that come quantized: their own library writes them, and Transformers is the oracle."""

import json
from pathlib import Path

import pytest
import torch

from compiled_llm.config.engine_args import EngineArgs
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.formats.integers import Scheme
from model_executor.layers.context import Target
from model_executor.loader.weights import TensorWeights, stored_layers
from model_executor.models.registry import read_spec
from tests.support import oracle
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.compressed_checkpoints import group, save_compressed, save_compressed_experts
from tests.support.engines import start
from tests.support.marks import slow

pytest.importorskip("compressed_tensors")

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
UP = "model.layers.0.mlp.up_proj"
PER_TOKEN = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True}
MIXED = {
    "class": group(num_bits=4, group_size=64),
    "pattern": group([r"re:.*\.(down|o)_proj$"], num_bits=8, group_size=32),
    "name": group(["model.layers.1.mlp.down_proj"], num_bits=4, strategy="channel"),
}


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("wide"), num_hidden_layers=2, **WIDE)


@pytest.fixture(scope="module")
def w4a16(wide_llama, tmp_path_factory):
    return save_compressed(wide_llama, tmp_path_factory.mktemp("w4a16"), {"W4A16": ["Linear"]})


def layers_of(model):
    config = EngineArgs(model=model).create_engine_config().runner_config()
    return stored_layers(Checkpoint(model), config, read_spec(Checkpoint(model)))


def generate(model, max_tokens=4, **options):
    with start(model, **{"optimization_level": 0, **options}) as llm:
        return oracle.generate(llm, oracle.random_prompts([5, 23]), max_tokens)


@pytest.mark.parametrize(
    ("odd_sizes", "groups", "options"),
    [
        pytest.param(False, {"W4A16": ["Linear"]}, {}, id="W4A16"),
        pytest.param(False, {"W8A16": ["Linear"]}, {"ignore": []}, id="W8A16_with_head"),
        pytest.param(False, {"W4A16_ASYM": ["Linear"]}, {}, id="W4A16_ASYM"),
        pytest.param(
            True, {"a": group(num_bits=8, strategy="channel", symmetric=False)}, {}, id="8_bits_asymmetric"
        ),
        pytest.param(
            False,
            {
                "a": group([r"re:.*\.(v|up)_proj$"], num_bits=4, group_size=32),
                "b": group([r"re:.*\.q_proj$"], num_bits=8, group_size=64),
            },
            {},
            id="merged_layers_differ",
        ),
        pytest.param(False, MIXED, {"ignore": ["lm_head", r"re:model\.layers\.0\.self_attn"]}, id="mixed"),
        pytest.param(True, {"a": group(num_bits=4, strategy="channel")}, {}, id="4_bits_by_channel"),
        pytest.param(True, {"a": group(num_bits=8, strategy="tensor")}, {}, id="8_bits_by_tensor"),
        pytest.param(
            True,
            {"a": group(num_bits=4, strategy="channel")},
            {"stored_as": "naive-quantized"},
            id="unpacked",
        ),
    ],
)
def test_quantized_weights_give_what_transformers_gives(
    tiny_llama, wide_llama, tmp_path, odd_sizes, groups, options
):
    model = save_compressed(tiny_llama if odd_sizes else wide_llama, tmp_path, groups, **options)
    oracle.assert_float32_promise(model, generate(model))


@pytest.mark.compiles
@pytest.mark.parametrize("groups", [{"W4A16": ["Linear"]}, {"a": group(num_bits=8, strategy="channel")}])
def test_quantized_experts_give_what_their_weights_stand_for(tmp_path, groups):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    source = save_tiny(tmp_path / "source", "qwen3_moe", num_hidden_layers=2, **experts, **WIDE)
    model, plain = save_compressed_experts(source, tmp_path, groups)
    for options in ({}, {"optimization_level": 2, "enforce_eager": True}):
        oracle.assert_float32_promise(plain, generate(model, **options))


def test_scales_beside_uncompressed_weights_are_refused(tiny_llama, tmp_path):
    model = save_compressed(tiny_llama, tmp_path / "w8a8", {"W8A8": ["Linear"]})
    name = f"{UP}.weight"
    model = edited_copy(model, tmp_path / "floats", tensors=lambda old: old | {name: old[name].float()})
    with pytest.raises(CheckpointError, match="save the model compressed"):
        generate(model)


@pytest.mark.parametrize("options", [{}, slow({"optimization_level": 2})], ids=["O0", "O2"])
def test_w8a8_is_no_further_from_its_exact_weights_than_transformers_is(tiny_llama, tmp_path, options):
    """We round activations by blocks, and Transformers by whole rows, so the two differ in their errors."""
    model = save_compressed(tiny_llama, tmp_path / "w8a8", {"W8A8": ["Linear"]})
    exact = save_compressed(tiny_llama, tmp_path / "w8a16", {"a": group(num_bits=8, strategy="channel")})
    assert layers_of(model).format_of("layers.0.mlp.up_proj") == Scheme(8, 0, "float32", True)
    # The two errors are independent, so it takes many positions to compare them.
    results = generate(model, max_tokens=100, quantize_activations=True, **options)
    theirs, expected = ([oracle.expected_logprobs(name, each) for each in results] for name in (model, exact))
    assert (
        0 < oracle.mean_kl(expected, [each.logprobs for each in results]) <= oracle.mean_kl(expected, theirs)
    )


@pytest.mark.slow
def test_the_compiled_engine_gives_what_transformers_gives(w4a16):
    oracle.assert_float32_promise(w4a16, generate(w4a16, optimization_level=2))


def test_codes_and_scales_go_by_the_name_of_their_weight(wide_llama, w4a16, tmp_path):
    def narrow(tensors):
        return {name: x.bfloat16() if name.endswith(".weight") else x for name, x in tensors.items()}

    weights = TensorWeights(Checkpoint(edited_copy(w4a16, tmp_path, tensors=narrow)), layers_of(w4a16))
    assert set(weights.names) == set(TensorWeights(Checkpoint(wide_llama)).names)
    assert weights.dtype == torch.bfloat16
    matrix = weights.get(f"{UP}.weight", Target("up_proj.weight", (256, 128), print))
    assert (matrix.shape, matrix.scales.shape, matrix.group) == ((256, 128), (256, 1), 128)
    assert torch.equal(matrix.dequantized(), matrix.codes * matrix.scales)
    assert layers_of(wide_llama) is None


@pytest.mark.parametrize(
    ("part", "values", "message"),
    [
        ("_zero_point", torch.ones(256, 1, dtype=torch.int8), "zero_point .* is not zero"),
        ("_g_idx", torch.arange(128) % 2, "g_idx .* does not put 128 inputs in each group"),
        ("_scale", torch.full((256, 1), torch.nan), "scale of .*up_proj.weight holds NaN"),
        ("", torch.zeros(256, 128), "stored twice"),
    ],
)
def test_a_tensor_that_contradicts_the_codes_is_refused(w4a16, tmp_path, part, values, message):
    with pytest.raises(CheckpointError, match=message):
        generate(edited_copy(w4a16, tmp_path, tensors=lambda old: old | {f"{UP}.weight{part}": values}))


def test_zero_points_and_an_order_that_change_nothing_are_accepted(w4a16, tmp_path):
    idle = {f"{UP}.weight_zero_point": torch.zeros(256, 1), f"{UP}.weight_g_idx": torch.full((128,), -1)}
    oracle.assert_float32_promise(w4a16, generate(edited_copy(w4a16, tmp_path, tensors=lambda x: x | idle)))


def changed_group(weights=(), **entries):
    return {"config_groups": {"a": group(**{"num_bits": 8, "group_size": 128, **dict(weights)}) | entries}}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        *(({"quant_method": method}, method) for method in ("bitsandbytes", "hqq", "quark")),
        (changed_group({"type": "float", "num_bits": 4}), "fp4 weights"),
        (changed_group({"num_bits": 3}), "int3 weights"),
        (changed_group({"strategy": "block"}), "scales by block"),
        (changed_group({"group_size": 48}), "group_size of 48"),
        (changed_group({"num_bits": 4}, input_activations=PER_TOKEN), "W4A8"),
        (changed_group(output_activations=PER_TOKEN), "output activations"),
        (changed_group(format="marlin-24"), "marlin-24"),
        (changed_group(targets=["Linear", "Embedding"]), "quantized embedding"),
        (changed_group(targets=["re:("]), "regular expression"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        ({"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
        ({"config_groups": {"a": 3}}, "must be an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_scheme_is_refused_by_name_before_any_weight_is_read(w4a16, tmp_path, changes, named):
    config = json.loads(Path(w4a16, "config.json").read_text())
    config["quantization_config"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=named):
        start(str(tmp_path), optimization_level=0, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ignore": []}, "lm_head.weight is quantized, but in the weights it is not"),
        ({"ignore": ["lm_head", "re:.*down_proj"]}, "is not quantized, but in the weights it is"),
        (changed_group({"num_bits": 4, "group_size": 96}), "weight_scale .* has the shape"),
        (changed_group({"num_bits": 8}), "weight_packed .* has the shape"),
    ],
)
def test_a_config_that_contradicts_the_weights_is_an_error(w4a16, tmp_path, changes, message):
    def edit(config):
        return config | {"quantization_config": config["quantization_config"] | changes}

    with pytest.raises(CheckpointError, match=message):
        generate(edited_copy(w4a16, tmp_path, config=edit))


def test_a_group_that_does_not_divide_the_layer_ends_short(wide_llama, tmp_path):
    """The library writes no such file, so this one repeats each row's one scale for groups of 96."""
    model = save_compressed(wide_llama, tmp_path / "rows", {"a": group(num_bits=4, strategy="channel")})

    def regroup(config):
        config["quantization_config"] |= changed_group({"num_bits": 4, "group_size": 96})
        return config

    def repeat(tensors):
        for name in [name for name in tensors if name.endswith("_scale")]:
            tensors[name] = tensors[name].repeat(1, 3 if "down_proj" in name else 2)
        return tensors

    oracle.assert_float32_promise(model, generate(edited_copy(model, tmp_path / "groups", regroup, repeat)))
