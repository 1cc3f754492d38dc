"""What the run measures on a GPU, and what its rehearsal does on the CPU."""

from typing import NamedTuple


class Sizes(NamedTuple):
    # By name, the model's config.json.
    models: dict
    engine: dict
    # (sequences, the tokens that each has already)
    decodes: list
    decode_steps: int
    prefills: list
    # Of the sequences that attention is tuned on.
    tuned_length: int


def model(kind, vocab_size, hidden, inner, layers, heads, kv_heads=8, head_dim=128, dtype="bfloat16"):
    return {
        "model_type": kind.lower(),
        "architectures": [f"{kind}ForCausalLM"],
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": 33 * 1024,
        "tie_word_embeddings": kind == "Qwen3",
        "dtype": dtype,
    }


FULL = Sizes(
    models={
        "Qwen3-0.6B": model("Qwen3", 151936, 1024, 3072, layers=28, heads=16),
        "Llama-3-8B": model("Llama", 128256, 4096, 14336, layers=32, heads=32),
    },
    engine={"max_num_seqs": 256, "max_num_batched_tokens": 8192},
    decodes=[(1, 128), (32, 1024), (256, 1024)],
    decode_steps=64,
    prefills=[8192, 32768],
    tuned_length=2048,
)
REHEARSAL = Sizes(
    models={
        "small-qwen3": model("Qwen3", 64, 16, 16, 1, heads=2, kv_heads=1, head_dim=16, dtype="float16"),
        "small-llama": model("Llama", 64, 32, 16, 1, heads=2, kv_heads=1, head_dim=16, dtype="float16"),
    },
    engine={
        "dtype": "float16",
        "max_num_seqs": 2,
        "max_num_batched_tokens": 4,
        "max_model_len": 24,
        "num_gpu_blocks_override": 8,
        "compilation_config": {"backend": "eager", "cudagraph_capture_sizes": [1, 2]},
    },
    decodes=[(1, 2), (2, 3)],
    decode_steps=2,
    prefills=[6],
    tuned_length=24,
)
