import pytest

from compiled_llm import CompiledLLM
from compiled_llm.api import startup
from tests.support.checkpoints import TINY
from tests.support.fake_runner import FakeRunner


@pytest.fixture(params=[False, True], ids=["in_turn", "overlapped"])
def make_llm(request, tiny_llama, monkeypatch):
    """Builds a CompiledLLM on a FakeRunner, which it keeps as `runner`. Blocks hold four tokens."""

    def start_runner(config):
        cache = config.cache_config
        return FakeRunner(
            cache.num_gpu_blocks_override,
            cache.block_size,
            TINY["vocab_size"],
            overlaps=request.param,
            logprobs_mode=config.model_config.logprobs_mode,
        )

    def make(model=tiny_llama, **options):
        defaults = {"device": "cpu", "optimization_level": 0, "block_size": 4, "num_gpu_blocks_override": 256}
        llm = CompiledLLM(str(model), **defaults | options)
        llm.runner = llm._engine.runner
        return llm

    monkeypatch.setattr(startup, "start_runner", start_runner)
    return make
