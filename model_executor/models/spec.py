"""One description of a model's shape, whatever its config.json calls things."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from model_executor.checkpoint import CheckpointError
from model_executor.layers.rope_spec import RopeSpec
from model_executor.models.pooling.spec import PoolingSpec
from model_executor.models.vision.spec import VisionSpec

if TYPE_CHECKING:
    from model_executor.models.recipe.data import Recipe


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    top_k: int
    intermediate_size: int
    # Whether the chosen experts' weights are scaled to sum to 1.
    renormalize: bool

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise CheckpointError(
                f"config.json: num_experts_per_tok is {self.top_k}, but there are only {self.count} experts"
            )


@dataclass(frozen=True)
class LayerSpec:
    rope: RopeSpec | None
    window: int = 0
    experts: ExpertsSpec | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str
    checkpoint_dtype: str | None
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    # The longest context, RoPE scaling included.
    max_position_embeddings: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    activation: str
    tie_embeddings: bool
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
    # Added to each RMSNorm weight of the checkpoint.
    norm_offset: float = 0.0
    # The checkpoint holds qkv_proj and gate_up_proj, not their parts.
    stored_merged: bool = False
    # The default of max_model_len, where that is less than the limit.
    default_length: int | None = None
    # What its attention needs of a backend, beyond windows and softcaps.
    attention_features: tuple[str, ...] = ()
    # Whether it has recurrent layers too. `layers` has only those with attention.
    is_recurrent: bool = False
    # An imported model has a recipe, of which the sizes above are only a summary.
    recipe: "Recipe | None" = field(default=None, compare=False, repr=False)
    recipe_checksum: str = ""
    # None for a model that generates.
    pooling: PoolingSpec | None = field(default=None, compare=False)
    # None for a model that takes no images.
    vision: VisionSpec | None = None

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise CheckpointError(
                f"config.json: {self.num_kv_heads} key/value heads do not divide {self.num_heads} heads"
            )
