"""Parameters that no WeightedLayer loads are loaded by their names."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from model_executor.loader import precision
from model_executor.models import registry
from tests.support import oracle
from tests.support.checkpoints import edited_copy
from tests.support.marks import slow
from tests.support.variants import assert_same_model, start

SHAPES = {
    "table.weight": (301, 72),
    "mix.weight": (72, 72),
    "mix.bias": (72,),
    "scale": (),
    "halved.doubled": (72, 72),
    "norm.gain": (72,),
    "norm.after.weight": (72,),
    "norm.after.bias": (72,),
}


@pytest.fixture
def save_plain(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(registry._MODELS, "Plain", "tests.support.toy_plain:Plain")

    def save_plain(seed, lacking=None):
        generator = torch.Generator().manual_seed(seed)
        own = {name: torch.randn(shape, generator=generator).bfloat16() / 2 for name, shape in SHAPES.items()}
        own["order"] = torch.randperm(72, generator=generator)
        return edited_copy(
            checkpoint("llama"),
            tmp_path / str(seed),
            lambda config: config | {"architectures": ["Plain"]},
            lambda tensors: tensors | {f"model.{name}": own[name] for name in own if name != lacking},
        )

    return save_plain


def tensors_of(folder):
    return load_file(f"{folder}/model.safetensors")


@torch.no_grad()
def assert_runs(llm, folder):
    (result,) = oracle.generate(llm, oracle.random_prompts([9]), 2)
    own = {name.removeprefix("model."): x.float() for name, x in tensors_of(folder).items()}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([result.prompt + result.tokens[:-1]])
    x = (own["embed_tokens.weight"] + own["table.weight"] * own["scale"] * 2)[ids][..., own["order"].long()]
    x = F.linear(F.linear(x, own["mix.weight"], own["mix.bias"]), own["halved.doubled"] / 2)
    x = model.model(inputs_embeds=x).last_hidden_state[0, -2:] * own["norm.gain"]
    logits = model.lm_head(F.layer_norm(x, [72], own["norm.after.weight"], own["norm.after.bias"]))
    torch.testing.assert_close(result.logprobs, logits.log_softmax(-1), rtol=0, atol=oracle.LOGPROB_TOLERANCE)


@pytest.mark.parametrize("level", [0, slow(2)])
def test_they_load_update_reload_and_wake_up(save_plain, level):
    first, second = save_plain(0), save_plain(1)
    with start(first, level) as llm:
        assert_runs(llm, first)
        llm.update_weights(tensors_of(second))
        assert_runs(llm, second)
        llm.reload_weights(first)
        llm.sleep(2)
        llm.wake_up()
        assert_runs(llm, first)


def test_the_reference_model_shares_them(save_plain):
    with start(save_plain(0)) as llm:
        assert llm.verify().passed


@pytest.mark.parametrize("name", ["PlainEmbedding", "PlainTables"])
def test_a_tied_table_reaches_plain_modules(checkpoint, monkeypatch, name):
    monkeypatch.setitem(registry._MODELS, name, f"tests.support.toy_plain:{name}")
    tied = checkpoint("llama_linear")
    assert_same_model(tied, tied, lengths=[5], hf_overrides={"architectures": [name]})


def test_they_take_the_type_of_the_activations(save_plain, monkeypatch):
    monkeypatch.setattr(precision, "_widens", lambda _: False)  # as on a GPU
    with start(save_plain(0), dtype="bfloat16") as llm:
        model = llm._engine.runner.model
        assert (model.mix.weight.dtype, model.norm.weight.dtype) == (torch.bfloat16, torch.float32)
        assert oracle.generate(llm, [[1, 2]], 1)[0].logprobs.isfinite().all()


def test_dummy_weights_fill_them(save_plain):
    folder = save_plain(0)
    with start(folder, load_format="dummy") as one, start(folder, load_format="dummy", seed=1) as other:
        (first,), (second,) = (oracle.generate(llm, [[1, 2]], 1) for llm in (one, other))
    assert first.logprobs.isfinite().all() and torch.equal(first.logprobs, second.logprobs)


@pytest.mark.parametrize("name", ["mix.bias", "norm.gain", "norm.after.weight"])
def test_one_that_is_not_stored_is_refused_by_name(save_plain, name):
    with pytest.raises(ValueError, match=f"lack the tensor model.{name}"):
        start(save_plain(0, lacking=name))
