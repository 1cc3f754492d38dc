"""Two ranks, and two stages, over NCCL."""

import pytest
import torch

from tests.support.checkpoints import save_tiny
from tests.support.ranks import answers, assert_same, one_rank_answers, start

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]

GPU = {"device": "cuda", "num_gpu_blocks_override": 64}


@pytest.mark.parametrize("level", [0, 2])
def test_two_ranks_give_the_tokens_of_one(tmp_path, level):
    model = save_tiny(tmp_path, head_dim=64)
    with start(model, level, **GPU) as llm:
        assert_same(answers(llm), one_rank_answers(model, **GPU))


@pytest.mark.parametrize("level", [0, 2])
def test_two_stages_give_the_tokens_of_one_rank(tmp_path, level):
    model = save_tiny(tmp_path, head_dim=64)
    with start(model, level, ranks=1, pipeline_parallel_size=2, **GPU) as llm:
        assert_same(answers(llm), one_rank_answers(model, **GPU))
