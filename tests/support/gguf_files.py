"""GGUF copies of tiny checkpoints, which the gguf package writes and decodes."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import CHAT_TEMPLATE, edited_copy

# The K types take inputs in blocks of 256.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
# Where a block has its float16 factors, for the types that the package cannot round to.
_FACTORS = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
}
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE}


def encoded(weights, kind, seed=0):
    """The bytes of each row. Some types get random blocks, whose weights are of the size of those given."""
    code = gguf.GGMLQuantizationType[kind]
    if kind not in _FACTORS:
        return gguf.quantize(weights, code)
    random, (size, block_bytes) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[code]
    blocks = random.integers(256, size=(weights.size // size, block_bytes), dtype=np.uint8)

    def with_factors(factors):
        for place, centring in zip(_FACTORS[kind], (1, 2 ** (int(kind.strip("IQ")[0]) - 1)), strict=False):
            blocks[:, place : place + 2] = (factors * centring).astype(np.float16).view(np.uint8)
        return blocks.reshape(*weights.shape[:-1], -1)

    factors = random.uniform(0.5, 1, (len(blocks), 1))
    return with_factors(factors * weights.std() / gguf.dequantize(with_factors(factors), code).std())


def _turned(rows, heads, back=False):
    """Between Transformers' order of a head's features and llama.cpp's."""
    halves = (-1, 2) if back else (2, -1)
    return rows.reshape(heads, *halves, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def save_gguf(source, path, kind_of, edit=None, **splitting):
    """Returns the file, and a checkpoint of what it stands for. `kind_of` takes a name such as attn_q."""
    config, path = json.loads(Path(source, "config.json").read_text()), Path(path)
    architecture, layers = _ARCHITECTURES[config["model_type"]], config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **splitting)
    _describe(writer, config, json.loads(Path(source, "tokenizer.json").read_text()))
    names, decoded, stacks = gguf.get_tensor_name_map(architecture, layers), {}, {}
    for name, tensor in load_file(Path(source, "model.safetensors")).items():
        parts = name.split(".")
        expert = int(parts.pop(5)) if "experts" in parts else None
        stored = names.get_name(".".join(parts), [".weight"])
        role, weights = stored.split(".")[-2], tensor.float().numpy()
        heads = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}.get(role)
        heads = heads and config["model_type"] == "llama" and config[heads]
        kind = "F32" if weights.ndim == 1 or role == "ffn_gate_inp" else kind_of(role)
        rows = encoded(_turned(weights, heads) if heads else weights, kind, len(decoded))
        weights = gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])
        decoded[name] = torch.tensor(_turned(weights, heads, back=True) if heads else weights)
        stacks.setdefault((stored, kind), {})[expert] = rows
    for (stored, kind), rows in sorted(stacks.items()):
        rows = rows[None] if None in rows else np.stack([rows[expert] for expert in sorted(rows)])
        writer.add_tensor(stored, rows, raw_dtype=gguf.GGMLQuantizationType[kind])
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    plain = edited_copy(source, path.with_suffix(".decoded"), tensors=lambda _: decoded)
    return str(writer.format_shard_names(path)[0]), plain


def _describe(writer, config, tokenizer):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    if "num_experts_per_tok" in config:
        writer.add_expert_used_count(config["num_experts_per_tok"])
    added = {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, "ab"])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in added else gguf.TokenType.NORMAL for each in tokens] + [1]
    )
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(CHAT_TEMPLATE)
