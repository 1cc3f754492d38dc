"""The config.json and generation_config.json that a GGUF file's metadata stands for."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import TokenType

from model_executor.checkpoint.base import CheckpointError
from model_executor.checkpoint.gguf_header import Strings
from model_executor.checkpoint.gguf_model import GGUFModel

Json = dict[str, Any]

_LONGEST_CONTEXT = 1 << 24
# A file names one end token, and llama.cpp knows the others by their text.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>")
_OWN_END_TOKENS = {
    "phi3": ("<|end|>",),
    "gpt-oss": ("<|return|>", "<|call|>"),
    **dict.fromkeys(("gemma2", "gemma3"), ("<eos>",)),
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def model_config(model: GGUFModel) -> Json:
    if (kind := model.value("general.type", str, "model")) != "model":
        raise CheckpointError(f"{model.name!r} holds no language model, but one of the type {kind!r:.40}")
    if model.architecture not in _ARCHITECTURES:
        raise CheckpointError(
            f"{model.name!r} has the GGUF architecture {model.architecture!r:.60}; these are read: "
            f"{', '.join(sorted(_ARCHITECTURES))}. Use the model's safetensors, with quantization int4"
        )
    if not model.setting("attention.causal", bool, True):
        raise CheckpointError(
            f"{model.name!r} is an encoder, which is not read from GGUF; use its safetensors"
        )
    if _has(model, "ffn_down.0.weight"):
        raise CheckpointError(
            f"{model.name!r} stores each expert by itself, as llama.cpp no longer does; use a newer file"
        )
    config = _stack(model)
    if model.architecture != "mamba":
        config |= _attention_and_mlp(model, config)
    return _ARCHITECTURES[model.architecture](model, config)


def generation_config(model: GGUFModel) -> Json:
    ends = {model.value(f"tokenizer.ggml.{key}_token_id", int, None) for key in ("eos", "eot", "eom")}
    if (tokens := model.value("tokenizer.ggml.tokens", Strings, None)) is not None:
        kinds = model.value("tokenizer.ggml.token_type", np.ndarray, np.zeros(0))[: len(tokens)]
        texts = (*_END_TOKENS, *_OWN_END_TOKENS.get(model.architecture, ()))
        added = np.flatnonzero(np.isin(kinds, (TokenType.CONTROL, TokenType.USER_DEFINED))).tolist()
        ends |= {index for index in added if tokens[index] in texts}
    sampling = {name: model.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return {
        "eos_token_id": sorted(end for end in ends if end is not None),
        **{name: _decimal(value) for name, value in sampling.items() if isinstance(value, int | float)},
    }


def _decimal(value: float) -> float:
    """As it was written before float32 rounded it."""
    return float(str(np.float32(value))) if type(value) is float else value


def _number(model: GGUFModel, key: str, *default: Any) -> Any:
    return _decimal(model.setting(key, float, *default))


def _require(model: GGUFModel, key: str, value: int, least: int, most: int) -> int:
    if not least <= value <= most:
        raise CheckpointError(f"{model.name!r} is damaged: its {key} of {value} does not fit its tensors")
    return value


def _stack(model: GGUFModel) -> Json:
    """No size is taken on trust, since memory is set aside by them."""
    vocabulary, hidden = _matrix(model, "token_embd")
    blocks = len({name.split(".")[1] for name in model.tensors if name.startswith("blk.")})
    _require(model, "block_count", model.setting("block_count"), blocks, blocks)
    # The last blocks may be for predicting further tokens.
    extra = _require(
        model, "nextn_predict_layers", model.setting("nextn_predict_layers", int, 0), 0, blocks - 1
    )
    return {
        "vocab_size": vocabulary,
        "hidden_size": _require(model, "embedding_length", model.setting("embedding_length"), hidden, hidden),
        "num_hidden_layers": blocks - extra,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "bos_token_id": model.value("tokenizer.ggml.bos_token_id", int, None),
        "eos_token_id": model.value("tokenizer.ggml.eos_token_id", int, None),
        "pad_token_id": None,
    }


def _attention_and_mlp(model: GGUFModel, config: Json) -> Json:
    queries = _in_any_layer(model, config, "attn_output")[1]
    heads = _require(model, "head_count", model.setting("attention.head_count"), 1, queries)
    kv_heads = model.metadata.get(f"{model.architecture}.attention.head_count_kv")
    # A hybrid has a count for each layer, which is 0 where that does not attend.
    if isinstance(kv_heads, np.ndarray) and kv_heads.dtype.kind in "iu":
        kv_heads = int(kv_heads.max(initial=0))
    else:
        kv_heads = model.setting("attention.head_count_kv", int, heads)
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": _require(model, "head_count_kv", kv_heads, 1, heads),
        "head_dim": queries // heads,
        "intermediate_size": _matrix(model, "blk.0.ffn_down", "blk.0.ffn_down_exps")[1],
        "max_position_embeddings": _require(
            model, "context_length", model.setting("context_length"), 1, _LONGEST_CONTEXT
        ),
    }


def _matrix(model: GGUFModel, *layers: str) -> tuple[int, ...]:
    """The outputs and inputs of the first that is there."""
    name = next((each for each in layers if f"{each}.weight" in model.tensors), layers[0]) + ".weight"
    if len(shape := model.tensor(name).shape) < 2:
        raise CheckpointError(f"{name} in {model.name!r} is no matrix")
    return shape[-2:]


def _named(architecture: str, model_type: str, config: Json, **more: Any) -> Json:
    return {"architectures": [architecture], "model_type": model_type, **config, **more}


def _rotary(model: GGUFModel, config: Json) -> Json:
    rope: Json = {"rope_theta": _number(model, "rope.freq_base", 10000.0)}
    turning = model.setting("rope.dimension_count", int, config["head_dim"])
    if turning != config["head_dim"]:
        # Rounding down must give the count again.
        rope["partial_rotary_factor"] = math.nextafter(turning / config["head_dim"], 1)
    if scaling := _rope_scaling(model, rope["rope_theta"]):
        rope["rope_scaling"] = scaling
    if original := model.setting("rope.scaling.original_context_length", int, 0):
        rope["original_max_position_embeddings"] = original
    return config | rope


def _rope_scaling(model: GGUFModel, theta: float) -> Json | None:
    if "rope_freqs.weight" in model.tensors:
        return _llama3_scaling(model, theta)
    if "rope_factors_long.weight" in model.tensors:
        factors = {
            f"{each}_factor": model.numbers(f"rope_factors_{each}.weight") for each in ("long", "short")
        }
        return {"rope_type": "longrope", **factors}
    factor = _number(model, "rope.scaling.factor", 0) or _number(model, "rope.scale_linear", 0)
    kind = model.setting("rope.scaling.type", str, "linear")
    if kind == "none" or factor in (0, 1):
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = model.setting("rope.scaling.original_context_length")
        for key, name in (("attn_factor", "attention_factor"), ("beta_fast",) * 2, ("beta_slow",) * 2):
            if value := _number(model, f"rope.scaling.yarn_{key}", 0):
                scaling[name] = value
        # The converter also puts vLLM's attn_factor there, which Transformers ignores. It is a multiplier,
        # and DeepSeek's Qwen3 sets it to the inverse of the usual factor.
        if factor > 1 and math.isclose(
            scaling.get("attention_factor", 0) * (1 + math.log(factor) / 10), 1, rel_tol=1e-5
        ):
            del scaling["attention_factor"]
    return scaling


def _llama3_scaling(model: GGUFModel, theta: float) -> Json | None:
    """The file has only what each frequency is divided by. Between the two ends, its inverse is a line."""
    divisors, length = np.array(model.numbers("rope_freqs.weight")), 8192
    if (divisors == 1).all():
        return None
    with np.errstate(all="ignore"):
        turns = length / math.tau * theta ** -(np.arange(len(divisors)) / len(divisors))
        kept = (1 / divisors - 1 / divisors[-1]) / (1 - 1 / divisors[-1])
        ends = [(1.0, 4.0)]
        if len(between := np.flatnonzero((kept > 0) & (kept < 1))) > 1:
            first, last = between[0], between[-1]
            width = (turns[first] - turns[last]) / (kept[first] - kept[last])
            ends.append((low := turns[last] - kept[last] * width, low + width))
        for low, high in ends:
            if np.allclose(((turns - low) / (high - low)).clip(0, 1), kept, rtol=0, atol=1e-4):
                limits = {"low_freq_factor": float(low), "high_freq_factor": float(high)}
                scaling = {"rope_type": "llama3", "factor": float(divisors[-1]), **limits}
                return scaling | {"original_max_position_embeddings": length}
    raise CheckpointError(f"the rope_freqs of {model.name!r} are not Llama 3's; use the model's safetensors")


def _llama_like(model: GGUFModel, config: Json) -> Json:
    return _rotary(model, config) | {"rms_norm_eps": _number(model, "attention.layer_norm_rms_epsilon")}


def _has(model: GGUFModel, tensor: str) -> bool:
    return f"blk.0.{tensor}" in model.tensors


def _experts(model: GGUFModel, count_key: str) -> Json:
    count = model.tensor("blk.0.ffn_down_exps.weight").shape[0]
    used = _require(model, "expert_used_count", model.setting("expert_used_count"), 1, count)
    return {count_key: count, "num_experts_per_tok": used}


def _llama(model: GGUFModel, config: Json) -> Json:
    config = _llama_like(model, config)
    if _has(model, "ffn_gate_inp.weight"):
        return _named("MixtralForCausalLM", "mixtral", config, **_experts(model, "num_local_experts"))
    biases = {"attention_bias": _has(model, "attn_q.bias"), "mlp_bias": _has(model, "ffn_up.bias")}
    return _named("LlamaForCausalLM", "llama", config, **biases)


def _qwen2(model: GGUFModel, config: Json) -> Json:
    return _named("Qwen2ForCausalLM", "qwen2", _llama_like(model, config))


def _qwen3(model: GGUFModel, config: Json) -> Json:
    config = _llama_like(model, config)
    return _named("Qwen3ForCausalLM", "qwen3", config, attention_bias=_has(model, "attn_q.bias"))


def _qwen_experts(model: GGUFModel) -> Json:
    return _experts(model, "num_experts") | {
        "moe_intermediate_size": _matrix(model, "blk.0.ffn_down_exps")[1]
    }


def _shared_expert(model: GGUFModel) -> Json:
    return {"shared_expert_intermediate_size": _matrix(model, "blk.0.ffn_down_shexp")[1]}


def _qwen2_moe(model: GGUFModel, config: Json) -> Json:
    config = _llama_like(model, config) | _qwen_experts(model) | _shared_expert(model)
    return _named("Qwen2MoeForCausalLM", "qwen2_moe", config, norm_topk_prob=False)


def _qwen3_moe(model: GGUFModel, config: Json) -> Json:
    config = _llama_like(model, config) | _qwen_experts(model)
    return _named("Qwen3MoeForCausalLM", "qwen3_moe", config, norm_topk_prob=True)


def _phi3(model: GGUFModel, config: Json) -> Json:
    window = model.setting("attention.sliding_window", int, 0) or None
    return _named("Phi3ForCausalLM", "phi3", _llama_like(model, config), sliding_window=window)


def _gemma(model: GGUFModel, config: Json, layers_of_27b: int) -> Json:
    """The file lacks the scale of the scores, which only the 27B models do not take from the head's size."""
    is_largest = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
    return _llama_like(model, config) | {
        "query_pre_attn_scalar": scalar,
        "sliding_window": model.setting("attention.sliding_window", int, 4096),
        "final_logit_softcapping": _number(model, "final_logit_softcapping", None),
    }


def _gemma2(model: GGUFModel, config: Json) -> Json:
    cap = _number(model, "attn_logit_softcapping", None)
    return _named("Gemma2ForCausalLM", "gemma2", _gemma(model, config, 46), attn_logit_softcapping=cap)


def _gemma3(model: GGUFModel, config: Json) -> Json:
    local = {
        "rope_local_base_freq": _number(model, "rope.freq_base_swa", 10000.0),
        "sliding_window_pattern": 6 if model.setting("attention.sliding_window", int, 0) else 1,
    }
    return _named("Gemma3ForCausalLM", "gemma3_text", _gemma(model, config, 62), **local)


def _gpt_oss(model: GGUFModel, config: Json) -> Json:
    config = _llama_like(model, config) | _experts(model, "num_local_experts")
    if "rope_scaling" in config:
        config["rope_scaling"]["truncate"] = False
    return _named(
        "GptOssForCausalLM", "gpt_oss", config, sliding_window=model.setting("attention.sliding_window")
    )


def _epsilon(model: GGUFModel) -> float:
    return _number(model, "attention.layer_norm_epsilon")


def _without(config: Json, *keys: str) -> Json:
    return {key: value for key, value in config.items() if key not in keys}


def _gpt2(model: GGUFModel, config: Json) -> Json:
    names = {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
    config = {names.get(key, key): value for key, value in config.items()}
    sizes = {"n_inner": config["intermediate_size"], "n_positions": _matrix(model, "position_embd")[0]}
    config = _without(config, "max_position_embeddings")
    return _named("GPT2LMHeadModel", "gpt2", config, **sizes, layer_norm_epsilon=_epsilon(model))


def _starcoder2(model: GGUFModel, config: Json) -> Json:
    own = {"norm_epsilon": _epsilon(model), "use_bias": _has(model, "attn_q.bias")}
    return _named("Starcoder2ForCausalLM", "starcoder2", _rotary(model, config), **own)


def _stablelm(model: GGUFModel, config: Json) -> Json:
    own = {
        "use_qkv_bias": _has(model, "attn_q.bias"),
        "use_parallel_residual": not _has(model, "ffn_norm.weight"),
    }
    config = {"partial_rotary_factor": 1.0} | _rotary(model, config)
    return _named("StableLmForCausalLM", "stablelm", config, **own, layer_norm_eps=_epsilon(model))


def _nemotron(model: GGUFModel, config: Json) -> Json:
    config = {"partial_rotary_factor": 1.0} | _rotary(model, config)
    return _named("NemotronForCausalLM", "nemotron", config, norm_eps=_epsilon(model))


def _bloom(model: GGUFModel, config: Json) -> Json:
    return _named("BloomForCausalLM", "bloom", config, layer_norm_epsilon=_epsilon(model))


def _falcon(model: GGUFModel, config: Json) -> Json:
    kv_heads, norms = config["num_key_value_heads"], 1 + _has(model, "attn_norm_2.weight")
    own = {
        "num_kv_heads": kv_heads,
        "new_decoder_architecture": kv_heads > 1 or norms == 2,
        "num_ln_in_parallel_attn": norms,
        "ffn_hidden_size": config["intermediate_size"],
        "layer_norm_epsilon": _epsilon(model),
    }
    return _named("FalconForCausalLM", "falcon", _without(_rotary(model, config), "head_dim"), **own)


def _layer_types(model: GGUFModel, config: Json, other: str) -> list[str]:
    layers = range(config["num_hidden_layers"])
    return [
        "full_attention" if f"blk.{each}.attn_output.weight" in model.tensors else other for each in layers
    ]


def _in_any_layer(model: GGUFModel, config: Json, role: str) -> tuple[int, ...]:
    return _matrix(model, *(f"blk.{layer}.{role}" for layer in range(config["num_hidden_layers"])))


def _lfm2(model: GGUFModel, config: Json) -> Json:
    own = {
        "layer_types": _layer_types(model, config, "conv"),
        "conv_L_cache": _in_any_layer(model, config, "shortconv.conv")[1],
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in model.tensors),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": _number(model, "attention.layer_norm_rms_epsilon"),
    }
    return _named("Lfm2ForCausalLM", "lfm2", _rotary(model, config), **own)


def _mamba(model: GGUFModel, config: Json) -> Json:
    if model.setting("ssm.dt_b_c_rms", bool, False):
        raise CheckpointError(
            f"{model.name!r} is a Falcon Mamba, which is not read from GGUF; use its safetensors"
        )
    inner, kernel = _matrix(model, "blk.0.ssm_conv1d")
    hidden, rank = config["hidden_size"], _matrix(model, "blk.0.ssm_dt")[1]
    own = {
        "expand": _require(model, "ssm.inner_size", inner, 2 * hidden, 2 * hidden) // hidden,
        "conv_kernel": kernel,
        "time_step_rank": rank,
        "state_size": model.tensor("blk.0.ssm_a").shape[-1],
        "use_bias": _has(model, "ssm_in.bias"),
        "use_conv_bias": _has(model, "ssm_conv1d.bias"),
        "layer_norm_epsilon": _number(model, "attention.layer_norm_rms_epsilon"),
    }
    return _named("MambaForCausalLM", "mamba", config, **own)


def _delta_rule(model: GGUFModel, config: Json) -> Json:
    """Text has the same position on each axis of the multimodal RoPE, so its sections do not matter."""
    channels, kernel = _in_any_layer(model, config, "ssm_conv1d")
    values, value_heads = (
        _in_any_layer(model, config, "ssm_out")[1],
        _in_any_layer(model, config, "ssm_beta")[0],
    )
    key_heads = _require(model, "ssm.group_count", model.setting("ssm.group_count"), 1, value_heads)
    if (
        value_heads % key_heads
        or values % value_heads
        or channels <= values
        or (channels - values) % (2 * key_heads)
    ):
        raise CheckpointError(f"{model.name!r} is damaged: its ssm.group_count does not fit its tensors")
    return (
        {"partial_rotary_factor": 1.0}
        | _llama_like(model, config)
        | {
            "layer_types": _layer_types(model, config, "linear_attention"),
            "linear_conv_kernel_dim": kernel,
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": (channels - values) // (2 * key_heads),
            "linear_value_head_dim": values // value_heads,
        }
    )


def _qwen35(model: GGUFModel, config: Json) -> Json:
    return _named("Qwen3_5ForCausalLM", "qwen3_5_text", _delta_rule(model, config))


def _qwen35_moe(model: GGUFModel, config: Json) -> Json:
    config = _delta_rule(model, config) | _qwen_experts(model) | _shared_expert(model)
    return _named("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", config)


_ARCHITECTURES: dict[str, Callable[[GGUFModel, Json], Json]] = {
    "bloom": _bloom,
    "falcon": _falcon,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "lfm2": _lfm2,
    "llama": _llama,
    "mamba": _mamba,
    "nemotron": _nemotron,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "qwen3moe": _qwen3_moe,
    "stablelm": _stablelm,
    "starcoder2": _starcoder2,
}
