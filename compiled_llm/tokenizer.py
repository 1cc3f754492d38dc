"""Text to token ids and back, by the backend that Transformers' AutoTokenizer builds.

Transformers takes seconds to import, so the backend is kept in the compile cache.
"""

import contextlib
import json
import re
import threading
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers

from compilation.cache.entry import checksum
from compilation.cache.store import CompileCache
from compilation.errors import ToolchainError
from compiled_llm.config.engine import EngineConfig
from compiled_llm.requests.inputs import RequestError
from model_executor.checkpoint import Checkpoint, CheckpointError

_LONG_TEXT = 10_000
# Encoding takes about a hundred times a text's size in memory, so huge texts take turns.
HUGE_TEXT = 200_000
_HUGE_TEXT_TURN = threading.Lock()
# Byte-level vocabularies write a printable byte as itself, and the others, in order, from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_OF_SYMBOL = dict(enumerate(_UNPRINTABLE, 256))
_REMEDY = "name another with tokenizer=, or work with token ids under skip_tokenizer_init=True"


def load_tokenizer(config: EngineConfig) -> "Tokenizer | None":
    model = config.model_config
    if model.skip_tokenizer_init:
        return None
    name = model.tokenizer or model.model
    # The revision names a commit of the model's repository and of no other.
    revision = model.tokenizer_revision or (model.revision if name == model.model else None)
    cache = CompileCache(config.compilation_config, announce=False)
    return Tokenizer(name, revision, config.load_config.download_dir, model.hf_token, cache)


class TokenizerFiles:
    """What Transformers makes of a checkpoint's tokenizer."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | None = None,
    ) -> None:
        self.checkpoint = Checkpoint(name, revision, download_dir, token)
        self._is_gguf = bool(self.checkpoint.gguf_files)
        self._files = [] if self._is_gguf else self.checkpoint.tokenizer_files()
        if not self._is_gguf and all(path.name == "config.json" for path in self._files):
            raise CheckpointError(f"{name!r} has no tokenizer.json, vocab.json or tokenizer.model; {_REMEDY}")
        # AutoTokenizer has rules for some names on the Hub. Other paths mean nothing to it.
        self.hub_name = name if re.fullmatch(r"\w[^/]*/[^/]+", name) else ""

    def extract_into(self, folder: Path) -> None:
        backend, settings = self._extract()
        (folder / "backend.json").write_bytes(backend.encode())
        (folder / "settings.json").write_text(json.dumps(settings))

    def _fetch(self, cache: CompileCache | None) -> tuple[str, dict[str, Any]]:
        def load(folder: Path) -> tuple[str, dict[str, Any]]:
            backend = (folder / "backend.json").read_bytes().decode()
            return backend, json.loads((folder / "settings.json").read_bytes())

        if cache and cache.root:
            with contextlib.suppress(ToolchainError):  # The temporary folder is full.
                return cache.fetch("tokenizer", self.cache_factors(), self.extract_into, load)
        return self._extract()

    def cache_factors(self) -> dict[str, Any]:
        try:
            files = {path.name: checksum(path.read_bytes()) for path in self._files}
        except OSError as error:
            raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from error
        # No number chooses a tokenizer, so models that differ in size share an entry.
        config = self.checkpoint.read_json("config.json") or {}
        files["config.json"] = json.dumps({k: v for k, v in config.items() if not isinstance(v, int | float)})
        if self._is_gguf:
            files["vocabulary"] = self.checkpoint.gguf().checksum_of("tokenizer.")
            files["builder"] = checksum(Path(__file__).with_name("gguf_tokenizer.py").read_bytes())
        return {
            "name": self.hub_name,
            "files": files,
            "versions": {library: version(library) for library in ("transformers", "tokenizers")},
            "source": checksum(Path(__file__).read_bytes()),
        }

    def _extract(self) -> tuple[str, dict[str, Any]]:
        """The backend as JSON, and what Transformers keeps outside it."""
        from transformers import TokenizersBackend

        theirs = self.transformers_tokenizer
        kind = type(theirs)
        problem = f"the tokenizer of {self.checkpoint.name!r}, a {kind.__name__},"
        try:
            backend = theirs.backend_tokenizer.to_str()
        except Exception as error:  # It has no backend, or one with parts in Python.
            raise CheckpointError(f"{problem} cannot run on the tokenizers library; {_REMEDY}") from error
        # Where a class finds none of its files, it makes a vocabulary of its special tokens.
        if len(theirs) <= len(theirs.added_tokens_decoder):
            raise CheckpointError(f"{problem} finds no vocabulary among its files; {_REMEDY}")
        is_plain = (kind.encode, kind._encode_plus) == (
            TokenizersBackend.encode,
            TokenizersBackend._encode_plus,
        )
        return backend, {
            "eos_token_id": theirs.eos_token_id,
            "has_token_types": "token_type_ids" in theirs.model_input_names,
            "truncates_left": theirs.truncation_side == "left",
            "split_special_tokens": bool(theirs.split_special_tokens),
            # CodeLlama's code acts only on a text with its fill token. That of other classes may act on any.
            "python_mark": None if is_plain else getattr(theirs, "fill_token", ""),
        }

    @cached_property
    def transformers_tokenizer(self) -> Any:
        from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

        if self._is_gguf:
            return self._from_gguf()
        folder = self.checkpoint.folder
        try:
            # Read as AutoTokenizer would read it, which then would not know the snapshot's name.
            try:
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            except Exception:  # The model is a plugin's, has no config, or is valid only with hf_overrides.
                config = PreTrainedConfig.from_pretrained(folder)
            config.name_or_path = self.hub_name
            # Whether mistral-common happens to be installed must not change the ids.
            return AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, mistral_format=False
            )
        except Exception as error:  # The tokenizers library raises nothing narrower.
            files = ", ".join(path.name for path in self._files)
            raise CheckpointError(
                f"cannot load the tokenizer of {self.checkpoint.name!r} from {files}: {error}; {_REMEDY}"
            ) from error

    @cached_property
    def has_processor(self) -> bool:
        """Whether Transformers would encode this model's chats through a processor."""
        return not self._is_gguf and "vision_config" in (self.checkpoint.read_json("config.json") or {})

    def processor_template(self) -> str | None:
        """The chat template of a model for images, where the checkpoint keeps it apart from the tokenizer."""
        files = self.checkpoint
        if not self.has_processor:
            return None
        if files.file("chat_template.jinja"):  # The two then share it.
            return None
        template = (files.read_json("chat_template.json") or {}).get("chat_template")
        return template if isinstance(template, str) else None

    def _from_gguf(self) -> Any:
        from transformers import TokenizersBackend

        from compiled_llm.gguf_tokenizer import gguf_tokenizer

        try:
            backend, settings = gguf_tokenizer(self.checkpoint.gguf())
            return TokenizersBackend(tokenizer_object=backend, **settings)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise CheckpointError(
                f"cannot load the tokenizer in {self.checkpoint.name!r}: {error}; {_REMEDY}"
            ) from error


class Tokenizer(TokenizerFiles):
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | None = None,
        cache: CompileCache | None = None,
    ) -> None:
        super().__init__(name, revision, download_dir, token)
        backend, settings = self._fetch(cache)
        self._backend = tokenizers.Tokenizer.from_str(backend)
        # A tokenizer that was saved after training may still carry these.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = settings["split_special_tokens"]
        self.eos_token_id: int | None = settings["eos_token_id"]
        self.has_token_types: bool = settings["has_token_types"]
        self.truncates_left: bool = settings["truncates_left"]
        # A text that holds this is encoded by the class's own Python code.
        self._python_mark: str | None = settings["python_mark"]
        self._python_turn = threading.Lock()
        self._token_texts: dict[int, str] = {}

    @property
    def is_byte_level(self) -> bool:
        return isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text that begins with BOS, as a rendered chat does, gets no second one."""
        encoding = self.encode_pair(text, None, add_special_tokens)
        token_ids = encoding.ids
        if add_special_tokens and 0 in (is_added := encoding.special_tokens_mask):
            added = is_added.index(0)
            if token_ids[:added] == token_ids[added : 2 * added]:
                del token_ids[:added]
        return token_ids

    def encode_pair(self, text: str, pair: str | None, add_special_tokens: bool) -> tokenizers.Encoding:
        """Exactly as Transformers encodes one text or two."""
        try:
            text.encode()
            (pair or "").encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text has a lone surrogate at character {error.start}") from None
        with _HUGE_TEXT_TURN if len(text) + len(pair or "") > HUGE_TEXT else contextlib.nullcontext():
            return self._encoding(text, pair, add_special_tokens)

    def _encoding(self, text: str, pair: str | None, add_special_tokens: bool) -> tokenizers.Encoding:
        if self._python_mark is not None and self._python_mark in text:
            theirs = self.transformers_tokenizer
            try:
                with self._python_turn:  # Such code changes its backend while it works.
                    return theirs(text, pair, add_special_tokens=add_special_tokens, verbose=False).encodings[
                        0
                    ]
            except (TypeError, ValueError) as error:
                raise RequestError(f"{type(theirs).__name__} cannot encode this text: {error}") from error
        if len(text) + len(pair or "") > _LONG_TEXT:
            # Only the batch methods release the GIL, which an engine on another thread needs for each step.
            texts = text if pair is None else (text, pair)
            return self._backend.encode_batch_fast([texts], add_special_tokens=add_special_tokens)[0]
        return self._backend.encode(text, pair, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        """An id that the tokenizer lacks has no text; an output layer is often wider than its tokenizer."""
        if len(token_ids) > _LONG_TEXT:
            return self._backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]
        return self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    @property
    def vocab_size(self) -> int:
        return self._backend.get_vocab_size()

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def token_text(self, token_id: int) -> str:
        """As it reads inside a text. Some decoders drop the space before a text's first token."""
        if token_id not in self._token_texts:
            anchor_ids, anchor_length = self._anchor
            self._token_texts[token_id] = self.decode([*anchor_ids, token_id])[anchor_length:]
        return self._token_texts[token_id]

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
