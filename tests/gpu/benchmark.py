"""The timings of `make test-gpu`, on random weights. One engine at a time, as the large ones fill the GPU."""

import gc
import random
import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from compiled_llm import CompiledLLM
from compiled_llm.bench import contenders
from compiled_llm.bench.workloads import make_requests
from compiled_llm.explain import machine

COMMON = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 1024, "dtype": "bfloat16"}
MODELS = {
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "Llama-3-8B": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "tie_word_embeddings": False,
    },
}
ENGINES = {
    "eager": {"optimization_level": 0},
    "eager with graphs": {"compilation_config": 0},
    "-O1": {"optimization_level": 1},
    "-O2": {"optimization_level": 2},
    "-O3": {"optimization_level": 3},
}
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 512,
    "disable_log_stats": True,
}
DECODE_STEPS = 64


def time_steps(run, vocab_size):
    """Seconds for a decode step at batch 1, and for a prompt of 512 tokens."""

    def seconds(prompt, output):
        return run(make_requests([(prompt, output)], vocab_size, random.Random(0)))

    seconds(32, 4), seconds(512, 1)  # warm-up
    return (seconds(32, 1 + DECODE_STEPS) - seconds(32, 1)) / DECODE_STEPS, seconds(512, 1)


def time_model(config, device):
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        for name, options in ENGINES.items():
            with CompiledLLM(folder, device=device, **OPTIONS, **options) as llm:
                yield name, *time_steps(contenders.engine(llm), config.vocab_size)
            gc.collect()
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    yield "Transformers", *time_steps(contenders.transformers(model), config.vocab_size)


def decode_bytes(config):
    """A step reads every weight, but only one row of an embedding that is not tied."""
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    return 2 * (parameters - (0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size))


def main(models=MODELS, device="cuda"):
    facts = machine.describe(device)
    print(facts)
    for name, sizes in models.items():
        config = AutoConfig.for_model(**{**COMMON, **sizes})
        print(f"\n{name:<20} decode ms  share of bandwidth  prefill ms")
        for engine, decode, prefill in time_model(config, device):
            share = decode_bytes(config) / decode / (facts["read_gb_per_second"] * 1e9)
            print(f"{engine:<20} {decode * 1e3:9.2f}  {share:18.0%}  {prefill * 1e3:10.1f}", flush=True)


if __name__ == "__main__":
    main()
