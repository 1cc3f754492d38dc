"""Qwen3-MoE: Qwen3 with a mixture of experts in place of some or all of its MLPs."""

from dataclasses import replace

from model_executor.models.hf_config import HFConfig
from model_executor.models.llama import Llama
from model_executor.models.qwen import Qwen3
from model_executor.models.spec import ExpertsSpec, ModelSpec


class Qwen3Moe(Llama):
    @staticmethod
    def parse_spec(config: HFConfig) -> ModelSpec:
        config = config.with_defaults(head_dim=None, num_key_value_heads=4)
        # Here a window, when it is switched on, covers every layer.
        spec = Qwen3.parse_spec(config.with_values(max_window_layers=0, layer_types=None))
        count = config.size("num_experts", config.size("num_local_experts", 128, least=0), least=0)
        if count == 0:
            return spec
        experts = ExpertsSpec(
            count=count,
            top_k=config.size("num_experts_per_tok", 8),
            intermediate_size=config.size("moe_intermediate_size", 768),
            renormalize=config.flag("norm_topk_prob"),
        )
        dense, step = config.items("mlp_only_layers", int), config.size("decoder_sparse_step", 1)
        layers = [
            layer if index in dense or (index + 1) % step else replace(layer, experts=experts)
            for index, layer in enumerate(spec.layers)
        ]
        return replace(spec, layers=tuple(layers))
