"""Code that lets one token touch another is refused, however faintly it does so."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPTJForCausalLM, LlamaForCausalLM
from transformers.models.gptj.modeling_gptj import GPTJAttention

from model_executor.models.importer.origins import Refusal
from model_executor.models.importer.steps import make_recipe
from tests.support.checkpoints import TINY
from tests.support.marks import slow

FAINT = 1e-12
CONFIG = TINY | {"num_hidden_layers": 1, "model_type": "llama"}
# Each takes [1, tokens, features].
FAULTS = {
    "mean": (lambda x: x + FAINT * x.mean(1, keepdim=True), "mean works along the tokens"),
    "largest": (lambda x: x + FAINT * x.abs().max(), "max works along the tokens"),
    "running sum": (lambda x: x + FAINT * x.cumsum(1), "cumsum works along the tokens"),
    "roll": (lambda x: x + FAINT * x.roll(1, 1), "roll works along the tokens"),
    "flip": (lambda x: x + FAINT * x.flip(1), "flip works along the tokens"),
    "shift": (lambda x: x + FAINT * F.pad(x, (0, 0, 1, -1)), "shifts"),
    "first token": (lambda x: x + FAINT * x[:, :1], "slice works along the tokens"),
    "lookup": (lambda x: x + FAINT * x[:, torch.arange(x.shape[1]) // 2], "picks among the tokens"),
    "length": (lambda x: x * (1 + FAINT * x.shape[1]), "number of tokens"),
    "branch": (lambda x: x * (1 + FAINT) if x.shape[1] > 300 else x, "another path for 301 tokens"),
    "view": (lambda x: x + FAINT * x.view(2, -1, 36)[1].repeat(1, 2), "another path"),
    "reshape": (lambda x: x + FAINT * x.mT.reshape(x.shape), "another path"),
    "regrouping": (lambda x: x + FAINT * x.view(-1, 2, 36).transpose(0, 1).reshape(x.shape), "another path"),
    "product": (lambda x: x + FAINT * (x @ (x.mT @ x)), "bmm works along the tokens"),
    "every pair": (lambda x: x + FAINT * ((x @ x.mT) @ x), "relates every token"),
    "softmax": (lambda x: x + FAINT * x.softmax(1), "softmax works along the tokens"),
    "convolution": (lambda x: x + FAINT * F.avg_pool1d(x.mT, 3, 1, 1).mT, "has no rule|no rule for"),
    "values": (lambda x: x * (1 + FAINT) if x.sum() > 1e9 else x, "without data"),
    "noise": (lambda x: x + FAINT * torch.randn_like(x), "random|no rule for"),
}


class Planted(nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, x):
        return self.change(self.inner(x))


def import_with(change):
    class Faulty(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[0].mlp = Planted(self.model.layers[0].mlp, change)

    return make_recipe(Faulty, CONFIG, {}, 1, None)


@pytest.mark.parametrize("name", [slow(name) if number % 3 else name for number, name in enumerate(FAULTS)])
def test_a_faint_fault_is_refused_with_its_op_and_line(name):
    change, reason = FAULTS[name]
    with pytest.raises(Refusal, match=rf"({reason}).*test_proof.py:\d+"):
        import_with(change)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda s: s + FAINT * (s.roll(-1, -2) - s), "roll mixes the scores"),
        slow(lambda s: s + FAINT * s.mT, "transpose mixes the scores"),
        slow(lambda s: s + FAINT * s.mean(-2, keepdim=True), "mean mixes the scores"),
        (lambda s: torch.where(torch.arange(s.shape[-1])[:, None] >= 100, 2 * s, s), "not a scaled product"),
    ],
)
def test_so_is_one_in_attention_that_is_written_out(monkeypatch, change, reason):
    def attend(self, hidden_states, attention_mask=None, **_):
        layers = (self.q_proj, self.k_proj, self.v_proj)
        query, key, value = (layer(hidden_states).unflatten(-1, (4, 24)).transpose(1, 2) for layer in layers)
        weights = (change(query @ key.mT * 0.2) + attention_mask).softmax(-1)
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2)), weights

    monkeypatch.setattr(GPTJAttention, "forward", attend)
    sizes = {"vocab_size": 301, "n_embd": 96, "n_layer": 1, "n_head": 4, "n_positions": 256}
    with pytest.raises(Refusal, match=reason):
        make_recipe(GPTJForCausalLM, sizes, {}, 1, None)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        (lambda ids: {"attention_mask": ids != 300}, "tokens or weights change"),
        slow(lambda ids: {"attention_mask": torch.arange(ids.shape[1])[None] != 200}, "as padding"),
        (lambda ids: {"position_ids": torch.arange(ids.shape[1])[None] % 64}, "positions jump"),
    ],
)
def test_so_is_a_mask_that_the_model_makes_itself(inputs, reason):
    class Masking(LlamaForCausalLM):
        def forward(self, input_ids, **options):
            return super().forward(input_ids, **inputs(input_ids), **options)

    with pytest.raises(Refusal, match=reason):
        make_recipe(Masking, CONFIG, {}, 1, None)


def test_the_same_ops_pass_within_a_token():
    recipe = import_with(lambda x: x + x.mean(2, keepdim=True) + x.cumsum(2) + x.roll(1, 2).softmax(2))
    ops = {statement.op for body in recipe.bodies for statement in body.statements}
    assert {"aten.mean.dim", "aten.cumsum.default", "aten.roll.default"} <= ops


def test_a_parameter_is_never_taken_for_a_constant():
    class WithStray(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.stray = nn.Parameter(torch.ones(72, device="cpu"))
            self.model.norm = Planted(self.model.norm, lambda x: x * self.stray)

    assert "stray" in make_recipe(WithStray, CONFIG, {}, 1, None).shapes
