"""The tensors of a GGUF file as the original checkpoint had them: llama.cpp's converter, undone."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from model_executor.checkpoint.base import QUANTIZED, CheckpointError, TensorHeader
from model_executor.checkpoint.gguf_model import GGUFModel

FLOAT_KINDS = ("F32", "F16", "BF16")
_PART_OF_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_MOST_MATRICES = 1 << 18


class Names(NamedTuple):
    """Ours for each of llama.cpp's. A layer's tensors follow `layers`, and an expert's number goes in {}."""

    outer: dict[str, str]
    layers: str
    inner: dict[str, str]

    def adding(self, **inner: str) -> "Names":
        return self._replace(inner=self.inner | inner)


_LLAMA = Names(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    "model.layers",
    {
        "attn_norm": "input_layernorm",
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v")},
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    },
)
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_QWEN_MOE = _LLAMA.adding(
    ffn_gate_inp="mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
)
_GEMMA = _LLAMA.adding(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_BLOOM = Names(
    {
        "token_embd": "transformer.word_embeddings",
        "token_embd_norm": "transformer.word_embeddings_layernorm",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
    },
    "transformer.h",
    {
        "attn_norm": "input_layernorm",
        "attn_qkv": "self_attention.query_key_value",
        "attn_output": "self_attention.dense",
        "ffn_norm": "post_attention_layernorm",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    },
)
_SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_QWEN35 = _QWEN_MOE.adding(
    **_HEAD_NORMS,
    **_SHARED_EXPERT,
    post_attention_norm="post_attention_layernorm",
    attn_qkv="linear_attn.in_proj_qkv",
    attn_gate="linear_attn.in_proj_z",
    ssm_alpha="linear_attn.in_proj_a",
    ssm_beta="linear_attn.in_proj_b",
    ssm_conv1d="linear_attn.conv1d",
    ssm_a="linear_attn.A_log",
    ssm_dt="linear_attn.dt_bias",
    ssm_norm="linear_attn.norm",
    ssm_out="linear_attn.out_proj",
)
_DELTA_RULE_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")
# Their norms multiply by one more than the weight, which the converter adds.
_SHIFTED_FAMILIES = ("gemma2", "gemma3_text", "nemotron", *_DELTA_RULE_FAMILIES)
# By model_type.
_NAMES = {
    **dict.fromkeys(("llama", "qwen2", "stablelm", "nemotron"), _LLAMA),
    **dict.fromkeys(("bloom", "falcon"), _BLOOM),
    "mixtral": _LLAMA.adding(
        ffn_gate_inp="block_sparse_moe.gate",
        ffn_gate_exps="block_sparse_moe.experts.{}.w1",
        ffn_down_exps="block_sparse_moe.experts.{}.w2",
        ffn_up_exps="block_sparse_moe.experts.{}.w3",
    ),
    "qwen3": _LLAMA.adding(**_HEAD_NORMS),
    "qwen2_moe": _QWEN_MOE.adding(**_SHARED_EXPERT),
    **dict.fromkeys(_DELTA_RULE_FAMILIES, _QWEN35),
    "lfm2": _LLAMA._replace(outer=_LLAMA.outer | {"token_embd_norm": "model.embedding_norm"}).adding(
        attn_norm="operator_norm",
        attn_q_norm="self_attn.q_layernorm",
        attn_k_norm="self_attn.k_layernorm",
        attn_output="self_attn.out_proj",
        ffn_norm="ffn_norm",
        ffn_gate="feed_forward.w1",
        ffn_down="feed_forward.w2",
        ffn_up="feed_forward.w3",
        **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    ),
    "mamba": Names(
        {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f", "output": "lm_head"},
        "backbone.layers",
        {
            "attn_norm": "norm",
            "ssm_conv1d": "mixer.conv1d",
            "ssm_a": "mixer.A_log",
            "ssm_d": "mixer.D",
            **{f"ssm_{part}": f"mixer.{part}_proj" for part in ("in", "x", "dt", "out")},
        },
    ),
    "qwen3_moe": _QWEN_MOE.adding(**_HEAD_NORMS),
    "phi3": _LLAMA.adding(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA.adding(**_HEAD_NORMS),
    "starcoder2": _LLAMA.adding(ffn_up="mlp.c_fc", ffn_down="mlp.c_proj"),
    "gpt_oss": _LLAMA.adding(
        attn_sinks="self_attn.sinks",
        post_attention_norm="post_attention_layernorm",
        ffn_gate_inp="mlp.router",
        ffn_gate_exps="mlp.experts.gate_up_proj",
        ffn_up_exps="mlp.experts.gate_up_proj",
        ffn_down_exps="mlp.experts.down_proj",
    ),
    "gpt2": Names(
        {
            "token_embd": "transformer.wte",
            "position_embd": "transformer.wpe",
            "output_norm": "transformer.ln_f",
            "output": "lm_head",
        },
        "transformer.h",
        {
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
    ),
}


class View(NamedTuple):
    """One of the original's tensors. The features of several `sources` take turns."""

    sources: tuple[str, ...]
    kind: str
    # Before it is transposed.
    shape: tuple[int, ...]
    # Which matrix of a stack it is.
    expert: int | None = None
    # For each of its features, the stored one.
    order: np.ndarray | None = None
    # What the converter added.
    offset: float = 0.0
    # Whether its last two dimensions are swapped.
    transposed: bool = False
    # For each stored column, the input that it belongs to.
    inputs: np.ndarray | None = None
    # Whether the converter stored -exp(x) for each x.
    is_decay: bool = False

    @property
    def header(self) -> TensorHeader:
        shape = (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape
        return TensorHeader(shape, self.kind if self.kind in FLOAT_KINDS else QUANTIZED)


def views(model: GGUFModel, config: dict[str, Any]) -> dict[str, View]:
    found: dict[str, View] = {}
    for stored in sorted(model.tensors.keys() - _PART_OF_CONFIG):  # a gate comes before its up
        for name, view in _views_of(model, config, stored):
            if first := found.get(name):
                if (first.kind, first.shape) != (view.kind, view.shape) or len(view.shape) < 2:
                    raise CheckpointError(f"{first.sources[0]} and {stored} in {model.name!r} must be alike")
                shape = (view.shape[0], 2 * view.shape[1], *view.shape[2:])
                view = view._replace(sources=(*first.sources, stored), shape=shape)
            found[name] = view
            if len(found) > _MOST_MATRICES:
                raise CheckpointError(f"{model.name!r} is damaged: it has over {_MOST_MATRICES} matrices")
    return found


def _views_of(model: GGUFModel, config: dict[str, Any], stored: str) -> Iterator[tuple[str, View]]:
    family, tensor = config["model_type"], model.tensors[stored]
    names = _NAMES[family]
    if config.get("num_ln_in_parallel_attn") == 2:
        names = names.adding(attn_norm="ln_mlp", attn_norm_2="ln_attn")
    parts = re.fullmatch(r"(?:blk\.(\d{1,9})\.)?([\w.]+?)(?:\.(weight|bias))?", stored)
    if (
        parts
        and parts[1]
        and 0 <= int(parts[1]) - _layers(config) < model.setting("nextn_predict_layers", int, 0)
    ):
        return
    if not parts or parts[2] not in (names.inner if parts[1] else names.outer):
        raise CheckpointError(
            f"{model.name!r} has the tensor {stored!r:.80}, which we do not know in a {model.architecture} "
            "model. Use the model's safetensors, with quantization int4 or int8"
        )
    layer, role, key = parts.groups()
    name = f"{names.layers}.{layer}.{names.inner[role]}" if layer else names.outer[role]
    view = View((stored,), tensor.kind, tensor.shape)
    if family == "gpt_oss" and role.endswith(("_exps", "_sinks")):
        yield name + "_bias" * (key == "bias"), view._replace(transposed=len(tensor.shape) == 3)
    elif "{}" in name and len(tensor.shape) == 3:
        for index in range(tensor.shape[0]):
            yield f"{name.format(index)}.{key}", view._replace(shape=tensor.shape[1:], expert=index)
    elif role == "ffn_gate_inp_shexp":
        yield f"{name}.{key}", view._replace(shape=(1, tensor.shape[-1]))
    else:
        order = _feature_order(config, role)
        inputs = _value_order(config).argsort() if role == "ssm_out" and _tiles_values(config) else None
        if (order is not None and len(order) != tensor.shape[0]) or (
            inputs is not None and len(inputs) != tensor.shape[-1]
        ):
            raise CheckpointError(f"{stored} in {model.name!r} does not fit the numbers of heads")
        is_filter = role in ("ssm_conv1d", "shortconv.conv") and key == "weight"
        if (is_filter or role == "ssm_a") and tensor.kind not in FLOAT_KINDS:
            raise CheckpointError(f"{stored} in {model.name!r} must be floats, but is {tensor.kind}")
        is_shifted = family in _SHIFTED_FAMILIES and role.endswith("norm") and role != "ssm_norm"
        yield (
            name if key is None or name.endswith("_bias") else f"{name}.{key}",
            view._replace(
                shape=(tensor.shape[0], 1, *tensor.shape[1:]) if is_filter else tensor.shape,
                order=order,
                offset=float(is_shifted and key == "weight"),
                transposed=family == "gpt2" and bool(layer) and len(tensor.shape) == 2,
                inputs=inputs,
                is_decay=role == "ssm_a",
            ),
        )


def _layers(config: dict[str, Any]) -> int:
    return config.get("num_hidden_layers") or config["n_layer"]


def _tiles_values(config: dict[str, Any]) -> bool:
    return config.get("linear_num_value_heads") != config.get("linear_num_key_heads")


def _value_order(config: dict[str, Any], size: int | None = None) -> np.ndarray:
    """Transformers keeps the value heads of one key head together. In llama.cpp the key heads take turns."""
    size = size or config["linear_value_head_dim"]
    features = np.arange(config["linear_num_value_heads"] * size)
    return features.reshape(-1, config["linear_num_key_heads"], size).swapaxes(0, 1).ravel()


def _feature_order(config: dict[str, Any], role: str) -> np.ndarray | None:
    family = config["model_type"]
    if family in ("llama", "mixtral") and role in ("attn_q", "attn_k"):
        # llama.cpp turns neighbouring features, and Transformers the two halves of a head.
        heads = config["num_attention_heads" if role == "attn_q" else "num_key_value_heads"]
        return np.arange(heads * (config["head_dim"] // 2) * 2).reshape(heads, -1, 2).swapaxes(1, 2).ravel()
    if _tiles_values(config):
        if role in ("attn_qkv", "ssm_conv1d"):
            before = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
            return np.concatenate([np.arange(before), before + _value_order(config)])
        if role in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            return _value_order(config, None if role == "attn_gate" else 1)
    if family in ("bloom", "falcon") and role == "attn_qkv":
        # llama.cpp has all queries, then keys, then values. Transformers keeps those of one group together.
        heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
        size = config["hidden_size"] // heads
        parts = np.split(np.arange((heads + 2 * groups) * size), [heads * size, (heads + groups) * size])
        return (
            np.hstack([part.reshape(groups, -1) for part in parts]).ravel()
            if heads % groups == 0
            else parts[0]
        )
    return None
