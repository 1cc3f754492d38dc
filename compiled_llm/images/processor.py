"""Runs the checkpoint's own processor on one image, with Transformers' Pillow code."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from compiled_llm.requests.inputs import RequestError
from model_executor.checkpoint import CheckpointError
from model_executor.models.vision.spec import VisionSpec
from model_executor.step import Tile

# SmolVLM's own class writes the same prompts as Idefics3's, but needs another package for its videos.
_CLASSES = {
    "idefics3": "Idefics3Processor",
    "gemma3": "Gemma3Processor",
    "llava": "LlavaProcessor",
    "qwen": "Qwen3VLProcessor",
}


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    # What replaces its placeholder in a prompt.
    text: str = field(repr=False)
    tiles: tuple[Tile, ...] = field(repr=False)
    # Of the model that it was made for.
    vision: VisionSpec = field(repr=False)
    size: tuple[int, int]

    @property
    def num_tokens(self) -> int:
        return sum(tile.num_tokens for tile in self.tiles)

    @property
    def nbytes(self) -> int:
        return sum(tile.pixels.nbytes for tile in self.tiles)


class Processor:
    def __init__(self, name: str, folder: Path, tokenizer: Any, vision: VisionSpec) -> None:
        self._vision = vision
        try:
            self._theirs = _load(folder, tokenizer, vision)
        except Exception as error:  # Its classes may raise anything.
            raise CheckpointError(f"cannot load the image processor of {name!r}: {error}") from error
        # What stands for an image in a prompt, and what a chat template writes for one.
        self.placeholder: str = self._theirs.image_token
        opening, closing = (getattr(self._theirs, f"vision_{each}_token", "") for each in ("start", "end"))
        self.in_chat = f"{opening}{self.placeholder}{closing}"
        self._levels = _levels(self._theirs.image_processor)

    def __call__(self, image: Any, options: Mapping[str, Any]) -> ProcessedImage:
        """Pixels stay bytes, a quarter of the size, and the tower looks up what each one stands for."""
        fixed = {"do_rescale": False, "do_normalize": False, "add_special_tokens": False}
        if self._vision.family == "idefics3":  # Its tiles have one size, so padding only costs time.
            fixed["do_pad"] = False
        try:
            made = self._theirs(
                images=[image],
                text=[self.placeholder],
                return_text_replacement_offsets=True,
                **self._with_whole_size(options) | fixed,
            )
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise RequestError(f"the model's processor refuses it: {error!s:.300}") from error
        if self._vision.family == "qwen":
            _, rows, columns = map(int, made["image_grid_thw"][0])
            tiles = [self._tile(np.asarray(made["pixel_values"]), (rows, columns))]
        else:
            pictures = made["pixel_values"][0] if self._vision.family == "idefics3" else made["pixel_values"]
            tiles = [self._tile(self._patches(each), (self._vision.side,) * 2) for each in pictures]
        text = made["text_replacement_offsets"][0][0]["replacement"]
        processed = ProcessedImage(text, tuple(tiles), self._vision, image.size)
        if (count := list(made["input_ids"][0]).count(self._vision.image_token_id)) != processed.num_tokens:
            raise RequestError(
                f"the model's processor gives it {count} tokens, but by config.json the tower makes "
                f"{processed.num_tokens}"
            )
        return processed

    def _with_whole_size(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Qwen's bounds on the pixels have two names each, and one that is left out keeps its value."""
        others = dict(options)
        if self._vision.family != "qwen":
            return others
        size = dict(self._theirs.image_processor.size) | dict(others.pop("size", {}))
        most = others.pop("max_pixels", size["longest_edge"])
        least = others.pop("min_pixels", size["shortest_edge"])
        return others | {"size": {"shortest_edge": min(least, most), "longest_edge": most}}

    def _patches(self, picture: Any) -> Any:
        """From [channels, height, width]."""
        patch, merge, side = self._vision.patch_size, self._vision.merge, self._vision.side
        if [size // patch for size in picture.shape[1:]] != [side, side]:
            raise RequestError(
                f"the model's processor makes {list(picture.shape[1:])} pixels of it, but by config.json the "
                f"tower takes {side * patch} a side"
            )
        axis = (side // merge, merge, patch)
        cut = picture[:, : side * patch, : side * patch].reshape(3, *axis, *axis)
        return cut.transpose(1, 4, 2, 5, 0, 3, 6)

    def _tile(self, patches: Any, grid: tuple[int, int]) -> Tile:
        vision = self._vision
        shape = (grid[0] * grid[1], 3, vision.frames * vision.patch_size**2)
        if patches.size != np.prod(shape) or grid[0] % vision.merge or grid[1] % vision.merge:
            raise RequestError("the model's processor cuts other patches than config.json says")
        pixels = np.array(patches, np.uint8, order="C").reshape(shape)
        digest = hashlib.sha256(repr(grid).encode() + self._levels.tobytes())
        digest.update(pixels.data)
        sizes = vision.num_tokens(grid), vision.num_positions(grid)
        return Tile(digest.digest(), pixels, self._levels, grid, *sizes)


def _load(folder: Path, tokenizer: Any, vision: VisionSpec) -> Any:
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    class WithoutVideos(getattr(transformers, _CLASSES[vision.family])):  # type: ignore[misc]
        """The processors of videos need torchvision."""

        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

    theirs = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    return WithoutVideos.from_pretrained(folder, tokenizer=tokenizer, image_processor=theirs)


def _levels(theirs: Any) -> Any:
    """[channels, 256]: what the processor would make of each byte."""
    values = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    values = theirs.rescale(values, theirs.rescale_factor) if theirs.do_rescale else values
    values = theirs.normalize(values, theirs.image_mean, theirs.image_std) if theirs.do_normalize else values
    return np.array(values[:, 0], np.float32)
