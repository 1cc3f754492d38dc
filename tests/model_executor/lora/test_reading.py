"""An adapter is taken whenever its tensors fit."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from compiled_llm import LoRARequest
from tests.support import adapters, oracle
from tests.support.checkpoints import save_tiny
from tests.support.variants import start

PROMPTS = oracle.random_prompts([9])
LORA = {"enable_lora": True, "max_logprobs": -1}


def rewritten(lora, folder, tensors, **config):
    folder = Path(shutil.copytree(lora.path, folder))
    save_file(
        tensors(load_file(f"{lora.path}/adapter_model.safetensors")), folder / "adapter_model.safetensors"
    )
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return LoRARequest(folder.name, lora.lora_int_id + 10_000, str(folder))


@pytest.mark.parametrize(
    ("variant", "own", "other"),
    [("gemma3_multimodal", "model.language_model.", "model."), ("gemma3", "model.", "language_model.model.")],
)
def test_whatever_its_prefix_and_the_name_of_its_base(checkpoint, tmp_path, variant, own, other):
    model, stranger = checkpoint(variant), save_tiny(tmp_path / "stranger", num_hidden_layers=1)
    lora = adapters.save_adapter(model, tmp_path / "own", target_modules=["q_proj", "up_proj"])

    def rename(tensors):
        renamed = {name.replace(f"{own}layers", f"{other}layers"): x for name, x in tensors.items()}
        assert renamed.keys() != tensors.keys()
        return renamed

    moved = rewritten(lora, tmp_path / "moved", rename, base_model_name_or_path=stranger)
    with start(model, **LORA) as llm:
        adapters.assert_promise(model, adapters.generate(llm, PROMPTS, [moved], 2), [lora])


@pytest.mark.slow
@pytest.mark.parametrize("factor", [2.0**-30, 2.0**30])
def test_weights_beyond_the_range_of_float16_keep_their_product(tiny_llama, tmp_path, factor):
    def lopsided(tensors):
        return {name: x * factor if "lora_A" in name else x / factor for name, x in tensors.items()}

    lora = adapters.save_adapter(tiny_llama, tmp_path / "even")
    with start(tiny_llama, dtype="auto", quantize_activations=False, kernel_backend="cpu", **LORA) as llm:
        assert torch.float16 in {each.dtype for each in llm._engine.runner.model.parameters()}
        results = adapters.generate(llm, PROMPTS, [rewritten(lora, tmp_path / "lopsided", lopsided)])
    adapters.assert_promise(tiny_llama, results, [lora], oracle.assert_auto_promise)
