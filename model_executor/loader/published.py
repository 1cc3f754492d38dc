"""The formats of a GPTQ, AWQ, FP8 or MXFP4 checkpoint. Its tensors tell which layers have which."""

import json
from collections.abc import Mapping
from dataclasses import replace

from compilation.ops.quantized import BLOCK
from model_executor.checkpoint import QUANTIZED, Checkpoint, CheckpointError, TensorHeader
from model_executor.checkpoint.quantization import gptq_sizes, unsupported
from model_executor.formats.integers import Scheme
from model_executor.loader.stored import ListedLayers
from model_executor.models.hf_config import HFConfig

MXFP4 = Scheme(4, BLOCK, "uint8", True, levels="e2m1", scaling="exponent")
FP8 = Scheme(8, 0, "float32", True, levels="e4m3")
_GPTQ_BITS = (2, 3, 4, 8)
Headers = Mapping[str, TensorHeader]


def declared_scheme(name: str, config: HFConfig) -> Scheme:
    """That of most layers. Refuses what we cannot read, from the config alone."""
    method = config.get("quant_method")
    if method == "mxfp4":
        return MXFP4
    if method == "fp8":
        if (kind := config.get("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
            raise unsupported(name, f"FP8 of the kind {kind}")
        return replace(FP8, group=_group(name, _block_size(name, config)[1]))
    if method == "awq" and (version := str(config.get("version", "gemm")).lower()) != "gemm":
        raise unsupported(name, f"AWQ's {version} layout")
    layout = "marlin" if config.get("is_marlin_format") else _gptq_layout(config)
    if method == "gptq" and layout not in ("gptq", "gptq_v2"):
        raise unsupported(name, f"GPTQ's {layout} layout")
    if (packed_in := config.get("pack_dtype", "int32")) != "int32":
        raise unsupported(name, f"codes packed in {packed_in}")
    if config.get("adapter") or config.get("rotation"):
        raise unsupported(name, "an adapter or a rotation")
    # Settings for single layers go by several keys.
    is_symmetric = (
        method == "gptq"
        and config.flag("sym", True)
        and '"sym": false' not in json.dumps(config.values, default=str)
    )
    scheme = Scheme(4, 0, "float16", False, scaling="plain" if is_symmetric else "zero")
    return _sized(name, scheme, method, config.size("bits", 4), config.size("group_size", 128, least=-1))


def _gptq_layout(config: HFConfig) -> object:
    return config.get("checkpoint_format", config.get("format", "gptq"))


def _block_size(name: str, config: HFConfig) -> list[int]:
    size = config.items("weight_block_size", int) or [1, 0]
    if len(size) != 2 or size[0] < 1:
        raise unsupported(name, f"blocks of {size}")
    return size


def _group(name: str, size: int) -> int:
    if size > 0 and size % BLOCK:
        raise unsupported(name, f"a group_size of {size} (not a multiple of {BLOCK})")
    return max(size, 0)


def _sized(name: str, scheme: Scheme, method: str, bits: int, group: int) -> Scheme:
    if bits not in (_GPTQ_BITS if method == "gptq" else (4,)):
        raise unsupported(name, f"{bits}-bit {method.upper()}")
    return replace(scheme, bits=max(bits, 4), group=_group(name, group))


def published_layers(
    checkpoint: Checkpoint, config: HFConfig, prefixes: tuple[str, ...], head: str
) -> ListedLayers:
    method, usual = config.get("quant_method"), declared_scheme(checkpoint.name, config)
    stored = checkpoint.stored_headers
    for name in stored:
        # AWQ divides the GELU of Falcon, StarCoder and others by these, and multiplies the next matrix.
        if name.endswith(".scales") and not any(
            f"{name[:-7]}.{part}" in stored for part in ("qweight", "qzeros")
        ):
            raise unsupported(checkpoint.name, f"scales for an activation function ({name})")
    formats = {
        name.removesuffix(".weight"): _scheme_of(checkpoint.name, name, stored, method, usual)
        for name, header in checkpoint.tensor_headers().items()
        if header.dtype == QUANTIZED
    }
    return ListedLayers(
        method,
        prefixes,
        head,
        formats=formats,
        lowers_zeros=method == "gptq" and _gptq_layout(config) == "gptq",
        block_features=_block_size(checkpoint.name, config)[0],
    )


def _scheme_of(model: str, weight: str, headers: Headers, method: str, usual: Scheme) -> Scheme:
    layer = weight.removesuffix(".weight")
    telling = {"fp8": weight, "mxfp4": f"{weight}_blocks"}.get(method, f"{layer}.qweight")
    if telling not in headers:
        raise CheckpointError(f"config.json of {model!r} says {method}, but {weight} is quantized otherwise")
    if method not in ("gptq", "awq"):
        return usual
    (_, depth, bits), scales = gptq_sizes(layer, headers), headers[f"{layer}.scales"]
    groups = scales.shape[0]
    is_usual = usual.group and -(-depth // usual.group) == groups
    scheme = replace(usual, scale_dtype="float16" if scales.dtype == "F16" else "float32")
    return _sized(
        model, scheme, method, bits, usual.group if is_usual else 0 if groups == 1 else depth // groups
    )
