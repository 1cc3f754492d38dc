"""Decides whether an engine takes images."""

import logging
import os

from compilation.errors import ConfigError
from compiled_llm.config.settings import Settings
from model_executor.attention.backends import LOOKING_AHEAD, AttentionBackend
from model_executor.checkpoint import Checkpoint
from model_executor.config import ModelConfig
from model_executor.models.vision.detection import has_vision, obstacle_to_images
from model_executor.models.vision.processor_options import check_processor_options
from model_executor.models.vision.spec import VisionSpec

logger = logging.getLogger(__name__)


def allow_images_if_possible(settings: Settings, checkpoint: Checkpoint) -> None:
    """Comes before the model's spec is read, since that has a tower only if images are allowed."""
    if folder := settings["allowed_local_media_path"]:
        if not os.path.isdir(folder):
            raise ConfigError(f"allowed_local_media_path must be a folder; got {folder!r}")
        settings.refine("allowed_local_media_path", os.path.abspath(folder))
    model = settings.build(ModelConfig)
    is_wanted = model.most_images and has_vision(checkpoint, model)
    if is_wanted and (obstacle := obstacle_to_images(checkpoint, model, settings["load_format"] == "dummy")):
        _turn_off(settings, obstacle, logging.INFO)


def resolve_images(settings: Settings, vision: VisionSpec | None, attention: AttentionBackend) -> None:
    if vision is None:
        return
    check_processor_options(vision.family, settings["mm_processor_kwargs"])
    if vision.looks_ahead and LOOKING_AHEAD not in attention.features:
        _turn_off(settings, f"attention_backend {attention.name} cannot let an image's tokens see each other")


def _turn_off(settings: Settings, reason: str, level: int = logging.WARNING) -> None:
    if settings["limit_mm_per_prompt"].get("image"):
        raise ConfigError(f"limit_mm_per_prompt allows images, but this model can take none: {reason}")
    logger.log(level, "This engine takes no images: %s.", reason)
    settings.override("language_model_only", True, "model")
