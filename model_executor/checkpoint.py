"""The files of a model, from a folder or from one commit on the Hugging Face Hub."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from huggingface_hub import HfApi

logger = logging.getLogger(__name__)

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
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
_SMALL_FILES = (*_TOKENIZER_PATTERNS, _INDEX, "generation_config.json", "adapter_config.json")


class CheckpointError(ValueError):
    """A model's files are missing, damaged, or describe something that the engine cannot run."""


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it, such as BF16


class Checkpoint:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        token: str | None = None,
    ) -> None:
        self.name = name
        self._path = path = Path(name).expanduser()
        self._hub = None if path.is_dir() else _Snapshot(name, revision or "main", download_dir, token)
        if self._hub and (path.exists() or path.is_absolute() or name.startswith(".")):
            raise CheckpointError(f"{name!r} is not a folder; give a model's folder or its name on the Hub")

    @property
    def folder(self) -> Path:
        """Of a Hub model, the snapshot of its commit. Weights are there only once `file` has fetched them."""
        return self._hub.folder if self._hub else self._path

    @property
    def commit(self) -> str | None:
        return self.folder.name if self._hub else None

    def file(self, filename: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the model has no such file."""
        path = self.folder / filename
        if self._hub and not path.is_file() and self._hub.has(filename):
            self._hub.download(filename)
        return path if path.is_file() else None

    def read_json(self, filename: str) -> dict[str, Any] | None:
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
        choices = [str(chosen)] if chosen else [_WEIGHTS, _INDEX]
        if (filename := next(filter(self._has, choices), None)) is None:
            raise CheckpointError(
                f"{self.name!r} has no {' or '.join(choices)}. Pickled weights (.bin, .pt) can run code "
                "and are not loaded; save the model again as safetensors"
            )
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

    def tensor_headers(self) -> dict[str, TensorHeader]:
        """Every stored tensor. No weights are downloaded or read."""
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


class _Snapshot:
    """One commit of a repository, in the cache that every Hub client shares.

    What that cache can answer costs no request, nor the import of the client.
    """

    def __init__(
        self, name: str, revision: str, cache_dir: str | os.PathLike[str] | None, token: str | None
    ) -> None:
        from huggingface_hub.constants import HF_HUB_CACHE

        self._name, self._revision, self._token = name, revision, token
        self._cache = Path(cache_dir or HF_HUB_CACHE).expanduser().absolute()
        self._repository = self._cache / f"models--{name.replace('/', '--')}"

    @cached_property
    def folder(self) -> Path:
        """Stays at the commit that is already downloaded, wherever the branch has moved since."""
        commit = self._revision
        with contextlib.suppress(OSError, ValueError):  # It is a commit already, or was never downloaded.
            commit = (self._repository / "refs" / self._revision).read_text().strip() or commit
        folder = self._repository / "snapshots" / commit
        return folder if os.path.isdir(folder) else self._download_small_files(self._revision)

    def has(self, filename: str) -> bool:
        mark = self._repository / ".no_exist" / self.folder.name / filename
        if mark.is_file():
            return False
        if self._listing is None:
            # Whoever filled the cache left no listing. Transformers, too, makes do with what is there.
            # Weights must exist, so they are asked for, and the error says why they cannot be had.
            return filename.endswith(".safetensors") and not (self.folder / _INDEX).is_file()
        found = any(filename in (listed, os.path.dirname(listed)) for listed in self._listing)
        if not found and "/" not in filename:
            with contextlib.suppress(OSError):  # the cache may be read-only
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        return found

    def complete(self, *patterns: str) -> None:
        for filename in self._listing or ():
            if any(fnmatchcase(filename, p) for p in patterns) and not (self.folder / filename).is_file():
                self.download(filename)

    def download(self, filename: str) -> None:
        with self._fetching(filename) as hub:
            hub.hf_hub_download(self._name, filename, revision=self.folder.name, cache_dir=self._cache)

    def headers_in(self, filename: str) -> dict[str, TensorHeader]:
        with self._fetching(f"the header of {filename}") as hub:
            found = hub.parse_safetensors_file_metadata(self._name, filename, revision=self.folder.name)
        return {name: TensorHeader(tuple(info.shape), info.dtype) for name, info in found.tensors.items()}

    @cached_property
    def _listing(self) -> set[str] | None:
        """The commit's files; None if neither the cache nor the Hub tells."""
        from huggingface_hub import errors, get_cached_repo_tree

        commit = self.folder.name
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(self._name, revision=commit, cache_dir=self._cache)
            return {file.path for file in tree}
        try:
            # One try, where a download would go on trying for half a minute.
            with self._fetching("the list of files") as hub:
                files = hub.model_info(self._name, revision=commit, timeout=10).siblings
        except CheckpointError as error:
            logger.warning("Using only the files that are already downloaded: %s", error)
            return None
        with contextlib.suppress(
            CheckpointError
        ):  # A file that is needed is asked for again, and fails then.
            self._download_small_files(commit)
        return {file.rfilename for file in files or ()}

    def _download_small_files(self, revision: str) -> Path:
        """Also stores the commit's listing, which tells offline what is absent from what is not fetched."""
        from tqdm.auto import tqdm

        class NoBar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                options["disable"] = True
                super().__init__(*args, **options)

        with self._fetching("the files") as hub:
            folder = hub.snapshot_download(
                self._name,
                revision=revision,
                cache_dir=self._cache,
                allow_patterns=list(_SMALL_FILES),
                tqdm_class=NoBar,
            )
        return Path(folder)

    @contextlib.contextmanager
    def _fetching(self, what: str) -> Iterator["HfApi"]:
        from huggingface_hub import HfApi

        try:
            yield HfApi(token=self._token)
        except Exception as error:  # The client lets the errors of its HTTP and Xet libraries through.
            reason = " ".join(str(error).split())  # The Hub's advice comes after the first line.
            raise CheckpointError(
                f"cannot get {what} of {self._name!r}, which is not a folder, from the Hub: {reason}"
            ) from error
