"""Reads a request's images, and makes room for them in its prompt."""

import hashlib
import json
import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from compilation.errors import ConfigError
from compiled_llm.config.engine import EngineConfig
from compiled_llm.requests.inputs import ContextLengthError, RequestError
from compiled_llm.tokenizer import Tokenizer
from model_executor.checkpoint import Checkpoint
from model_executor.checkpoint.files import PROCESSOR_FILES
from model_executor.models.vision.processor_options import check_processor_options
from model_executor.models.vision.spec import VisionSpec
from model_executor.step import PlacedTile

if TYPE_CHECKING:
    from compiled_llm.images.processor import ProcessedImage, Processor

# Decoding takes far more memory than a request's bytes, so only so many images do it at once.
_DECODED_AT_ONCE = 2
# Hundreds of huge, plain images fit one request, and may take few tokens but seconds each to decode.
MAX_PROMPT_PIXELS = 2**31


class ImageReader:
    """Safe on any thread. Transformers and Pillow are imported when the first image comes."""

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer, vision: VisionSpec
    ) -> None:
        self.vision, self._config = vision, config.model_config
        self._checkpoint, self._tokenizer = checkpoint, tokenizer
        self._cache: LRUCache[Any, ProcessedImage] = LRUCache(
            int(self._config.mm_processor_cache_gb * 2**30), lambda image: image.nbytes
        )
        self._lock, self._decoding = threading.Lock(), threading.Semaphore(_DECODED_AT_ONCE)
        self._processor: Processor | None = None

    @property
    def processor(self) -> "Processor":
        from compiled_llm.images.processor import Processor

        with self._lock:
            if self._processor is None:
                files, theirs = self._checkpoint, self._tokenizer.transformers_tokenizer
                for name in PROCESSOR_FILES:
                    files.file(name)
                self._processor = Processor(files.name, files.folder, theirs, self.vision)
            return self._processor

    @property
    def reserved_tokens(self) -> set[str]:
        """Those that only images may bring into a prompt that has any."""
        return {self.processor.placeholder, self._tokenizer.decode([self.vision.image_token_id])} - {""}

    def read(self, sources: Sequence[Any], options: Any, salt: str | None) -> list["ProcessedImage"]:
        """`options` are the request's `mm_processor_kwargs`. Only requests with one salt share any work."""
        if len(sources) > (limit := self._config.most_images):
            raise RequestError(
                f"the prompt has {len(sources)} images, and limit_mm_per_prompt allows {limit}"
            )
        try:
            check_processor_options(self.vision.family, {} if options is None else options)
        except ConfigError as error:
            raise RequestError(str(error), "mm_processor_kwargs") from None
        images, num_tokens, num_pixels, longest = [], 0, 0, self._config.max_model_len or 0
        for number, source in enumerate(sources, 1):
            try:
                images.append(self._read_one(source, options or {}, salt))
            except RequestError as error:
                raise RequestError(f"image {number} is refused: {error}") from None
            if (num_pixels := num_pixels + math.prod(images[-1].size)) > MAX_PROMPT_PIXELS:
                raise RequestError(
                    f"the prompt's first {number} images have {num_pixels} pixels, and all together may have "
                    f"{MAX_PROMPT_PIXELS}; send fewer or smaller ones"
                )
            if (num_tokens := num_tokens + images[-1].num_tokens) >= longest:
                raise ContextLengthError(
                    f"the prompt's images take at least {num_tokens} tokens, but max_model_len is {longest}; "
                    "send fewer, or have mm_processor_kwargs make them smaller",
                    num_tokens,
                    longest,
                )
        return images

    def encode(self, text: str, images: Sequence["ProcessedImage"], add_special_tokens: bool) -> list[int]:
        """The text has a placeholder for each image."""
        first, *others = text.split(self.processor.placeholder)
        self._require_placeholders(len(others), len(images))
        rest = "".join(image.text + after for image, after in zip(images, others, strict=True))
        return self._tokenizer.encode(first + rest, add_special_tokens)

    def expand(self, token_ids: list[int], images: Sequence["ProcessedImage"]) -> list[int]:
        """The ids have a placeholder for each image, or all of the images' tokens already."""
        if token_ids.count(self.vision.image_token_id) == sum(image.num_tokens for image in images):
            return token_ids
        placeholder, waiting = self._tokenizer.token_id(self.processor.placeholder), iter(images)
        self._require_placeholders(sum(each == placeholder for each in token_ids), len(images))
        expanded = []
        for each in token_ids:
            expanded += self._tokenizer.encode(next(waiting).text, False) if each == placeholder else [each]
        return expanded

    def place(self, token_ids: list[int], images: Sequence["ProcessedImage"], salt: Any) -> list[PlacedTile]:
        token, placed, end = self.vision.image_token_id, [], 0
        if (count := token_ids.count(token)) != (wanted := sum(image.num_tokens for image in images)):
            raise RequestError(
                f"the prompt has {count} of the token {self._tokenizer.decode([token])}, but its images take "
                f"{wanted}; the text must not hold that token itself"
            )
        for tile in (tile for image in images for tile in image.tiles):
            key = hashlib.sha256(tile.digest + repr(salt).encode()).digest()
            placed.append(PlacedTile(start := token_ids.index(token, end), key, tile))
            if token_ids[start : (end := placed[-1].end)] != [token] * tile.num_tokens:
                raise RequestError(
                    f"the prompt's image tokens from position {start} on do not fit its images"
                )
        return placed

    def _require_placeholders(self, count: int, num_images: int) -> None:
        if count != num_images:
            raise RequestError(
                f"the prompt has {count} of the placeholder {self.processor.placeholder} for {num_images} "
                "images, and needs one for each. In a chat, the template writes them"
            )

    def _read_one(self, source: Any, options: Mapping[str, Any], salt: str | None) -> "ProcessedImage":
        from compiled_llm.images.decoding import open_image, pixel_digest, upright_rgb
        from compiled_llm.images.processor import ProcessedImage
        from compiled_llm.images.sources import read_source

        if isinstance(source, ProcessedImage):
            if source.vision != self.vision or options:
                raise RequestError("it has been processed already, for another model or other settings")
            return source
        if isinstance(source, str | os.PathLike):
            source = read_source(source, self._config)
        source = bytes(source) if isinstance(source, bytearray | memoryview) else source
        options = {**self._config.mm_processor_kwargs, **options}
        settings = json.dumps(options, sort_keys=True, default=dict)
        with self._decoding:
            image = open_image(source, self._config.max_image_pixels)
            upright = None if isinstance(source, bytes) else upright_rgb(image)
            digest = hashlib.sha256(source).digest() if upright is None else pixel_digest(upright)
            key = (upright is None, digest, settings, repr(salt))
            with self._lock:
                processed = self._cache.get(key)
            if processed is None:
                upright = upright or upright_rgb(image)
                processed = self.processor(upright, options)
        if processed.nbytes <= self._cache.maxsize:
            with self._lock:
                self._cache[key] = processed
        return processed
