"""Updates, sleep and adapters on a real GPU."""

import importlib

import pytest
import torch
from safetensors.torch import load_file

from tests.support import oracle
from tests.support.adapters import LORA, assert_promise, generate, save_each_kind
from tests.support.checkpoints import save_tiny
from tests.support.engines import replayed, runner_of, start
from tests.support.kernel_cases import Target
from tests.support.lora_cases import CASES

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "attention_backend": "triton", "num_gpu_blocks_override": 4096, "max_logprobs": -1}
PROMPTS = oracle.random_prompts([3, 120, 1, 17])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_lora_kernel(case, dtype):
    importlib.import_module("model_executor.kernels.triton.lora")
    case.check(Target("triton", "cuda", dtype))


@pytest.mark.parametrize("level", [1, 2])
def test_adapters_updates_and_sleep_under_graphs(tmp_path, level):
    first, second = (save_tiny(tmp_path / str(seed), seed=seed, head_dim=64) for seed in (0, 1))
    mix = [*save_each_kind(first, tmp_path), None]
    with start(first, {"cudagraph_check_addresses": True}, **GPU, **LORA) as llm:
        assert_promise(first, generate(llm, PROMPTS, mix), mix)
        runner, compilations = runner_of(llm), llm.compile_report().compilations
        held = sum(tensor.nbytes for tensor in (*runner.model.parameters(), *runner.caches))
        before = torch.cuda.memory_allocated()
        llm.sleep(level)
        assert before - torch.cuda.memory_allocated() >= held
        llm.wake_up()
        assert_promise(first, generate(llm, PROMPTS, mix), mix)
        llm.update_weights(load_file(f"{second}/model.safetensors", device="cuda"))
        assert_promise(second, generate(llm, PROMPTS, mix), mix)
        assert replayed(llm) and llm.compile_report().compilations == compilations
