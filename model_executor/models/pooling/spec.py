"""How a model's hidden states become one vector for each text. Plain data, with no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# By sentence-transformers' names, in the order in which its older files join them.
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


class Dense(NamedTuple):
    """A linear layer on the pooled vector, whose weights are in a folder of their own."""

    folder: str
    inputs: int
    outputs: int
    bias: bool
    # A class of torch.nn.
    activation: str
    residual: bool


class Encoder(NamedTuple):
    """What the importer has found out about a pooling model.

    Beside its id, the number that stands for a token carries what else the model needs to know of it:
    id + vocab_size * (token type + 2 * the padding tokens before it).
    """

    vocab_size: int
    is_causal: bool
    has_token_types: bool
    # RoBERTa's positions do not count this token.
    uncounted_id: int | None
    # A causal classifier reads the last token that is not this one.
    trailing_id: int | None
    # How a classifier's own code pools.
    mode: str | None
    # Of the hidden state, or the number of a classifier's labels.
    width: int


_NOT_IMPORTED = Encoder(0, False, False, None, None, None, 0)


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    task: Literal["embed", "classify"]
    # Whether it is one of Transformers' classifiers, whose head is part of the recipe.
    has_head: bool = False
    # Their vectors are joined. Empty until the model is imported, if no file names one.
    modes: tuple[str, ...] = ()
    # None normalizes.
    layers: tuple[Dense | None, ...] = ()
    # The last step, which a request may leave out.
    activation: Literal["normalize", "softmax", "sigmoid", "tanh", "identity"] = "normalize"
    use_activation: bool = True
    dimensions: int | None = None
    # sentence-transformers' cut, which follows its normalization. `dimensions` replaces it.
    truncate_dim: int | None = None
    # The sizes that it was trained to be cut to, if it names any.
    allowed_dimensions: tuple[int, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    lower_case: bool = False
    length: int | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    encoder: Encoder = _NOT_IMPORTED

    @property
    def width(self) -> int:
        sizes = [layer.outputs for layer in self.layers if layer]
        return sizes[-1] if sizes else self.encoder.width * len(self.modes)
