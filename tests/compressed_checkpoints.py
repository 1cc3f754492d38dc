"""Quantized copies of a checkpoint, written by the compressed-tensors library itself."""

import torch

from tests.checkpoints import save_byte_tokenizer


def group(targets=("Linear",), inputs=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


@torch.no_grad()
def save_compressed(source, folder, groups, ignore=("lm_head",), stored_as=None):
    """`groups` are config_groups: a preset's name with its targets, or any name with a `group`."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            shared = layer.weight.reshape(*layer.weight_scale.shape, -1)
            scales, zeros = calculate_qparams(shared.amin(-1), shared.amax(-1), scheme.weights)
            layer.weight_scale.copy_(scales)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model, stored_as)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    save_byte_tokenizer(folder)
    return str(folder)
