import pytest

from compiled_llm import CompiledLLM
from compiled_llm.api import startup
from kv.specs import PoolSize, Reach
from model_executor.transfer import tier, zeromq
from tests.support.fake_engines import VOCAB
from tests.support.fake_runner import FakeRunner
from tests.support.tiers import TieredRunner

POOLS = {
    "full": [PoolSize(30, 4)],
    "windows": [PoolSize(60, 4, (Reach(), Reach(window=9), Reach(chunk=12)))],
    "only windows": [PoolSize(20, 4, (Reach(window=9),))],
    "hybrid": [PoolSize(30, 4), PoolSize(8, None)],
    "recurrent": [PoolSize(8, None)],
}


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A busy machine must not look like a tier that hangs."""
    monkeypatch.setattr(tier, "_STUCK_SECONDS", 60)
    monkeypatch.setattr(zeromq, "_CONNECT_MS", 60_000)
    monkeypatch.setattr(zeromq, "_ANSWER_MS", 60_000)


@pytest.fixture(params=POOLS)
def kind(request):
    return request.param


@pytest.fixture
def start(tiny_llama, monkeypatch):
    """Starts an engine on a FakeRunner with real tiers. Blocks hold four tokens."""
    engines = []

    def make(kind="full", overlaps=False, **options):
        def start_runner(config):
            runner = FakeRunner(0, 4, VOCAB, overlaps)
            runner.pools = POOLS[kind]
            return TieredRunner.over(runner, config)

        monkeypatch.setattr(startup, "start_runner", start_runner)
        defaults = {"device": "cpu", "optimization_level": 0, "block_size": 4, "max_num_batched_tokens": 24}
        engines.append(CompiledLLM(tiny_llama, skip_tokenizer_init=True, **defaults | options))
        return engines[-1]

    yield make
    for llm in engines:
        llm.close()
