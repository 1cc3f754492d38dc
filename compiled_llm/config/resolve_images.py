"""Decides whether an engine takes images, and checks what their processor is told."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from compilation.errors import ConfigError, suggest
from compiled_llm.config.settings import Settings
from model_executor.attention.backends import LOOKING_AHEAD, AttentionBackend
from model_executor.checkpoint import Checkpoint
from model_executor.config import ModelConfig
from model_executor.models.registry import read_config
from model_executor.models.vision.detection import has_vision, obstacle_to_images
from model_executor.models.vision.spec import Family, VisionSpec

logger = logging.getLogger(__name__)

_MOST_PIXELS = 1 << 24
# What can be set: a switch, a number up to a bound, or an object. A client may set these too, and any other
# would not suit the tower, or would let a small image take any amount of memory.
_PROCESSOR_OPTIONS: dict[Family, dict[str, Any]] = {
    "idefics3": {"size": {"longest_edge": 4096}, "do_image_splitting": bool},
    "gemma3": {
        "do_pan_and_scan": bool,
        "pan_and_scan_min_crop_size": 4096,
        "pan_and_scan_max_num_crops": 64,
        "pan_and_scan_min_ratio_to_activate": 200.0,
    },
    "llava": {},
    "qwen": {
        "size": {"shortest_edge": _MOST_PIXELS, "longest_edge": _MOST_PIXELS},
        "min_pixels": _MOST_PIXELS,
        "max_pixels": _MOST_PIXELS,
    },
}


def allow_images_if_possible(settings: Settings, checkpoint: Checkpoint) -> None:
    """Comes before the model's spec is read, since that has a tower only if images are allowed."""
    if folder := settings["allowed_local_media_path"]:
        if not os.path.isdir(folder):
            raise ConfigError(f"allowed_local_media_path must be a folder; got {folder!r}")
        settings.refine("allowed_local_media_path", os.path.abspath(folder))
    model = settings.build(ModelConfig)
    is_wanted = model.most_images and has_vision(read_config(checkpoint, model.hf_overrides))
    if is_wanted and (obstacle := obstacle_to_images(checkpoint, model, settings["load_format"] == "dummy")):
        _turn_off(settings, obstacle, logging.INFO)


def resolve_images(settings: Settings, vision: VisionSpec | None, attention: AttentionBackend) -> None:
    if vision is None:
        return
    check_processor_options(vision.family, settings["mm_processor_kwargs"])
    if vision.looks_ahead and LOOKING_AHEAD not in attention.features:
        _turn_off(settings, f"attention_backend {attention.name} cannot let an image's tokens see each other")


def check_processor_options(family: Family, options: Any) -> None:
    _check("mm_processor_kwargs", options, _PROCESSOR_OPTIONS[family])


def _check(name: str, value: Any, allowed: Any) -> None:
    if allowed is bool:
        if type(value) is not bool:
            raise ConfigError(f"{name} must be true or false; got {value!r:.80}")
    elif not isinstance(allowed, dict):
        if type(value) not in (int, type(allowed)) or not 1 <= value <= allowed:
            raise ConfigError(f"{name} must be a number from 1 to {allowed}; got {value!r:.80}")
    elif not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be an object; got {value!r:.80}")
    else:
        for key, item in value.items():
            if key not in allowed:
                raise ConfigError(
                    f"{name} cannot set {key!r:.80} for this model, which takes "
                    f"{', '.join(allowed) or 'nothing there'}{suggest(str(key)[:80], allowed)}"
                )
            _check(f"{name}.{key}", item, allowed[key])


def _turn_off(settings: Settings, reason: str, level: int = logging.WARNING) -> None:
    if settings["limit_mm_per_prompt"].get("image"):
        raise ConfigError(f"limit_mm_per_prompt allows images, but this model can take none: {reason}")
    logger.log(level, "This engine takes no images: %s.", reason)
    settings.override("language_model_only", True, "model")
