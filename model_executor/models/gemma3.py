"""Gemma 3: Gemma 2 with normalised heads, and a second RoPE for the layers that have a window."""

from dataclasses import replace

from torch import Tensor, nn

from model_executor.checkpoint import CheckpointError
from model_executor.config import ShardConfig
from model_executor.layers.context import BuildContext
from model_executor.layers.image_rows import image_rows
from model_executor.models.gemma2 import Gemma2, gemma_spec
from model_executor.models.hf_config import HFConfig
from model_executor.models.rope_config import read_rope
from model_executor.models.spec import ModelSpec


class Gemma3(Gemma2):
    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        config = config.with_defaults(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
        # Transformers ignores this key here, so there is nothing to hold a result to.
        config.refuse("attn_logit_softcapping", "an attention softcap")
        by_type = config.section("rope_parameters")
        if by_type.values.keys() - {"full_attention", "sliding_attention"}:
            raise CheckpointError(
                "config.json: Gemma 3's rope_parameters takes the keys full_attention and sliding_attention"
            )
        full = config.with_values(rope_parameters=by_type.get("full_attention"))
        sliding = config.with_values(
            rope_parameters=by_type.get("sliding_attention"),
            rope_theta=config.number("rope_local_base_freq", 1e4),
            rope_scaling=None,
        )
        spec = gemma_spec(full, full_attention_every=config.size("sliding_window_pattern", 6))
        sliding_rope = read_rope(sliding, spec.head_dim)
        return replace(
            spec,
            layers=tuple(
                replace(layer, rope=sliding_rope) if layer.window else layer for layer in spec.layers
            ),
            qk_norm=True,
            # Unlike other families', this limit already counts the RoPE scaling.
            max_position_embeddings=config.size("max_position_embeddings"),
        )


class Gemma3Multimodal(Gemma3):
    checkpoint_prefixes = ("language_model.model.", "model.language_model.", "language_model.")

    def __init__(self, spec: ModelSpec, context: BuildContext) -> None:
        super().__init__(spec, context)
        self.image_rows = image_rows(context.images)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.image_rows(super().embed(token_ids))

    def keep_stage(self, shard: ShardConfig) -> None:
        super().keep_stage(shard)
        if shard.stage:
            self.image_rows = nn.Identity()

    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        text = config.section("text_config")
        text.refuse("final_logit_softcapping", "a logit softcap")  # ignored by Transformers too
        return replace(
            Gemma3.parse_spec(text),
            checkpoint_dtype=config.dtype() or text.dtype(),
            tie_embeddings=config.flag("tie_word_embeddings", True),
        )
