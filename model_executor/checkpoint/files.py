"""The files of a model, from a folder or from one commit on the Hugging Face Hub."""

import functools
import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from model_executor.checkpoint import gguf_names
from model_executor.checkpoint.base import CheckpointError, TensorHeader
from model_executor.checkpoint.hub import INDEX, Snapshot
from model_executor.checkpoint.pickles import is_pickle, pickled_headers
from model_executor.checkpoint.quantization import (
    GPTQ_FILE,
    SIDE_FILES,
    as_weights,
    declared_quantization,
    fewest_packed_bits,
)

if TYPE_CHECKING:
    from model_executor.checkpoint.gguf_model import GGUFModel, Shard

_WEIGHTS = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# Transformers reads these for every tokenizer.
_TOKENIZER_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_TEMPLATE_FOLDER = "additional_chat_templates"
_TEMPLATES = f"{_TEMPLATE_FOLDER}/*.jinja"
# A tokenizer is made from these when there is no tokenizer.json. The last is SentencePiece's many names.
_VOCABULARIES = ("tokenizer.*", "tekken.json", "tiktoken.model", "vocab.*", "merges.txt", "s*.model")
_TOKENIZER_PATTERNS = (*_TOKENIZER_FILES, _TEMPLATES, *_VOCABULARIES)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_SMALL_FILES = (
    *_TOKENIZER_PATTERNS,
    *SIDE_FILES,
    *PROCESSOR_FILES,
    INDEX,
    "chat_template.json",
    "generation_config.json",
    "adapter_config.json",
)


def _parse(name: str) -> tuple[str, str, str]:
    """A folder or a repository, and then any GGUF file in it, by its name or by its tag."""
    path = Path(name).expanduser()
    if path.is_dir():
        return name, "", ""
    if path.is_file():
        with path.open("rb") as file:
            if path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF":
                return str(path.absolute().parent), path.name, ""
    elif name.lower().endswith(".gguf"):
        if path.is_absolute() or name.startswith(".") or name.count("/") < 2 or path.parent.is_dir():
            raise CheckpointError(f"there is no file {name!r}")
        owner, repository, filename = name.split("/", 2)
        return f"{owner}/{repository}", filename, ""
    elif ":" in path.name:
        where, _, tag = name.rpartition(":")
        return where, "", tag
    return name, "", ""


class Checkpoint:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        token: str | None = None,
    ) -> None:
        self.name = name
        try:
            self._where, self._filename, self._tag = where, *_ = _parse(name)
        except OSError as error:
            raise CheckpointError(f"cannot read {name!r:.300}: {error.strerror}") from error
        self._path = path = Path(where).expanduser()
        self._hub = (
            None if path.is_dir() else Snapshot(where, revision or "main", download_dir, token, _SMALL_FILES)
        )
        if self._hub and (path.exists() or path.is_absolute() or where.startswith(".")):
            raise CheckpointError(
                f"{name!r} is not a folder; give a model's folder, a GGUF file, or its name on the Hub"
            )

    @property
    def folder(self) -> Path:
        """Of a Hub model, the snapshot of its commit. Weights are there only once `file` has fetched them."""
        return self._hub.folder if self._hub else self._path

    @property
    def is_downloaded(self) -> bool:
        """At least in part."""
        return not self._hub or self._hub.downloaded_folder() is not None

    @property
    def commit(self) -> str | None:
        return self.folder.name if self._hub else None

    @cached_property
    def gguf_files(self) -> list[str]:
        """Empty unless the model is in GGUF files, which then stand for all of its others."""
        if self._filename:
            return gguf_names.shards_of(self._filename)
        if not self._tag and (self._is_transformers() or not gguf_names.models_among(self._filenames())):
            return []
        here = gguf_names.models_among(self._filenames(remote=False), self._tag)
        if len(here) == 1 and self._tag:  # spares a request
            return gguf_names.shards_of(here[0])
        return gguf_names.shards_of(gguf_names.choose(self._where, self._filenames(), self._tag))

    def _is_transformers(self) -> bool:
        """Many repositories of GGUF files have a config.json too, but nothing else of the original."""
        others = ("tokenizer.json", "tokenizer_config.json", *_WEIGHTS)
        return self._has("config.json") and (
            any((self.folder / each).is_file() for each in others) or any(map(self._has, others))
        )

    def gguf(self, download: bool = False) -> "GGUFModel":
        """Without `download`, only the parts that are read are fetched."""
        from model_executor.checkpoint.gguf_model import GGUFModel

        return GGUFModel(self.name, [self._gguf_shard(name, download) for name in self.gguf_files])

    def _gguf_shard(self, filename: str, download: bool) -> "Shard":
        from model_executor.checkpoint.gguf_model import Shard, cached_header, local_shard

        if not self._has(filename):
            raise CheckpointError(f"{self._where!r} lacks {filename}")
        if self._hub and not (self.folder / filename).is_file():
            if not download:
                read, size = functools.partial(self._hub.read, filename), self._hub.size_of(filename)
                return Shard(
                    filename, cached_header(f"{self._where}/{filename}", size, self.commit, read), read
                )
            self._hub.download(filename)
        return local_shard(self.folder / filename, filename)

    def _filenames(self, remote: bool = True) -> set[str]:
        here = {
            path.relative_to(self.folder).as_posix()
            for each in ("*", "*/*")
            for path in self.folder.glob(each)
        }
        return here | (self._hub.listing or set()) if self._hub and remote else here

    def file(self, filename: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the model has no such file."""
        if self._filename or self._tag:  # Whatever lies beside a GGUF file may be another model's.
            return None
        path = self.folder / filename
        if self._hub and not path.is_file() and self._hub.has(filename):
            self._hub.download(filename)
        return path if path.is_file() else None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if filename in ("config.json", "generation_config.json") and self.gguf_files:
            from model_executor.checkpoint.gguf_config import generation_config, model_config

            return (model_config if filename == "config.json" else generation_config)(self.gguf())
        path = self.file(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {path} as JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return content

    def has_side_file(self, filename: str) -> bool:
        """For a file that few models have. A cache that has the weights is not made to ask for it."""
        is_settled = any(any(self.folder.glob(pattern)) for pattern in ("*.safetensors", "*.bin"))
        return (not is_settled or (self.folder / filename).is_file()) and self.file(filename) is not None

    def side_json(self, filename: str) -> dict[str, Any] | None:
        return self.read_json(filename) if self.has_side_file(filename) else None

    def tokenizer_files(self) -> list[Path]:
        """Completes `folder` for AutoTokenizer, and returns the files that it may read."""
        for filename in _TOKENIZER_FILES:
            self.file(filename)
        if self._hub and self._hub.has(_TEMPLATE_FOLDER):
            self._hub.complete(_TEMPLATES)
        if self._hub and not self.file("tokenizer.json"):
            self._hub.complete(*_VOCABULARIES)
        found = {path for pattern in _TOKENIZER_PATTERNS for path in self.folder.glob(pattern)}
        return sorted(filter(Path.is_file, found))

    def code_files(self) -> list[Path]:
        """The checkpoint's own Python files, which are fetched only by this."""
        if self._hub:
            self._hub.complete("*.py")
        return sorted(self.folder.glob("*.py"))

    def weight_files(self) -> tuple[list[str], dict[str, str]]:
        """Those that Transformers would choose, by name, and which of them the index gives each tensor."""
        chosen = (self.read_json("config.json") or {}).get("transformers_weights")
        choices = [str(chosen)] if chosen else _WEIGHTS
        if (filename := next(filter(self._has, choices), None) or self._auto_gptq_file()) is None:
            models = gguf_names.models_among(self._filenames())
            remedy = (
                gguf_names.advice(self._where, models) if models else "save the model with save_pretrained"
            )
            raise CheckpointError(f"{self.name!r} has no {' or '.join(choices)}; {remedy}")
        if not filename.endswith(".index.json"):
            return [filename], {}
        shard_of = (self.read_json(filename) or {}).get("weight_map")
        if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
            raise CheckpointError(f"{filename} of {self.name!r} has no valid weight_map")
        shards = sorted(set(shard_of.values()))
        if lacking := [shard for shard in shards if not self._has(shard)]:
            raise CheckpointError(
                f"{self.name!r} lacks {lacking[0]}, which its index names; download it again"
            )
        return shards, shard_of

    def _auto_gptq_file(self) -> str | None:
        settings = self.read_json(GPTQ_FILE) or {}
        usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        filename = f"{Path(str(settings.get('model_file_base_name') or usual)).name}.safetensors"
        return filename if settings and self._has(filename) else None

    def tensor_headers(self) -> dict[str, TensorHeader]:
        """Every weight, with the name and the shape that it has unquantized. Only pickles are downloaded."""
        if self.gguf_files:
            from model_executor.checkpoint.gguf_config import model_config
            from model_executor.checkpoint.gguf_tensors import views

            model = self.gguf()
            return {name: view.header for name, view in views(model, model_config(model)).items()}
        return as_weights(self.stored_headers, self.packed_bits)

    @property
    def packed_bits(self) -> Callable[[], int]:
        return functools.cache(lambda: fewest_packed_bits(declared_quantization(self, {})))

    @cached_property
    def stored_headers(self) -> dict[str, TensorHeader]:
        """Every tensor in the files of `weight_files`."""
        shards, shard_of = self.weight_files()
        return {
            name: header
            for shard in shards
            for name, header in self._headers_in(shard).items()
            if shard_of.get(name, shard) == shard
        }

    def _has(self, filename: str) -> bool:
        return (self.folder / filename).is_file() or bool(self._hub and self._hub.has(filename))

    def _headers_in(self, filename: str) -> dict[str, TensorHeader]:
        from safetensors import SafetensorError, safe_open

        path = self.folder / filename
        if is_pickle(filename):
            return pickled_headers(self.file(filename) or path)
        if self._hub and not path.is_file():
            return self._hub.headers_in(filename)
        try:
            with safe_open(path, "numpy") as file:
                tensors = {name: file.get_slice(name) for name in file.offset_keys()}
                return {
                    name: TensorHeader(tuple(t.get_shape()), t.get_dtype()) for name, t in tensors.items()
                }
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {path} as safetensors: {error}") from error
