"""Compares an engine with Transformers in fp32, over the whole vocabulary at every generated position."""

import contextlib
import functools
import sys
from collections import defaultdict
from dataclasses import dataclass
from unittest import mock

import torch

from compiled_llm import SamplingParams
from model_executor.sampling import Sampler

LOGPROB_TOLERANCE = 2e-3
KL_TOLERANCE = 1e-4


@dataclass
class Generated:
    prompt: list[int]
    tokens: list[int]
    logprobs: torch.Tensor
    cached_tokens: int


def random_prompts(lengths, vocab_size=301, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]


def generate(llm, prompts, max_tokens=6):
    """Greedy. Reads the logits on their way to the sampler, as `logprobs=-1` is slow on a real vocabulary."""
    seen = defaultdict(dict)
    sample = Sampler._sample

    def spy(self, logits, sequences):
        for row, sequence in zip(logits.log_softmax(-1).cpu(), sequences, strict=True):
            seen[sequence.sequence_id][sequence.start + sequence.num_tokens] = row
        return sample(self, logits, sequences)

    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
    with mock.patch.object(Sampler, "_sample", spy):
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
    return [
        Generated(
            prompt, list(output.outputs[0].token_ids), torch.stack([*rows.values()]), output.num_cached_tokens
        )
        for prompt, output, (_, rows) in zip(prompts, outputs, sorted(seen.items()), strict=True)
    ]


@functools.lru_cache(maxsize=2)
def transformers_model(name, dtype=torch.float32):
    import transformers

    config, kind = transformers.AutoConfig.from_pretrained(name), transformers.AutoModelForCausalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:  # a text model that was saved alone
        kind = getattr(transformers, config.architectures[0])
    return kind.from_pretrained(name, dtype=dtype, attn_implementation="eager").eval()


def _delta_rule_by_token(model):
    """Transformers has two forms of it. The chunked one can be 2.6e-3 from float64, which is no oracle."""
    module = sys.modules[type(model).__module__]
    if by_token := getattr(module, "torch_recurrent_gated_delta_rule", None):
        return mock.patch.object(module, "torch_chunk_gated_delta_rule", by_token)
    return contextlib.nullcontext()


@torch.no_grad()
def expected_logprobs(name, generated, dtype=torch.float32):
    ids = torch.tensor([generated.prompt + generated.tokens[:-1]])
    model = transformers_model(name, dtype)
    with _delta_rule_by_token(model):
        logits = model(ids, use_cache=False).logits[0, len(generated.prompt) - 1 :]
    return logits.float().log_softmax(-1)


def assert_float32_promise(name, results):
    for generated in results:
        expected = expected_logprobs(name, generated)
        torch.testing.assert_close(generated.logprobs, expected, rtol=0, atol=LOGPROB_TOLERANCE)
        assert generated.tokens == expected.argmax(-1).tolist()


def mean_kl(expected, actual):
    expected, actual = (torch.cat(rows).double().log_softmax(-1) for rows in (expected, actual))
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def assert_auto_promise(name, results):
    expected = [expected_logprobs(name, generated) for generated in results]
    assert mean_kl(expected, [generated.logprobs for generated in results]) < KL_TOLERANCE


def assert_half_precision_promise(name, results, dtype):
    """No further from fp32 than Transformers is in that type."""
    exact = [expected_logprobs(name, generated) for generated in results]
    theirs = [expected_logprobs(name, generated, dtype) for generated in results]
    assert mean_kl(exact, [generated.logprobs for generated in results]) <= mean_kl(exact, theirs)
