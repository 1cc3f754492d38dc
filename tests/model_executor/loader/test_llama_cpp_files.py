"""Files that llama.cpp itself writes. PEERS_DIR names a folder from compiled_llm.bench.peers."""

import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from compiled_llm.tokenizer import Tokenizer
from tests.support import llama_cpp_converter, oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import start

PEERS = Path(os.environ.get("PEERS_DIR", ""))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PEERS.name, reason="PEERS_DIR is not set")]

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 16,
    "vocab_size": 258,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 96}
LONG = {"rope_type": "longrope", "long_factor": [3.0] * 8, "short_factor": [1.0, 1.5] * 4}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 8}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "mtp_num_hidden_layers": 1,
    "head_dim": 32,
}
MODELS = {
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
    "mamba": ("mamba", {"vocab_size": 264, "intermediate_size": 128}),
    "qwen35": ("qwen3_5_text", DELTA_RULE),
    "qwen35_q8_0": ("qwen3_5_text", DELTA_RULE),
    "qwen35_moe": ("qwen3_5_moe_text", DELTA_RULE | EXPERTS | {"shared_expert_intermediate_size": 48}),
    "llama": ("llama", {"head_dim": 32, "attention_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "llama3_short": (
        "llama",
        {"head_dim": 64, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 48}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 384}),
    "phi3_long": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 96}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    "gpt2": ("gpt2", {"n_ctx": 384}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 8}),
    "starcoder2": ("starcoder2", {}),
    "stablelm": ("stablelm", {"use_qkv_bias": True}),
    "nemotron": ("nemotron", {}),
    "bloom": ("bloom", {"num_key_value_heads": 4}),
    "falcon": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "head_dim": None}),
}


def as_q8_0(tensor):
    """So that the converter has nothing left to round."""
    kind = gguf.GGMLQuantizationType.Q8_0
    return (
        torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))
        if tensor.ndim == 2
        else tensor
    )


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    for name, (model_type, settings) in MODELS.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "tests.support.checkpoints.TINY",
                {"num_key_value_heads": 2, "max_position_embeddings": 384, "pad_token_id": None},
            )
            values = {key: value for key, value in (SIZES | settings).items() if value is not None}
            save_tiny(folder / name, model_type, torch.float32, **values)
        tensors = load_file(path := folder / name / "model.safetensors")
        if "mtp_num_hidden_layers" in settings:
            tensors["mtp.fc.weight"] = torch.ones(64, 128)
        if name.endswith("q8_0"):
            tensors = {key: as_q8_0(tensor) for key, tensor in tensors.items()}
        save_file(tensors, path, {"format": "pt"})
    command = [sys.executable, llama_cpp_converter.__file__, PEERS / "llama.cpp"]
    subprocess.run([*command, *(folder / name for name in MODELS)], check=True)
    return folder


@pytest.mark.compiles
@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_is_the_model_that_was_converted(converted, name):
    options = {"quantize_activations": False, "skip_tokenizer_init": True}
    with start(str(converted / f"{name}.gguf"), optimization_level=0, **options) as llm:
        results = oracle.generate(llm, oracle.random_prompts([40], 250), 2)
    oracle.assert_float32_promise(str(converted / name), results)


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "phi-3",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "gpt-2",
        "starcoder",
        "refact",
        "mpt",
        "falcon",
        "command-r",
        "deepseek-coder",
    ],
)
def test_ids_are_those_that_llama_cpp_recorded_from_the_original(name):
    from compiled_llm.gguf_tokenizer import gguf_tokenizer
    from model_executor.checkpoint import Checkpoint

    path = PEERS / f"llama.cpp/models/ggml-vocab-{name}.gguf"
    tokenizer, _ = gguf_tokenizer(Checkpoint(str(path)).gguf())
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, ids in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        expected = list(map(int, ids.split()))
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # The original composes such a text, and the record does not.
        # SentencePiece adds a space even to a text that begins with one. AutoTokenizer does not.
        text = f" {text}" if name == "llama-spm" and text.startswith(" ") else text
        assert tokenizer.encode(text, add_special_tokens=False).ids == expected, text


@pytest.mark.compiles
def test_a_real_model_in_q4_k_m():
    from transformers import AutoModelForCausalLM

    from compiled_llm.bench import peers
    from model_executor.checkpoint import Checkpoint

    original = "HuggingFaceTB/SmolLM2-135M-Instruct"
    checkpoint = Checkpoint(original)
    checkpoint.file("model.safetensors")
    path = peers.gguf_file(PEERS, checkpoint, "Q4_K_M")
    ours, theirs = Tokenizer(str(path)), Tokenizer(original)
    text = Path(gguf.__file__).with_name("vocab.py").read_text() + "<|im_end|> 12345 naïve 中文 🙂  \n\n\t x"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.transformers_tokenizer.chat_template == theirs.transformers_tokenizer.chat_template
    with start(str(path), enforce_eager=True, quantize_activations=False) as llm:
        (result,) = oracle.generate(llm, [ours.encode(text)[:60]], 4)
    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    expected = model(torch.tensor([result.prompt + result.tokens[:-1]])).logits[0, -4:].log_softmax(-1)
    torch.testing.assert_close(result.logprobs, expected, rtol=0, atol=oracle.LOGPROB_TOLERANCE)
