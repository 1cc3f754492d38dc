"""A user's model with plain torch modules, which no layer of ours loads."""

import torch
from torch import nn

from model_executor.layers.context import Target, WeightedLayer
from model_executor.layers.norm import RMSNorm
from model_executor.models.llama import Llama


class GainedNorm(RMSNorm):
    """Its targets know nothing of these two."""

    def __init__(self, spec, context):
        super().__init__(spec.hidden_size, spec.norm_eps, context)
        self.gain = context.parameter([spec.hidden_size], context.activation_dtype)
        self.after = nn.LayerNorm(spec.hidden_size)

    def forward(self, x):
        return self.after(super().forward(x) * self.gain)


class Halved(WeightedLayer):
    """Loads its plain module itself, from a tensor of another name."""

    def __init__(self, size):
        super().__init__()
        self.inner = nn.Linear(size, size, bias=False)

    def targets(self, name, stored):
        weight = self.inner.weight
        yield Target(f"{name}.doubled", tuple(weight.shape), lambda x: weight.data.copy_(x / 2))


class Plain(Llama):
    def __init__(self, spec, context):
        super().__init__(spec, context)
        size = spec.hidden_size
        self.norm, self.halved = GainedNorm(spec, context), Halved(size)
        self.table, self.mix = nn.Embedding(spec.vocab_size, size), nn.Linear(size, size)
        self.scale, self.dropout = nn.Parameter(torch.ones(())), nn.Dropout(0.5)
        self.order, self.unstored = nn.Buffer(torch.arange(size)), nn.Buffer(torch.tensor(2.0))

    def embed(self, token_ids):
        x = self.embed_tokens(token_ids) + self.table(token_ids) * self.scale * self.unstored
        return self.dropout(self.halved.inner(self.mix(x[:, self.order])))


class Sized(Llama):
    """Its buffer follows an option of the engine."""

    def __init__(self, spec, context):
        super().__init__(spec, context)
        self.factor = nn.Buffer(torch.tensor(context.max_model_len / 32))

    def embed(self, token_ids):
        return self.embed_tokens(token_ids) * self.factor


class PlainEmbedding(Llama):
    def __init__(self, spec, context):
        super().__init__(spec, context)
        self.embed_tokens = nn.Embedding(spec.vocab_size, spec.hidden_size)


class PlainTables(PlainEmbedding):
    def __init__(self, spec, context):
        super().__init__(spec, context)
        self.lm_head = nn.Linear(spec.hidden_size, spec.vocab_size, bias=False)
        self.lm_head.weight = self.embed_tokens.weight
