"""Blocks that go to host memory and to disk, on side streams, while steps run."""

import pytest

from tests.gpu.device import TRITON
from tests.support import adapters, oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import metric, start

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tier", ["kv_offloading_size", "kv_offloading_dir"])
def test_evicted_blocks_come_back_under_load_and_after_sleep(tmp_path, tier):
    model, prompts = save_tiny(tmp_path / "model", head_dim=64), oracle.random_prompts([100, 90, 70] * 4)
    options = {tier: 0.1 if tier.endswith("size") else tmp_path, "num_gpu_blocks_override": 24}
    with start(model, {"mode": 0}, **TRITON, **options, max_logprobs=-1) as llm:
        for _ in range(2):
            hits = metric(llm, "external_prefix_cache_hits")
            for _ in range(2):
                oracle.assert_float32_promise(model, adapters.generate(llm, prompts, None, 8))
            assert metric(llm, "external_prefix_cache_hits") > hits + 500
            llm.sleep()
            llm.wake_up()
