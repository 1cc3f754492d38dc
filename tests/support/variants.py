"""The checkpoints that cover each architecture's options, and the check that all of them must pass."""

from compiled_llm import CompiledLLM
from tests.support.oracle import assert_float32_promise, generate, random_prompts

BLOCK_SIZE = 16
WINDOW = 21
# Shorter than the window, reaching it while decoding, and far past it in several chunks.
PROMPT_LENGTHS = [1, WINDOW - 2, 150]

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 96,
}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}
TUNED_YARN = YARN | {"beta_fast": 8, "beta_slow": 2, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}

_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
_GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 17}
_GEMMA3 = _GEMMA | {
    "sliding_window_pattern": 2,
    "rope_parameters": {
        "full_attention": LINEAR | {"rope_theta": 50000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}


def _rope(scaling):
    return {"rope_parameters": scaling | {"rope_theta": 50000.0}}


# name: (Transformers' model type, what differs from a tiny model of two layers)
VARIANTS = {
    "llama": ("llama", _rope(LLAMA3) | {"attention_bias": True, "mlp_bias": True}),
    "llama_linear": ("llama", _rope(LINEAR) | {"tie_word_embeddings": True}),
    "llama_yarn": ("llama", _rope(YARN)),
    "llama_tuned_yarn": ("llama", _rope(TUNED_YARN)),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "mistral_no_window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", _QWEN_WINDOW | _rope(YARN | {"attention_factor": 1.3})),
    "qwen3": ("qwen3", _QWEN_WINDOW | {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_moe_stepped": (
        "qwen3_moe",
        _EXPERTS | _QWEN_WINDOW | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "attention_bias": True},
    ),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", _GEMMA3 | {"final_logit_softcapping": 5.0}),
    "gemma3_multimodal": ("gemma3", _GEMMA3),
    "phi3": ("phi3", {"sliding_window": WINDOW, "partial_rotary_factor": 0.75}),
    "gpt2": ("gpt2", {"n_inner": 106}),
    "gpt2_untied": ("gpt2", {"tie_word_embeddings": False, "scale_attn_weights": False}),
}


def start(model, level=0, **options):
    defaults = {"dtype": "float32", "max_num_seqs": 3, "max_num_batched_tokens": 64, "block_size": BLOCK_SIZE}
    return CompiledLLM(model, optimization_level=level, device="cpu", **defaults | options)


def run(model, lengths=PROMPT_LENGTHS, **options):
    with start(model, **options) as llm:
        return generate(llm, random_prompts(lengths))


def assert_same_model(model, original, **options):
    """The engine runs `model`; Transformers runs `original`."""
    assert_float32_promise(original, run(model, **options))
