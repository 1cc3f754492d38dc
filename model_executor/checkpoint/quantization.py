"""What a checkpoint of safetensors declares about its quantization, and which tensors make up each weight."""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from model_executor.checkpoint.base import QUANTIZED, CheckpointError, TensorHeader

if TYPE_CHECKING:
    from model_executor.checkpoint.files import Checkpoint

Json = dict[str, Any]
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_MODELOPT_FILE, GPTQ_FILE, _AWQ_FILE = SIDE_FILES
_METHODS = ("compressed-tensors", "gptq", "awq", "fp8", "mxfp4")
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
# What is added to the name of a weight for the other tensors that belong to it.
_SUFFIXES = ("", "_packed", "_scale", "_scale_inv", "_shape", "_zero_point", "_g_idx", "_blocks", "_scales")
_GPTQ_PARTS = ("qweight", "qzeros", "scales", "g_idx")
# Calibrated scales of activations and of the cache. We find such scales as we go.
_CALIBRATED = (".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def unsupported(name: str, feature: object) -> CheckpointError:
    return CheckpointError(
        f"{name!r} is quantized with {feature!s:.200}, which is not supported. Use its unquantized model, "
        "with quantization int8, int4 or fp8 if you like, or a GGUF, GPTQ, AWQ or FP8 copy of it"
    )


def declared_quantization(checkpoint: "Checkpoint", overrides: Mapping[str, Any]) -> Json:
    """Empty if there is none. Otherwise its `quant_method` is one that we read, and any other is refused."""
    values = checkpoint.read_json("config.json") or {}
    changes = _section(overrides, "quantization_config")
    if "quantization_config" in overrides and not changes:
        return {}
    declared = _stored_declaration(checkpoint, values) | changes
    if not declared:
        return {}
    method = declared.get("quant_method")
    if method in ("auto-round", "intel/auto-round"):
        return _from_auto_round(checkpoint.name, declared)
    if method == "modelopt" or (method is None and "quant_algo" in declared):
        if (algorithm := declared.get("quant_algo")) not in _MODELOPT_FP8:
            raise unsupported(checkpoint.name, f"ModelOpt's {algorithm}")
        return {"quant_method": "fp8", "weight_block_size": [128, 128] if "_PB_" in algorithm else None}
    if method == "fbgemm_fp8":
        return {"quant_method": "fp8"}
    if method is None and "bits" in declared and "quantization" in values:
        raise unsupported(checkpoint.name, f"MLX's {declared['bits']}-bit format")
    if method is None and any(declared.get(f"load_in_{bits}bit") for bits in (4, 8)):
        method = "bitsandbytes"
    if method not in _METHODS:
        raise unsupported(checkpoint.name, method or "an unnamed method")
    return declared


def _section(values: Mapping[str, Any], key: str) -> Json:
    if not isinstance(section := values.get(key), Mapping | None):
        raise CheckpointError(f"config.json: {key} must be an object, not {section!r:.200}")
    return dict(section or {})


def _stored_declaration(checkpoint: "Checkpoint", values: Json) -> Json:
    text = values.get("text_config")
    found = (
        _section(values, "quantization_config")
        or _section(values, "compression_config")  # as early releases of compressed-tensors wrote it
        or (isinstance(text, Mapping) and _section(text, "quantization_config"))
        or (isinstance(values.get("quantization"), Mapping) and _section(values, "quantization"))
    )
    if found:
        return found
    if modelopt := checkpoint.side_json(_MODELOPT_FILE):
        settings = _section(modelopt, "quantization") or modelopt
        # Without an algorithm, only its cache is quantized.
        return {**settings, "quant_method": "modelopt"} if settings.get("quant_algo") else {}
    if gptq := checkpoint.side_json(GPTQ_FILE):
        return {"quant_method": "gptq", **gptq}
    if (awq := checkpoint.side_json(_AWQ_FILE)) and "w_bit" in awq:
        return {"quant_method": "awq", "bits": awq["w_bit"], "group_size": awq.get("q_group_size"), **awq}
    return {}


def _from_auto_round(name: str, declared: Json) -> Json:
    """It packs as GPTQ or AWQ does."""
    packing = str(declared.get("packing_format") or declared.get("backend") or "auto_round")
    if declared.get("data_type", "int") != "int" or declared.get("act_bits", 16) not in (16, 32, None):
        raise unsupported(
            name, f"AutoRound's {declared.get('data_type')} and {declared.get('act_bits')}-bit activations"
        )
    if "awq" in packing:
        return declared | {"quant_method": "awq"}
    is_first_version = "gptq" in packing and "gptqmodel" not in packing
    return declared | {"quant_method": "gptq", "checkpoint_format": "gptq" if is_first_version else "gptq_v2"}


def gptq_sizes(layer: str, headers: Mapping[str, TensorHeader]) -> tuple[int, int, int]:
    """The features, inputs and bits of a GPTQ or AWQ layer. AWQ packs the features, and GPTQ the inputs."""
    shapes = [
        headers[name].shape if (name := f"{layer}.{part}") in headers else () for part in _GPTQ_PARTS[:3]
    ]
    if all(len(shape) == 2 and min(shape) > 0 for shape in shapes):
        (rows, columns), (_, zero_words), (_, features) = shapes
        if bits := zero_words * 32 // features:
            return features, rows * 32 // bits if columns == features else rows, bits
    raise CheckpointError(
        f"{layer} needs the matrices qweight, qzeros and scales, but has {json.dumps(shapes)}"
    )


def as_weights(
    headers: Mapping[str, TensorHeader], packed_bits: Callable[[], int]
) -> dict[str, TensorHeader]:
    """The tensors of a quantized layer become one, with the name and the shape that its weight would have."""
    shapes: dict[str, tuple[int, ...]] = {}
    parts = set()
    for name, header in headers.items():
        if name.endswith(".qweight"):
            layer = name.removesuffix(".qweight")
            shapes[f"{layer}.weight"] = gptq_sizes(layer, headers)[:2]
            parts |= {f"{layer}.{part}" for part in _GPTQ_PARTS}
        elif name.endswith("_blocks") and len(header.shape) == 4 and f"{name[:-7]}_scales" in headers:
            experts, features, blocks, block_bytes = header.shape
            shapes[name.removesuffix("_blocks")] = experts, blocks * block_bytes * 2, features
        elif name.endswith(("_scale", "_scale_inv")):
            weight = name.removesuffix("_inv").removesuffix("_scale")
            if (packed := headers.get(f"{weight}_packed")) and len(packed.shape) == 2:
                shapes[weight] = packed.shape[0], packed.shape[1] * 32 // packed_bits()
            elif weight in headers and (weight.endswith(".weight") or headers[weight].dtype == "F8_E4M3"):
                shapes[weight] = headers[weight].shape
    if not shapes:
        return dict(headers)
    parts |= {weight + suffix for weight in shapes for suffix in _SUFFIXES}
    plain = {
        name: each for name, each in headers.items() if name not in parts and not name.endswith(_CALIBRATED)
    }
    return plain | {weight: TensorHeader(shape, QUANTIZED) for weight, shape in shapes.items()}


def fewest_packed_bits(declared: Json) -> int:
    """Of a compressed-tensors checkpoint."""
    groups = _section(declared, "config_groups")
    widths = (_section(_section(groups, name), "weights").get("num_bits") for name in groups)
    return min((bits for bits in widths if type(bits) is int and bits > 0), default=8)
