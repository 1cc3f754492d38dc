"""A tiny checkpoint of any causal LM type that Transformers has, with every parameter random."""

import copy
import dataclasses
import functools

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support import engines, oracle
from tests.support.checkpoints import randomise, seeded

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 301
_MOST_PARAMETERS = 30_000_000
# Each size goes by many names. A config gets those that it has.
_NAMES_OF_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    96: "hidden_size n_embd d_model dim emb_dim word_embed_proj_dim embedding_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers mamba_n_heads o_groups "
    "linear_num_value_heads linear_num_heads swa_num_attention_heads index_n_heads indexer_n_heads "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads",
    24: "head_dim v_head_dim kv_channels swa_head_dim dim_head",
    80: "intermediate_size n_inner ffn_dim ffn_hidden_size dff decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size dim_ff",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    48: "global_head_dim",
    40: "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
    "shared_intermediate_size moe_shared_expert_intermediate_size shared_experts_intermediate_size",
    32: "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank index_head_dim indexer_head_dim",
    21: "sliding_window attention_chunk_size window_size local_attention",
    16: "qk_nope_head_dim hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim "
    "linear_head_dim mamba_d_state state_size",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim "
    "laurel_rank floor_scale",
    2: "linear_num_key_heads swa_num_key_value_heads max_window_layers num_key_value_heads "
    "num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts n_group zero_expert_num",
    1: "n_shared_experts topk_group first_k_dense_replace bos_token_id pad_token_id "
    "decoder_start_token_id eos_token_id",
    0: "num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _NAMES_OF_SIZE.items() for name in names.split()} | {
    "is_decoder": True
}
_MIXED = ["sliding_attention", "full_attention"] * 2
_HYBRID = ["linear_attention", "full_attention"] * 2
# What the sizes above leave inconsistent, or switched off.
_OWN_VALUES = {
    "gemma4_text": {"layer_types": _MIXED, "num_kv_shared_layers": 2},
    "gemma3n_text": {"layer_types": _MIXED, "num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gemma4_unified_text": {"layer_types": _MIXED},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "kimi_linear": {"layer_types": _HYBRID},
    "longcat_flash": {"num_layers": 2, "head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "kolibri1_1": {"head_dim": 32},
    # With its own scales, noise makes it so chaotic that Transformers' fp32 and fp64 disagree.
    "dory": {"initializer_range": 2.0, "n_input_layers": 2, "n_output_layers": 2, "ngpt_alpha_init": 0.3},
    "youtu": {"pad_token_id": None},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}


def tiny_values(config_class, sizes=_SIZES):
    values = {}
    for field in dataclasses.fields(config_class):
        if (inner := config_class.sub_configs.get(field.name)) is not None:
            inner = (
                type(getattr(config_class(), field.name, None)) if inner is transformers.AutoConfig else inner
            )
            if dataclasses.is_dataclass(inner):
                values[field.name] = tiny_values(inner, sizes) | (
                    {"model_type": inner.model_type} if inner.model_type else {}
                )
        elif field.name in sizes:
            values[field.name] = sizes[field.name]
    if "kv_lora_rank" in values:
        values.pop("head_dim", None)
        values["num_key_value_heads"] = values["num_attention_heads"]
    return values | _OWN_VALUES.get(config_class.model_type, {})


@seeded()
def build(model_type, **overrides):
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**copy.deepcopy(tiny_values(config_class) | overrides))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save(folder, model_type, seed=0, dtype=torch.float32, **overrides):
    """Raises whatever Transformers does if it cannot build or run the type at these sizes."""
    model = build(model_type, **overrides)
    randomise(model, seed)
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
                buffer.add_(0.1 * torch.randn(buffer.shape, generator=torch.Generator().manual_seed(seed)))
        model(torch.tensor([[3, 4, 5]]), use_cache=False)
    model.to(dtype).save_pretrained(folder)
    return str(folder)


def checkpoints(tmp_path_factory):
    """For a fixture: saves each type, with its overrides, when it is first asked for."""

    @functools.cache
    def saved(model_type, **overrides):
        return save(tmp_path_factory.mktemp(model_type), model_type, **overrides)

    return saved


def start(model, level=0, **options):
    defaults = {"model_impl": "transformers", "max_model_len": 200, "num_gpu_blocks_override": 64}
    return engines.start(model, optimization_level=level, skip_tokenizer_init=True, **defaults | options)


def generate(llm):
    """Ragged prompts, one of them in two chunks, and then prompts whose beginning is cached.

    Recurrent layers have no snapshot there until the second time.
    """
    prompts = oracle.random_prompts([100, 3, 30])
    results = oracle.generate(llm, prompts, 3)
    for length in (75, 70):
        results += oracle.generate(llm, [prompts[0][:length]], 2)
    assert results[-1].cached_tokens == 64
    return results
