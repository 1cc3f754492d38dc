import numpy as np

from compiled_llm import SamplingParams
from tests.support.checkpoints import TINY
from tests.support.fake_runner import greedy_continuation

VOCAB = TINY["vocab_size"]
EOS = TINY["eos_token_id"]


def greedy(max_tokens=8, **options):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | options)


def reference(prompt, count=8):
    return greedy_continuation(prompt, count, VOCAB)


def tokens_of(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def metric(llm, name, **labels):
    (found,) = (
        each
        for each in llm.get_metrics()
        if each.name == f"compiled_llm:{name}" and labels.items() <= each.labels.items()
    )
    return found


def is_idle(llm):
    gauges = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    return all(metric(llm, name).value == 0 for name in gauges)


def script(llm, prompt, token_ids):
    """Makes the model prefer these tokens after the prompt, and the last of them from then on."""

    def logits_after(context):
        logits = np.zeros(VOCAB, dtype=np.float32)
        logits[token_ids[min(len(context) - len(prompt), len(token_ids) - 1)]] = 10
        return logits

    llm.runner.logits_after = logits_after
