"""Quantized copies of a checkpoint, written by the compressed-tensors library itself."""

import torch

from tests.support.checkpoints import edited_copy, save_byte_tokenizer


def group(targets=("Linear",), inputs=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


@torch.no_grad()
def compress(model, groups, ignore=("lm_head",), stored_as=None):
    """`groups` are config_groups: a preset's name with its targets, or any name with a `group`."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            if block := scheme.weights.block_structure:
                shared = layer.weight.unfold(0, block[0], block[0]).unfold(1, block[1], block[1]).flatten(2)
            else:
                shared = layer.weight.reshape(*layer.weight_scale.shape, -1)
            scales, zeros = calculate_qparams(shared.amin(-1), shared.amax(-1), scheme.weights)
            layer.weight_scale.copy_(scales)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model, stored_as)
    compressor.compress_model(model)
    return compressor


def in_fp32(source):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def save_compressed(source, folder, groups, **options):
    model = in_fp32(source)
    compressor = compress(model, groups, **options)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    save_byte_tokenizer(folder)
    return str(folder)


def as_linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.detach().clone()
    return layer


def save_compressed_experts(source, folder, groups):
    """Returns it, and the same weights unquantized. The library skips stacked experts, so they are split."""
    model, names = in_fp32(source), ("gate_proj", "up_proj", "down_proj")
    for mlp in (layer.mlp for layer in model.model.layers):
        mlp.experts = torch.nn.ModuleList(
            torch.nn.ModuleDict(zip(names, map(as_linear, (*gate_up.chunk(2), down)), strict=True))
            for gate_up, down in zip(mlp.experts.gate_up_proj, mlp.experts.down_proj, strict=True)
        )
    compressor = compress(model, groups)
    compressed = edited_copy(source, folder / "compressed", tensors=lambda _: model.state_dict())
    compressor.update_config(compressed)
    compressor.decompress_model(model)
    weights = {name: weight for name, weight in model.state_dict().items() if name.endswith(".weight")}
    return compressed, edited_copy(source, folder / "plain", tensors=lambda _: weights)
