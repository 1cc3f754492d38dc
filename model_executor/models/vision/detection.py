"""Reads from a checkpoint whether and how its model takes images. The defaults are those of Transformers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from model_executor.checkpoint import QUANTIZED, Checkpoint, CheckpointError
from model_executor.checkpoint.files import PROCESSOR_FILES
from model_executor.config import ModelConfig
from model_executor.models.hf_config import ACTIVATIONS, HFConfig, UnsupportedError, malformed
from model_executor.models.registry import read_config
from model_executor.models.vision.spec import VisionSpec

_ACTIVATIONS = ACTIVATIONS | {"gelu": "gelu", "relu": "relu", "quick_gelu": "quick_gelu"}
_SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_CLIP = _SIGLIP | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_IDEFICS = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
# Transformers has moved these towers, and reads a checkpoint of any age.
_TOWERS = tuple(f"{outer}vision_tower.{inner}" for inner in ("vision_model.", "") for outer in ("model.", ""))
_PROJECTORS = ("model.multi_modal_projector.", "multi_modal_projector.")


def find_vision(checkpoint: Checkpoint, model: ModelConfig, is_dummy: bool) -> VisionSpec | None:
    """None if the engine is to take no images. Raises UnsupportedError if the checkpoint's cannot be."""
    if not model.most_images or not has_vision(checkpoint, model):
        return None
    values = read_config(checkpoint, model.hf_overrides)
    try:
        vision = _READERS[values["model_type"]](HFConfig(values, values["model_type"]))
    except CheckpointError as error:  # The text model may be sound.
        raise UnsupportedError(str(error)) from None
    if vision.hidden_size % (vision.num_heads * (4 if vision.rope_theta else 1)):
        raise UnsupportedError(f"its tower's hidden_size does not suit its {vision.num_heads} heads")
    if is_dummy:
        return vision
    headers = {name: header for name, header in checkpoint.tensor_headers().items() if vision.owns(name)}
    if any(header.dtype == QUANTIZED for header in headers.values()):
        raise UnsupportedError("its vision tower is stored quantized")

    def stored_first(prefixes: tuple[str, ...]) -> tuple[str, ...]:
        found = [prefix for prefix in prefixes if any(name.startswith(prefix) for name in headers)]
        if not found:
            raise UnsupportedError(f"its weights have no tensor under {prefixes[0]}")
        return tuple(dict.fromkeys([found[0], *prefixes]))

    return replace(
        vision,
        tower_prefixes=stored_first(vision.tower_prefixes),
        projector_prefixes=stored_first(vision.projector_prefixes),
    )


def has_vision(checkpoint: Checkpoint, model: ModelConfig) -> bool:
    """Whether config.json names a family that has a tower here."""
    values = {} if checkpoint.gguf_files else read_config(checkpoint, model.hf_overrides)
    named = HFConfig(values, "").items("architectures", str)
    is_whole = any(name.endswith("ForConditionalGeneration") for name in named)
    return is_whole and str(values.get("model_type")) in _READERS


def obstacle_to_images(checkpoint: Checkpoint, model: ModelConfig, is_dummy: bool) -> str | None:
    """Why the checkpoint can take no images, whatever `limit_mm_per_prompt` says."""
    if checkpoint.gguf_files:
        return "it is a GGUF file"
    if not has_vision(checkpoint, model):
        if "vision_config" not in read_config(checkpoint, model.hf_overrides):
            return "it reads only text"
        return f"only these types are built for them: {', '.join(_READERS)}"
    is_here = any((checkpoint.folder / name).is_file() for name in PROCESSOR_FILES)  # spares a request
    if not (is_here or any(map(checkpoint.file, PROCESSOR_FILES))):
        return f"it has no {' or '.join(PROCESSOR_FILES)}"
    try:
        find_vision(checkpoint, replace(model, limit_mm_per_prompt={}, language_model_only=False), is_dummy)
    except UnsupportedError as error:
        return str(error)
    return None


def _activation(config: HFConfig, key: str, default: str) -> str:
    if not isinstance(name := config.get(key, default), str) or name not in _ACTIVATIONS:
        raise UnsupportedError(f"the {key} {name!r} is not supported in a vision tower")
    return _ACTIVATIONS[name]


def _image_token(config: HFConfig, default: int) -> int:
    return config.size("image_token_id", config.size("image_token_index", default, least=0), least=0)


def _fixed_grid(tower: HFConfig, defaults: Mapping[str, Any], **more: Any) -> VisionSpec:
    tower = tower.with_defaults(**defaults)
    if tower.size("num_channels", 3) != 3:
        raise UnsupportedError("its vision tower does not take three colours")
    return VisionSpec(
        hidden_size=tower.size("hidden_size"),
        intermediate_size=tower.size("intermediate_size"),
        num_heads=tower.size("num_attention_heads"),
        activation=_activation(tower, "hidden_act", ""),
        norm_eps=tower.number("layer_norm_eps"),
        patch_size=tower.size("patch_size"),
        side=tower.size("image_size") // tower.size("patch_size"),
        taps=(tower.size("num_hidden_layers"),),
        **{"tower_prefixes": _TOWERS, "projector_prefixes": _PROJECTORS, **more},
    )


def _merged(vision: VisionSpec, merge: int) -> VisionSpec:
    if not merge or vision.side % merge:
        raise UnsupportedError(f"its rows of {vision.side} patches do not merge evenly into tokens")
    return replace(vision, merge=merge)


def _idefics3(config: HFConfig) -> VisionSpec:
    vision = _fixed_grid(
        config.section("vision_config"),
        _IDEFICS,
        family="idefics3",
        image_token_id=_image_token(config, 128257),
        tower_prefixes=("model.vision_model.",),
        projector_prefixes=("model.connector.",),
    )
    return _merged(vision, config.size("scale_factor", 2))


def _gemma3(config: HFConfig) -> VisionSpec:
    token = _image_token(config, 262144)
    vision = _fixed_grid(config.section("vision_config"), _SIGLIP, family="gemma3", image_token_id=token)
    return _merged(vision, vision.side // math.isqrt(config.size("mm_tokens_per_image", 256)))


def _llava(config: HFConfig) -> VisionSpec:
    tower = config.section("vision_config")
    kind = tower.get("model_type", "clip_vision_model")
    if kind not in ("clip_vision_model", "siglip_vision_model") or not tower.values:
        raise UnsupportedError(
            f"its vision tower is a {kind if tower.values else 'default'}, not CLIP or SigLIP"
        )
    vision = _fixed_grid(
        tower,
        _CLIP if kind == "clip_vision_model" else _SIGLIP,
        family="llava",
        image_token_id=_image_token(config, 32000),
        has_class_token=kind == "clip_vision_model",
        drops_first_row=config.get("vision_feature_select_strategy", "default") == "default",
        projector_activation=_activation(config, "projector_hidden_act", "gelu"),
        projector_bias=config.flag("multimodal_projector_bias", True),
    )
    (depth,), chosen = vision.taps, config.get("vision_feature_layer", -2)
    layers = chosen if isinstance(chosen, list) else [chosen]
    if not layers or not all(type(each) is int and -depth - 1 <= each <= depth for each in layers):
        raise malformed("vision_feature_layer", f"among the tower's {depth} layers", chosen)
    if not any(taps := tuple(each % (depth + 1) for each in layers)):
        raise UnsupportedError("its vision_feature_layer comes before the tower's first layer")
    return replace(vision, taps=taps)


def _qwen(config: HFConfig) -> VisionSpec:
    tower, text = config.section("vision_config"), config.section("text_config")
    is_3_5, depth = config.architecture.startswith("qwen3_5"), tower.size("depth", 27)
    deep = tower.with_defaults(deepstack_visual_indexes=[8, 16, 24]).items("deepstack_visual_indexes", int)
    deep = [] if is_3_5 else deep
    if deep != sorted(set(deep)) or not all(0 <= each < depth for each in deep):
        raise UnsupportedError(f"its deepstack_visual_indexes do not ascend within its {depth} layers")
    rope = text.section("rope_scaling" if text.get("rope_scaling") else "rope_parameters")
    sections = rope.items("mrope_section", int) or ([11, 11, 10] if is_3_5 else [24, 20, 20])
    if len(sections) != 3:
        raise malformed("mrope_section", "three numbers", sections)
    return VisionSpec(
        family="qwen",
        image_token_id=_image_token(config, 248056 if is_3_5 else 151655),
        hidden_size=tower.size("hidden_size", 1152),
        intermediate_size=tower.size("intermediate_size", 4304),
        num_heads=tower.size("num_heads", 16),
        activation=_activation(tower, "hidden_act", "gelu_pytorch_tanh"),
        norm_eps=1e-6,
        patch_size=tower.size("patch_size", 16),
        side=math.isqrt(tower.size("num_position_embeddings", 2304)),
        taps=(depth, *(each + 1 for each in deep)),
        merge=tower.size("spatial_merge_size", 2),
        frames=tower.size("temporal_patch_size", 2),
        rope_theta=tower.section("rope_parameters").number("rope_theta", 10000),
        rope_sections=tuple(sections),
        tower_prefixes=("model.visual.", "visual."),
        projector_prefixes=("model.visual.", "visual."),
    )


_READERS: dict[str, Callable[[HFConfig], VisionSpec]] = {
    "gemma3": _gemma3,
    "idefics3": _idefics3,
    "llava": _llava,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), _qwen),
    "smolvlm": _idefics3,
}
