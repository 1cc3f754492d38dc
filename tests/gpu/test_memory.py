"""An engine's share of the GPU's memory, which can only be measured while nothing else runs there."""

import pytest
import torch

from tests.gpu.device import TRITON
from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import runner_of, start

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("gpu-memory"), head_dim=64)


def test_the_pool_stays_within_the_share_of_memory(model):
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    share = min(4 << 30, free // 2) / total
    many = {"max_num_seqs": 4096, "max_num_batched_tokens": 4096}
    with start(model, {"mode": 0}, **TRITON, **many, gpu_memory_utilization=share) as llm:
        oracle.generate(llm, oracle.random_prompts([200, 5, 1]), 5)
        assert 0.4 * share * total < free - torch.cuda.mem_get_info()[0] < share * total


def test_too_little_memory_names_the_setting(model):
    with pytest.raises(ValueError, match="gpu_memory_utilization"):
        start(model, {"mode": 0}, **TRITON, gpu_memory_utilization=1e-4)
    with pytest.raises(ValueError, match="kv_cache_memory_bytes"):
        start(model, {"mode": 0}, **TRITON, kv_cache_memory_bytes=1 << 44)


def test_the_samplers_memory_is_given_back_in_sleep(model):
    with start(
        model, {"mode": 0, "cudagraph_capture_sizes": [1]}, **TRITON, num_gpu_blocks_override=8
    ) as llm:
        counts = runner_of(llm).head._sampler._fused.counts
        before = oracle.generate(llm, [[1]], 2)[0].tokens
        llm.sleep()
        assert counts.is_cpu or counts.untyped_storage().nbytes() == 0
        llm.wake_up()
        assert oracle.generate(llm, [[1]], 2)[0].tokens == before
