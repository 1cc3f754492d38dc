"""Adapters with random weights, written by PEFT, and PEFT as their oracle."""

import functools
import itertools
import warnings
from unittest import mock

import torch

from compiled_llm import SamplingParams
from compiled_llm.requests.lora_request import LoRARequest
from tests.support import oracle

# Between them: both kinds of scale, ranks on both sides of a panel, and sources and layers that are left out.
KINDS = [
    {"r": 16, "lora_alpha": 8, "target_modules": "all-linear"},
    {
        "r": 3,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "layers_to_transform": [0, 2],
    },
    {
        "r": 5,
        "target_modules": ["k_proj", "o_proj", "gate_proj", "down_proj"],
        "rank_pattern": {"down_proj": 20, r"layers\.1\.self_attn\.k_proj": 1},
        "alpha_pattern": {"o_proj": 2},
    },
]
LORA = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 20}
_ids = itertools.count(1)


def _base(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def save_adapter(model, folder, seed=0, **options):
    from peft import LoraConfig, get_peft_model

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        tuned = get_peft_model(_base(model), LoraConfig(**{"target_modules": "all-linear"} | options))
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in tuned.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, 0.7 * parameter.shape[-1] ** -0.5, generator=generator)
        tuned.save_pretrained(folder)
    return LoRARequest(folder.name, next(_ids), str(folder))


def save_each_kind(model, folder):
    return [save_adapter(model, folder / f"kind-{seed}", seed, **kind) for seed, kind in enumerate(KINDS)]


def tuned_model(model, lora):
    from peft import PeftModel

    with warnings.catch_warnings(action="ignore"):
        return (PeftModel.from_pretrained(_base(model), lora.path) if lora else _base(model)).eval()


def generate(llm, prompts, loras, max_tokens=4):
    """As `oracle.generate`, but through the logprobs that a request can ask for, which every executor has."""
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False, logprobs=-1
    )
    results = []
    for output in llm.generate(prompts, params, lora_request=loras, use_tqdm=False):
        (completion,) = output.outputs
        rows = [[table[token].logprob for token in sorted(table)] for table in completion.logprobs]
        results.append(
            oracle.Generated(
                output.prompt_token_ids, completion.token_ids, torch.tensor(rows), output.num_cached_tokens
            )
        )
    return results


def assert_promise(model, results, loras, promise=oracle.assert_float32_promise):
    tuned = functools.cache(functools.partial(tuned_model, model))
    for result, lora in zip(results, loras, strict=True):
        with mock.patch.object(oracle, "transformers_model", lambda *_, lora=lora: tuned(lora)):
            promise(model, [result])
