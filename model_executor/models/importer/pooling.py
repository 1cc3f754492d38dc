"""Makes a model that pools look like one that gives a row of logits for each token, which can be proved.

The row is the hidden state. A classifier's head follows it behind a seam, as if each token were a whole text.
The engine pools at that seam.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from model_executor.models.importer import transformers_internals as hf
from model_executor.models.importer.seams import POOL
from model_executor.models.pooling.spec import Encoder


class PoolingAdapter:
    def __init__(self, model: Any, has_head: bool) -> None:
        self._model, self._base, self.has_head = model, model.base_model, has_head
        self._config = model.config.get_text_config()
        self._vocab_size = model.get_input_embeddings().weight.shape[0]
        self._takes_types = "token_type_ids" in inspect.signature(self._base.forward).parameters
        self._has_types = self._takes_types and getattr(self._config, "type_vocab_size", 0) > 1
        self._uncounted_id = hf.uncounted_token(self._base)
        # Decoders and encoders of Transformers differ in what they call their head.
        self._scores_last = has_head and hasattr(model, "score")

    @property
    def mode(self) -> str | None:
        """How a classifier pools. The comparison confirms it."""
        if not self.has_head:
            return None
        return "lasttoken" if self._scores_last else getattr(self._config, "classifier_pooling", "cls")

    def context(self, positions: int) -> int:
        return positions if self._uncounted_id is None else positions - self._uncounted_id - 1

    def describe(self, is_causal: bool, width: int) -> Encoder:
        trailing_id = self._config.pad_token_id if self._scores_last else None
        return Encoder(
            self._vocab_size, is_causal, self._has_types, self._uncounted_id, trailing_id, self.mode, width
        )

    @contextlib.contextmanager
    def by_token(self) -> Iterator[None]:
        with mock.patch.object(self._model, "forward", self._forward_with(self._base.forward)):
            yield

    def _forward_with(self, base_forward: Any) -> Any:
        def forward(input_ids: Tensor, use_cache: bool) -> SimpleNamespace:
            hidden = POOL(self._hidden(base_forward, input_ids)[0])
            return SimpleNamespace(logits=(self._head(hidden) if self.has_head else hidden)[None])

        return forward

    def _hidden(self, forward: Any, numbers: Tensor) -> Tensor:
        """`Encoder` says what the numbers hold."""
        inputs: dict[str, Any] = {"input_ids": numbers}
        if "use_cache" in inspect.signature(forward).parameters:
            inputs["use_cache"] = False
        if self._has_types or self._uncounted_id is not None:
            inputs["input_ids"] = numbers % self._vocab_size
        if self._takes_types and (self._has_types or self._uncounted_id is not None):
            inputs["token_type_ids"] = numbers // self._vocab_size % 2
        if (padding := self._uncounted_id) is None:
            return forward(**inputs)[0]
        counted = torch.arange(numbers.shape[1])[None] - numbers // (2 * self._vocab_size) + (padding + 1)
        with hf.positions_replaced(self._base, counted.masked_fill(inputs["input_ids"] == padding, padding)):
            return forward(**inputs)[0]

    def _head(self, hidden: Tensor) -> Tensor:
        if self._scores_last:
            return self._model.score(hidden)
        texts = hidden[:, None]
        with mock.patch.object(self._base, "forward", lambda *_, **__: hf.base_output(self._base, texts)):
            return type(self._model).forward(self._model, inputs_embeds=texts).logits
