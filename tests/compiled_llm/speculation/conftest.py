import zlib

import numpy as np
import pytest

from compiled_llm import CompiledLLM
from compiled_llm.api import startup
from compiled_llm.speculation import costs
from tests.support.checkpoints import TINY, edited_copy
from tests.support.fake_runner import FakeRunner, logits_after

VOCAB = TINY["vocab_size"]


def repetitive(context):
    """Prefers the letters a to d, mostly by the last token, so lookups are often right but not always."""
    logits = logits_after(context[-1:], VOCAB) + 0.3 * logits_after(context, VOCAB)
    logits[64:68] += 12
    if len(context) % 11 == 0:  # breaks any loop
        logits[context[-1]] -= 9
        logits[64 + len(context) % 4] += 5
    return logits


def nearly_repetitive(context):
    rng = np.random.default_rng(zlib.crc32(bytes(token % 256 for token in context)))
    return repetitive(context) + 0.5 * rng.standard_normal(VOCAB, dtype=np.float32)


@pytest.fixture
def fixed_costs(monkeypatch):
    """Takes the clock out of the choice of drafts. Call it with the rows that cost about as much as one."""
    for name in ("observe", "observe_draft"):
        monkeypatch.setattr(costs.StepCosts, name, lambda *_: None)
    # A sequence whose mask is late gets no draft.
    monkeypatch.setattr("compiled_llm.engine.grammar._PATIENCE", 60)
    monkeypatch.setitem(costs._TYPICAL_KNEES, "cpu", 64.0)
    return lambda knee: monkeypatch.setitem(costs._TYPICAL_KNEES, "cpu", knee)


@pytest.fixture(scope="session")
def draft_folder(tiny_llama, tmp_path_factory):
    return edited_copy(tiny_llama, tmp_path_factory.mktemp("draft"))


@pytest.fixture(params=["ngram", "draft_model"])
def method(request, draft_folder):
    return {"method": "ngram"} if request.param == "ngram" else {"model": draft_folder}


@pytest.fixture
def make_llm(tiny_llama, fixed_costs, monkeypatch):
    """Builds a CompiledLLM on FakeRunners, which it keeps as `runner`. Blocks hold four tokens."""

    def start_runner(config):
        cache, model = config.cache_config, config.model_config
        runner = FakeRunner(
            cache.num_gpu_blocks_override or 256,
            cache.block_size,
            VOCAB,
            config.scheduler_config.async_scheduling,
            model.logprobs_mode,
        )
        runner.logits_after = repetitive if model.model == tiny_llama else nearly_repetitive
        runner.config, runner.pools = config, make.pools or runner.pools
        return runner

    def make(speculative_config=None, **options):
        defaults = {"device": "cpu", "optimization_level": 0, "block_size": 4}
        llm = CompiledLLM(tiny_llama, speculative_config=speculative_config, **defaults | options)
        llm.runner = llm._engine.runner
        if target := getattr(llm.runner, "target", None):
            llm.runner.steps, llm.runner.memory = target.steps, target.memory
        return llm

    make.pools = None
    monkeypatch.setattr(startup, "start_runner", start_runner)
    return make
