"""GPTQ, AWQ, FP8, MXFP4 and pickles. Transformers on the decoded weights is the oracle."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from compiled_llm.cli.main import main
from model_executor.checkpoint import CheckpointError
from tests.support import oracle
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.compressed_checkpoints import group, save_compressed
from tests.support.engines import runner_of, start
from tests.support.marks import slow
from tests.support.packed_checkpoints import awq, converted, fp8, gptq

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
PROMPTS = oracle.random_prompts([5, 23])
QWEN_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}


def modelopt(algorithm):
    return {"quantization_config": {"quant_method": "modelopt", "quant_algo": algorithm}}


def by_input(name):
    """As in a real checkpoint, where layers that read the same rows get the same order."""
    return name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_proj", "gate_proj")


FORMATS = {
    "gptq": gptq(),
    "gptq_v2": gptq(checkpoint_format="gptq_v2"),
    "gptq_symmetric_by_channel": gptq(group_size=-1, sym=True),
    "gptq_8_bits": gptq(8, 64),
    "gptq_3_bits": gptq(3),
    "gptq_2_bits": gptq(2),
    "gptq_ordered": gptq(order_by=by_input),
    "gptq_ordered_apart": gptq(order_by=str),
    "awq": awq(),
    "fp8_by_block": fp8(QWEN_FP8, "weight_scale_inv", (128, 128)),
    "fp8_by_tensor": fp8(
        {"quantization_config": {"quant_method": "fp8", "fmt": "float8_e4m3fn"}},
        "weight_scale",
        (0, 0),
        torch.squeeze,
    ),
    "modelopt_by_channel": fp8(modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "weight_scale", (1, 0), torch.flatten),
    "modelopt_by_block": fp8(
        modelopt("FP8_PB_WO"), "weight_scale", (128, 128), lambda x: x[:, None, :, None]
    ),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), num_hidden_layers=2, **SIZES)


def generate(model, **options):
    with start(model, **{"optimization_level": 0, **options}) as llm:
        return oracle.generate(llm, PROMPTS, 3)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_what_its_weights_stand_for(llama, tmp_path, name, caplog):
    model, plain = converted(llama, tmp_path, *FORMATS[name])
    oracle.assert_float32_promise(plain, generate(model))
    assert "no use" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"optimization_level": 2}, {"model_impl": "transformers"}], ids=["O2", "imported"]
)
@pytest.mark.parametrize("name", ["gptq_ordered", "awq", "fp8_by_block"])
def test_compiled_and_imported(llama, tmp_path, name, options):
    model, plain = converted(llama, tmp_path, *FORMATS[name])
    oracle.assert_float32_promise(plain, generate(model, **options))


@pytest.mark.parametrize("name", ["awq", "fp8_by_block"])
def test_experts(tmp_path, name):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    source = save_tiny(tmp_path / "source", "qwen3_moe", num_hidden_layers=1, **experts, **SIZES)
    model, plain = converted(source, tmp_path, *FORMATS[name])
    oracle.assert_float32_promise(plain, generate(model))


def test_an_activation_order_survives_sleep_and_is_refused_in_experts(llama, tmp_path):
    model, plain = converted(llama, tmp_path, *FORMATS["gptq_ordered"])
    with start(model, optimization_level=0) as llm:
        llm.sleep(2)
        llm.wake_up()
        oracle.assert_float32_promise(plain, oracle.generate(llm, PROMPTS, 3))
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
    source = save_tiny(tmp_path / "source", "qwen3_moe", num_hidden_layers=1, **experts, **SIZES)
    with pytest.raises(CheckpointError, match="activation order in its experts"):
        generate(converted(source, tmp_path / "moe", *FORMATS["gptq_ordered"])[0])


@pytest.mark.parametrize(
    "weights",
    [{"strategy": "tensor"}, {"strategy": "channel"}, {"strategy": "block", "block_structure": [32, 64]}],
    ids=lambda weights: weights["strategy"],
)
def test_fp8_from_compressed_tensors(llama, tmp_path, weights):
    model = save_compressed(llama, tmp_path, {"a": group(num_bits=8, type="float", **weights)})
    oracle.assert_float32_promise(model, generate(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "bits", "sym"),
    [
        ("auto_gptq", 4, True),
        ("auto_gptq", 3, True),
        ("auto_gptq", 4, False),
        ("auto_awq", 4, False),
        ("auto_round", 4, True),
        ("auto_round", 4, False),
        ("auto_round", 2, False),
    ],
)
def test_what_auto_round_writes(llama, tmp_path, layout, bits, sym):
    auto_round = pytest.importorskip("auto_round")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def quantize(layout):
        model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
        rounder = auto_round.AutoRound(
            model,
            AutoTokenizer.from_pretrained(llama),
            bits=bits,
            group_size=32,
            sym=sym,
            iters=0,
            disable_opt_rtn=True,
            amp=False,
            device_map="cpu",
        )
        rounder.quantize_and_save(str(tmp_path / layout), format=layout)
        return str(next((tmp_path / layout).rglob("config.json")).parent)

    model, decoded = quantize(layout), load_file(Path(quantize("fake"), "model.safetensors"))
    oracle.assert_float32_promise(
        edited_copy(llama, tmp_path / "plain", tensors=lambda _: decoded), generate(model)
    )


@pytest.mark.compiles
@pytest.mark.parametrize(
    "options", [{}, slow({"optimization_level": 2, "quantize_activations": False})], ids=["O0", "O2"]
)
def test_mxfp4_as_gpt_oss_has_it(tmp_path, options):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 3, "num_experts_per_tok": 2}
    source = save_tiny(tmp_path / "source", "gpt_oss", num_hidden_layers=1, **sizes)
    stored, decoded = (load_file(Path(source, "model.safetensors")) for _ in range(2))
    torch.manual_seed(0)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, depth, features = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(
            256, (experts, features, depth // 32, 16), dtype=torch.uint8
        )
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    declaration = {"quantization_config": {"quant_method": "mxfp4"}}
    model = edited_copy(source, tmp_path / "model", lambda config: config | declaration, lambda _: stored)
    with start(model, **{"optimization_level": 0, "quantize_activations": False, **options}) as llm:
        stacks = [each for each in runner_of(llm).model.parameters() if each.ndim == 5]
        assert {each.dtype for each in stacks} == {torch.int32, torch.uint8}
        results = oracle.generate(llm, PROMPTS, 3)
    oracle.assert_float32_promise(edited_copy(source, tmp_path / "plain", tensors=lambda _: decoded), results)


def test_fp8_while_loading_and_with_rounded_rows(llama, tmp_path):
    _, plain = converted(llama, tmp_path, *FORMATS["modelopt_by_channel"])
    for rounds, least, most in ((False, 0, 1e-4), (True, 1e-4, 3e-2)):
        results = generate(llama, quantization="fp8", quantize_activations=rounds)
        expected = [oracle.expected_logprobs(plain, each) for each in results]
        assert least <= oracle.mean_kl(expected, [each.logprobs for each in results]) < most


@pytest.mark.parametrize(
    ("name", "filename", "content"),
    [
        (
            "fp8_by_tensor",
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}},
        ),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_a_declaration_in_a_file_of_its_own(llama, tmp_path, name, filename, content):
    model, plain = converted(llama, tmp_path, {}, FORMATS[name][1])
    with pytest.raises(CheckpointError, match="is not quantized, but in the weights it is"):
        generate(model)
    Path(model, filename).write_text(json.dumps(content))
    oracle.assert_float32_promise(plain, generate(model))


def test_a_declaration_without_weights_gives_random_ones_in_its_format(llama, tmp_path):
    model = edited_copy(llama, tmp_path, lambda config: config | FORMATS["awq"][0])
    Path(model, "model.safetensors").unlink()
    with start(model, optimization_level=0, load_format="dummy", quantization="awq_marlin") as llm:
        assert runner_of(llm).model.layers[0].mlp.down_proj.matrix.scheme.scaling == "zero"
        assert oracle.generate(llm, PROMPTS, 1)[0].logprobs.isfinite().all()


def declared(method, **settings):
    return "config.json", {"quantization_config": {"quant_method": method, **settings}}


@pytest.mark.parametrize(
    ("filename", "content", "named"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "ModelOpt's NVFP4"),
        ("config.json", {"quantization": {"group_size": 64, "bits": 4}}, "MLX's 4-bit"),
        (
            "config.json",
            {key: {"group_size": 64, "bits": 8} for key in ("quantization", "quantization_config")},
            "MLX's 8-bit",
        ),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "quark"}}}, "quark"),
        ("config.json", {"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        (*declared("awq", version="gemv"), "AWQ's gemv"),
        (*declared("gptq", checkpoint_format="marlin"), "GPTQ's marlin"),
        (*declared("gptq", group_size=16), "group_size of 16"),
        (*declared("gptq", bits=5), "5-bit GPTQ"),
        (*declared("fp8", fmt="e5m2"), "e5m2"),
        (*declared("auto-round", data_type="nv_fp"), "nv_fp"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_scheme_is_refused_by_name_without_its_weights(llama, tmp_path, filename, content, named):
    config = json.loads(Path(llama, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / filename).write_text(json.dumps(config | content if filename == "config.json" else content))
    with pytest.raises(CheckpointError, match=f"{named}.*Use its unquantized model"):
        start(str(tmp_path), optimization_level=0, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        (
            "gptq_symmetric_by_channel",
            "qzeros",
            lambda x: x + 1,
            "config.json says that the weights are symmetric",
        ),
        ("gptq", "scales", lambda x: x * torch.inf, "NaN or infinity"),
        ("gptq", "qzeros", lambda x: x[0], "needs the matrices"),
        ("awq", "qweight", lambda x: x[:-1], "has the shape"),
        ("fp8_by_block", "weight", lambda x: (x.float() * torch.nan).to(x.dtype), "NaN or infinity"),
        ("fp8_by_block", "weight_scale_inv", lambda x: x[:1], "has the shape"),
    ],
)
def test_damaged_tensors_are_refused(llama, tmp_path, name, part, change, message):
    model, key = converted(llama, tmp_path, *FORMATS[name])[0], f"model.layers.0.mlp.up_proj.{part}"
    with pytest.raises(CheckpointError, match=message):
        generate(edited_copy(model, tmp_path / "damaged", tensors=lambda old: old | {key: change(old[key])}))


def test_scales_for_an_activation_function_are_refused(llama, tmp_path):
    model, scales = (
        converted(llama, tmp_path, *FORMATS["awq"])[0],
        {"model.layers.0.mlp.act.scales": torch.ones(192)},
    )
    with pytest.raises(CheckpointError, match=r"scales for an activation function .*act\.scales"):
        generate(edited_copy(model, tmp_path / "scaled", tensors=lambda old: old | scales))


def pickled(source, folder, content=None, **options):
    model = edited_copy(source, folder)
    tensors = {name: x.clone() for name, x in load_file(Path(model, "model.safetensors")).items()}
    Path(model, "model.safetensors").unlink()
    torch.save(tensors if content is None else content, Path(model, "pytorch_model.bin"), **options)
    return model, tensors


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_weights(llama, tmp_path, is_zip):
    model, _ = pickled(llama, tmp_path, _use_new_zipfile_serialization=is_zip)
    oracle.assert_float32_promise(llama, generate(model))
    assert main(["check", model, "-O0"]) == 0
    with pytest.raises(CheckpointError, match="load_format is safetensors"):
        generate(model, load_format="safetensors")


def test_pickled_shards(llama, tmp_path):
    model, tensors = pickled(llama, tmp_path)
    Path(model, "pytorch_model.bin").unlink()
    shard_of = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        torch.save({name: x for name, x in tensors.items() if shard_of[name] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    oracle.assert_float32_promise(llama, generate(model))


def test_a_pickle_runs_no_code_and_must_be_whole(llama, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(CheckpointError, match="could run code"):
        generate(pickled(llama, tmp_path / "code", {"a": MakesFolder()})[0])
    assert not (tmp_path / "ran").exists()
    with pytest.raises(CheckpointError, match="must hold a state dict"):
        generate(pickled(llama, tmp_path / "list", [torch.ones(1)])[0])
    os.truncate(Path(model := pickled(llama, tmp_path / "short")[0], "pytorch_model.bin"), 5000)
    with pytest.raises(CheckpointError, match="truncated or damaged"):
        generate(model)
