"""A model that Transformers lacks. Tests register it, or save this file in a checkpoint as its own code."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(torch.sin(self.gate_proj(x)) * self.up_proj(x))


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = OwnMLP(config)
