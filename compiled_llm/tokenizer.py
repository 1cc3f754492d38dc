"""Text to token ids and back. Transformers takes seconds to import, so it is loaded only where needed."""

import contextlib
import re
import threading
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from compiled_llm.requests.inputs import RequestError
from model_executor.checkpoint import Checkpoint, CheckpointError

_LONG_TEXT = 10_000
# Encoding takes about a hundred times a text's size in memory, so huge texts take turns.
HUGE_TEXT = 200_000
_HUGE_TEXT_TURN = threading.Lock()
# Byte-level vocabularies write a printable byte as itself, and the others, in order, from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_OF_SYMBOL = dict(enumerate(_UNPRINTABLE, 256))


class Tokenizer:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | None = None,
    ) -> None:
        self._name = name
        self._hub_options = {"revision": revision, "cache_dir": download_dir, "token": token}
        checkpoint = Checkpoint(name, revision, download_dir, token)
        if (path := checkpoint.file("tokenizer.json")) is not None:
            settings = checkpoint.read_json("tokenizer_config.json") or {}
            try:
                self._backend = tokenizers.Tokenizer.from_file(str(path))
            except Exception as error:  # The library raises nothing narrower.
                raise CheckpointError(f"cannot read {path} as a tokenizer: {error}") from error
            _add_declared_tokens(self._backend, settings)
            _apply_class_rules(self._backend, settings)
            eos_token = _content(settings.get("eos_token"))
        elif any(checkpoint.file(other) for other in ("vocab.json", "tokenizer.model")):
            self._backend = tokenizers.Tokenizer.from_str(
                self.transformers_tokenizer.backend_tokenizer.to_str()
            )
            eos_token = self.transformers_tokenizer.eos_token
        else:
            raise CheckpointError(
                f"{name!r} has no tokenizer.json, vocab.json or tokenizer.model; name another with "
                "tokenizer=, or work with token ids under skip_tokenizer_init=True"
            )
        # A tokenizer that was saved after training may still carry these.
        self._backend.no_truncation()
        self._backend.no_padding()
        # None if the settings name none, as GPT-2's do not. The model's own config has the id then.
        self.eos_token_id: int | None = self._backend.token_to_id(eos_token) if eos_token else None

    @property
    def is_byte_level(self) -> bool:
        return isinstance(self._backend.decoder, decoders.ByteLevel)

    @cached_property
    def transformers_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self._name, trust_remote_code=False, **self._hub_options)
        except (OSError, ValueError, ImportError) as error:
            raise CheckpointError(f"cannot load the tokenizer of {self._name!r}: {error}") from error

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text has a lone surrogate at character {error.start}") from None
        if len(text) > _LONG_TEXT:
            # Only the batch methods release the GIL, which an engine on another thread needs for each step.
            with _HUGE_TEXT_TURN if len(text) > HUGE_TEXT else contextlib.nullcontext():
                return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        """An id that the tokenizer lacks has no text; an output layer is often wider than its tokenizer."""
        return self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    @property
    def vocab_size(self) -> int:
        return self._backend.get_vocab_size()

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def token_text(self, token_id: int) -> str:
        """As it reads inside a text. Some decoders drop the space before a text's first token."""
        anchor_ids, anchor_length = self._anchor
        return self.decode([*anchor_ids, token_id])[anchor_length:]

    @cached_property
    def _anchor(self) -> tuple[list[int], int]:
        token_ids = self.encode("a", False)
        return token_ids, len(self.decode(token_ids))

    def is_special(self, token_id: int) -> bool:
        return self.decode([token_id], skip_special_tokens=True) != self.decode([token_id])

    def token_bytes(self, token_id: int) -> bytes:
        """Exact even for a token that holds only a part of a character."""
        text, token = self.token_text(token_id), self._backend.id_to_token(token_id) or ""
        if "\ufffd" not in text or "\ufffd" in token:
            return text.encode()
        if match := re.fullmatch("<0x(..)>", token):
            return bytes.fromhex(match[1])
        return token.translate(_BYTE_OF_SYMBOL).encode("latin-1", "replace")

    def to_json(self) -> str:
        return self._backend.to_str()


def _content(token: str | dict[str, Any] | None) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _add_declared_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """tokenizer_config.json may declare tokens that tokenizer.json lacks, or does not mark as special."""
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    declared = settings.get("added_tokens_decoder") or {}
    for token_id in sorted(declared, key=int):
        if declared[token_id]["content"] not in present:
            backend.add_tokens([AddedToken(**declared[token_id])])

    special = [settings.get(f"{role}_token") for role in ("bos", "eos", "unk", "pad")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(key) or []
        special += extra.values() if isinstance(extra, dict) else extra
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in map(_content, special) if text and text not in present])


def _apply_class_rules(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Two classes of Transformers split text by rules of their own, whatever tokenizer.json says.

    Ids must agree with `get_tokenizer()`, so these rules are ours too. SmolLM2 is such a case: its file
    isolates digits, and its class does not.
    """
    class_name = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    prefix_space = settings.get("add_prefix_space")
    if class_name == "GPT2Tokenizer":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif class_name == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
